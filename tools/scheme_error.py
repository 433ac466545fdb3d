"""How far the integer target and each float8 setting move a model's first output."""

import argparse
from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np

from qpasses.base.options import Options
from qpasses.commands.optimize import optimize_on
from qpasses.model.stored import ModelSource, read
from qpasses.rewrite import Array
from qpasses.runtime.client import Runtime
from qpasses.runtime.program import Program
from qpasses_rules.float8.matmuls import FLOAT8, FLOAT8_SCALE
from tools import corpus
from tools.tables import table

_USUAL_MODELS = {
    "float8": ["minilm_f32", "distilbert_f32", "minilm_dyn"],
    "integer": ["resnet_qdq", "resnet_qdq_sym", "resnet_qop"],
}


def settings(scheme: str) -> list[dict[str, Any]]:
    if scheme == "integer":
        return [{"target": "integer"}]
    choices = product(FLOAT8.choices or (), FLOAT8_SCALE.choices or ())
    return [{"float8": name, "float8_scale": scale} for name, scale in choices]


def first_output(model: ModelSource, sample: dict[str, Any], runtime: Runtime) -> Array:
    stored = read(model)
    (found,) = runtime.run(Program.of(stored.proto, stored.folder), [sample])
    return np.asarray(found[stored.proto.graph.output[0].name], np.float64)


def rows(model: corpus.Model, scheme: str, runtime: Runtime) -> Iterator[list[str]]:
    expected = first_output(model.path, model.inputs(), runtime)
    for setting in settings(scheme):
        result = optimize_on(runtime, model.path, Options.of("optimize", verify=False, **setting))
        found = first_output(result.to_proto(), model.inputs(), runtime)
        signal, error = np.linalg.norm(expected), np.linalg.norm(found - expected)
        yield [
            model.name,
            ", ".join(setting.values()),
            f"{20 * np.log10(signal / error):.1f}" if error else "no error",
            f"{np.vdot(found, expected) / (signal * np.linalg.norm(found)):.4f}",
            f"{(found.argmax(-1) == expected.argmax(-1)).mean():.0%}",
            f"{result.report['after']['bytes'] / result.report['before']['bytes']:.2f}",
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scheme", choices=_USUAL_MODELS)
    corpus.add_arguments(parser)
    arguments = parser.parse_args()
    models = corpus.models(arguments.names or _USUAL_MODELS[arguments.scheme], arguments.corpus)
    with Runtime() as runtime:
        found = [row for model in models for row in rows(model, arguments.scheme, runtime)]
    print(table(["model", "setting", "SNR (dB)", "cosine", "same argmax", "file size"], found))


if __name__ == "__main__":
    main()
