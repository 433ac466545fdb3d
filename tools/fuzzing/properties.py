"""What must hold when any valid model is optimized for any target."""

from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from traceback import format_exception

import onnx

from qpasses.base.errors import IllegalNodesError, QpassesError
from qpasses.base.options import Options
from qpasses.commands.optimize import optimize_on
from qpasses.rewrite.library import Library
from qpasses.runtime.client import Runtime
from tools.fuzzing.generator import Example


@dataclass
class Fault(Exception):
    kind: str
    detail: str

    def __str__(self) -> str:
        return f"{self.kind}: {self.detail}"


def check(example: Example, target: str, runtime: Runtime) -> bytes | None:
    """The optimized model, or None if the target rightly refuses it. Raises `Fault` otherwise."""
    model = example.model
    samples = example.samples + example.at_other_sizes(runtime)
    options = Options.of("optimize", target=target, inputs=samples, **example.options)
    if (result := _optimized(model, options, runtime)) is None:
        return None
    _check_form(model, onnx.load_from_string(result))
    quick = replace(options, verify=False)
    goal = Library.installed().target(target)
    # A repair that the runtime called for is made only where validation is on.
    result = _optimized(model, quick, runtime) or b"" if goal.runtime else result
    if _optimized(model, quick, runtime) != result:
        raise Fault("not repeatable", "the same model gave other bytes")
    again = _optimized(onnx.load_from_string(result), quick, runtime)
    # Steps that come afterwards are undone and done again, under new names.
    if _operators(again) != _operators(result) if goal.afterwards else again != result:
        raise Fault("not a fixed point", "a second run changed the result")
    return result


def _optimized(model: onnx.ModelProto, options: Options, runtime: Runtime) -> bytes | None:
    with TemporaryDirectory() as folder:
        path = Path(folder, "result.onnx")
        try:
            optimize_on(runtime, model, options).save(path)
        except IllegalNodesError as error:
            if not Library.installed().target(options.target).objections:
                raise Fault("refused by a target that takes anything", str(error)) from error
            return None
        except QpassesError as error:
            raise Fault(f"exit {error.exit_code}", str(error)) from error
        except Exception as error:
            raise Fault("crash", "".join(format_exception(error)[-3:])) from error
        return path.read_bytes()


def _operators(model: bytes | None) -> list[str]:
    return sorted(node.op_type for node in onnx.load_from_string(model or b"").graph.node)


def _check_form(original: onnx.ModelProto, result: onnx.ModelProto) -> None:
    try:
        onnx.checker.check_model(result, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise Fault("invalid result", str(error)) from error
    if _interface(original) != _interface(result):
        raise Fault("changed interface", f"{_interface(result)}")


def _interface(model: onnx.ModelProto) -> list[object]:
    outputs = [(one.name, one.type.tensor_type.elem_type) for one in model.graph.output]
    return [*model.graph.input, *outputs]
