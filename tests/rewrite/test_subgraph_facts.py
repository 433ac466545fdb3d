"""What is learned or done inside a subgraph is known outside it."""

import qpasses
from qpasses.testing import parse_model

NORMALIZED = """
  mean = ReduceMean<axes = [-1]>(v)
  centered = Sub(v, mean)
  squares = Mul(centered, centered)
  variance = ReduceMean<axes = [-1]>(squares)
  padded = Add(variance, epsilon)
  spread = Sqrt(padded)
  standard = Div(centered, spread)
"""


def test_an_inlined_branch_keeps_the_record_of_its_rules():
    model = parse_model(
        f"""g (float[8,64] v) => (float[8,64] y) <bool yes = {{1}}, float epsilon = {{0.01}}> {{
          y = If(yes) <
            then_branch = a () => (float[8,64] standard) {{ {NORMALIZED} }},
            else_branch = b () => (float[8,64] other) {{ other = Neg(v) }}>
        }}""",
        opset=17,
    )
    report = qpasses.optimize(model).report
    assert {"fuse_layer_norm", "inline_constant_if"} <= report["rules"].keys()
    assert report["validation"]["status"] in ("exact", "close")


def test_the_shape_of_an_if_follows_its_branches():
    model = parse_model(
        f"""g (float[8,64] x, bool c) => (float[8,64] standard) <float epsilon = {{0.01}}> {{
          opaque = local.Block(x)
          v = If(c) <
            then_branch = a () => (float[] p) {{ p = Abs(opaque) }},
            else_branch = b () => (float[] q) {{ q = Neg(opaque) }}>
          {NORMALIZED}
        }}
        <domain: "local", opset_import: ["": 17]>
        Block (given) => (result) {{ result = Tanh(given) }}""",
        opset=17,
    )
    assert "fuse_layer_norm" in qpasses.optimize(model).report["rules"]
