"""Patterns inside If, Loop and local functions, reading values from outside."""

import numpy as np
from onnx import helper

from tools.fuzzing import arithmetic, quantized
from tools.fuzzing.draft import SAMPLES, Draft, Tensor, Unfit, names_read


def branch(d: Draft, x: Tensor) -> Tensor:
    bodies = {}
    for name in ("then_branch", "else_branch"):
        with d.inner_scope() as nodes:
            result = _chain(d, x)
        bodies[name] = helper.make_graph(nodes, name, [], [result.info()])
    if d.chance(0.4):
        condition = d.constant(d.chance(0.5))
    elif d.chance(0.3):
        condition = d.Equal(d.Gather(d.Shape(x), d.axis(x)), x.examples[0].shape[0])
    else:
        condition = d.add_input(d.fresh("flag"), [np.array(at == 0) for at in range(SAMPLES)])
    return d.If(condition, **bodies)


def loop(d: Draft, x: Tensor) -> Tensor:
    with d.inner_scope() as nodes:
        step = d.register(d.fresh("step"), [np.array(0)] * SAMPLES)
        going = d.register(d.fresh("going"), [np.array(True)] * SAMPLES)
        carried = d.register(d.fresh("carried"), x.examples)
        results = d.Identity(going), _chain(d, carried)
    inputs = [one.info() for one in (step, going, carried)]
    body = helper.make_graph(nodes, "body", inputs, [one.info() for one in results])
    return d.Loop(d.one_of(0, 1, 2, 2), True, x, body=body)


def function(d: Draft, x: Tensor) -> Tensor:
    """Called once or twice. What the body reads besides its argument is passed in too."""
    with d.inner_scope() as nodes:
        argument = d.register(d.fresh("argument"), x.examples)
        result = _chain(d, argument)
    own = {argument.name, *(name for node in nodes for name in node.output)}
    read = dict.fromkeys(name for node in nodes for name in names_read(node))
    free = [name for name in read if name not in own]
    defined = helper.make_function(
        "local", d.fresh("Block"), [argument.name, *free], [result.name], nodes, d.opsets(nodes)
    )
    d.functions.append(defined)
    for _ in range(d.one_of(1, 2)):
        (x,) = d.op(f"local.{defined.name}", 1, x, *(d.tensors[name] for name in free))
    return x


def _chain(d: Draft, x: Tensor) -> Tensor:
    y = x
    for _ in range(d.one_of(1, 2, 3)):
        y = d.one_of(*arithmetic.SAME_SHAPE)(d, y)
        y = quantized.pair(d, y) if d.chance(d.quantizes) else y
    if y.shape != x.shape:
        raise Unfit
    return y


ALL = (branch, loop, function)
