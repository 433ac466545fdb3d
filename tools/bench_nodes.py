"""Count the nodes that `generic` and the other optimizers leave, as a markdown table."""

from __future__ import annotations

import argparse
from pathlib import Path
from statistics import geometric_mean

import qpasses
from qpasses.graph.structure import walk
from qpasses.model.normalize import to_ir
from qpasses.model.stored import read
from tools import corpus
from tools.peers import PEERS, output_of
from tools.tables import table

DEFAULT_MODELS = (
    "minilm_dyn", "minilm_qdq", "distilbert_qdq", "whisper_dyn", "resnet_dyn", "kokoro_dyn",
    "piper_dyn", "piper_f32",
)  # fmt: skip


def node_count(path: Path) -> int:
    """Nodes other than Constant, those of subgraphs included."""
    return sum(node.op_type != "Constant" for node in walk(to_ir(read(path)).graph))


def measure(model: corpus.Model, verify: bool) -> tuple[list[object], float]:
    """The model's row, and our count as a share of the best peer's."""
    original = node_count(model.path)
    results = (output_of(peer, model.path) for peer in PEERS)
    counts = [node_count(result) if result else None for result in results]
    report = qpasses.optimize(model.path, inputs=[model.inputs_path], verify=verify).report
    ours = report["after"]["nodes"]
    share = ours / min(filter(None, counts), default=original)
    peers = [count or "fails" for count in counts]
    return [
        model.name,
        original,
        *peers,
        ours,
        f"{share:.2f}",
        report["validation"]["status"],
    ], share


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    corpus.add_arguments(parser)
    parser.add_argument("--no-verify", action="store_true", help="skip the validation of ours")
    arguments = parser.parse_args()
    models = corpus.models(arguments.names or DEFAULT_MODELS, arguments.corpus)
    rows, shares = zip(*(measure(model, not arguments.no_verify) for model in models), strict=True)
    print(table(["model", "original", *PEERS, "qpasses", "of the best", "validation"], rows))
    print(f"\nGeometric mean: {geometric_mean(shares):.2f} of the best peer's nodes.")


if __name__ == "__main__":
    main()
