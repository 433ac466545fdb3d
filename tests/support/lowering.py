"""One operator as a model, lowered for a target and compared with onnxruntime directly."""

from functools import cache

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper

from qpasses.base.options import Options
from qpasses.graph.inference.engine import Inference
from qpasses.model.normalize import to_ir
from qpasses.model.stored import read
from qpasses.rewrite.library import Library
from qpasses.rewrite.manager import rewrite
from qpasses.runtime.client import Runtime
from qpasses.validation.numerics import Numerics

TARGETS = ("standard", "qdq", "arithmetic")

seeded = settings(
    max_examples=25,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
generators = st.integers(0, 2**32).map(np.random.default_rng)
targets = st.sampled_from(TARGETS)

runtime = cache(Runtime)
_library = cache(Library.installed)


class Fed:
    """An array that the model takes as an input, with named dimensions if `dynamic`."""

    def __init__(self, array, dynamic=()):
        self.array, self.dynamic = np.asarray(array), dynamic


def one_of(data, *choices):
    return data.draw(st.sampled_from(choices))


def maybe_fed(draw, array):
    return Fed(array) if array is not None and draw(st.booleans()) else array


def one_node(operator, inputs, opset=21, /, outputs=1, widen=False, **attributes):
    """A model and its inputs. Arrays are constants, unless `Fed`. `widen` casts the output."""
    domain, _, op_type = operator.rpartition(".")
    names = ["" if given is None else f"x{at}" for at, given in enumerate(inputs)]
    results = [f"y{at}" for at in range(outputs)]
    nodes = [helper.make_node(op_type, names, results, domain=domain, **attributes)]
    if widen:
        nodes[0].output[0] = "narrow"
        nodes.append(helper.make_node("Cast", ["narrow"], ["y0"], to=onnx.TensorProto.FLOAT))
    graph = helper.make_graph(
        nodes, "g", [], list(map(helper.make_empty_tensor_value_info, results))
    )
    feeds = {}
    for name, given in zip(names, inputs, strict=True):
        if isinstance(given, Fed):
            feeds[name] = given.array
            graph.input.append(declared(name, given.array, given.dynamic))
        elif given is not None:
            graph.initializer.append(numpy_helper.from_array(np.asarray(given), name))
    imports = [
        helper.make_opsetid("", opset),
        *([helper.make_opsetid(domain, 1)] if domain else []),
    ]
    ir_version = max(8, helper.find_min_ir_version_for(imports[:1]))
    return helper.make_model(graph, opset_imports=imports, ir_version=ir_version), feeds


def declared(name, array, dynamic=()):
    shape = [f"{name}_{at}" if at in dynamic else size for at, size in enumerate(array.shape)]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape)


def run(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1  # DynamicQuantizeLSTM quantizes each thread's rows apart.
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def lower(model, target, **keywords):
    """The model as the target wants it, unvalidated, and the record of how it got there."""
    options = Options.of("optimize", target=target, **keywords)
    working = to_ir(read(model))
    history, blockers = rewrite(working, _library().select(options), options, runtime())
    assert not blockers
    lowered = read(working).skeleton().whole()
    onnx.checker.check_model(lowered, full_check=True)
    return lowered, history


def declare_outputs(model, arrays):
    for value, array in zip(model.graph.output, arrays, strict=True):
        value.CopyFrom(declared(value.name, array, dynamic=range(array.ndim)))


def assert_lowers(case, target, at_most, **options):
    """The rules stay within this class, and the values within the class of those that fired."""
    model, feeds = case
    expected = run(model, feeds)
    assert_inferred(model, expected)
    declare_outputs(model, expected)
    lowered, history = lower(model, target, **options)
    numerics = max(history.numerics.values(), default=Numerics.EXACT)
    assert numerics <= at_most
    for wanted, got in zip(expected, run(lowered, feeds), strict=True):
        assert_within(numerics, got, wanted)
    return lowered


def assert_inferred(model, arrays):
    """Inference finds each output's type and rank, and no size that is wrong."""
    working = to_ir(read(model))
    Inference().infer_model(working)
    for value, array in zip(working.graph.outputs, arrays, strict=True):
        assert value.dtype.numpy() == array.dtype
        for inferred, size in zip(value.shape, array.shape, strict=True):
            assert inferred == size or not isinstance(inferred, int)


def assert_within(numerics, got, wanted):
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
    allowed = 0
    if wanted.dtype.kind == "f" and numerics > Numerics.EXACT:
        ulps = 4 if wanted.dtype == np.float16 else 100
        allowed = ulps * np.finfo(wanted.dtype).eps * np.abs(wanted).max(initial=1)
    elif numerics == Numerics.ONE_STEP:
        allowed = 1
    np.testing.assert_allclose(got.astype(np.float64), wanted, rtol=0, atol=allowed)


def codes(rng, dtype, shape=(), limit=None):
    """Integers over the whole type, or with int8 held within ±limit."""
    bounds = ml_dtypes.iinfo(dtype)
    low, high = (-limit, limit) if limit and dtype == np.int8 else (bounds.min, bounds.max)
    return np.asarray(rng.integers(low, high, shape, endpoint=True)).astype(dtype)


def scales(rng, shape=(), around=0.02, dtype=np.float32):
    return np.asarray(rng.uniform(0.5, 2, shape) * around).astype(dtype)


def reals(rng, *shape, dtype=np.float32):
    return np.asarray(rng.normal(0, 1, shape)).astype(dtype)
