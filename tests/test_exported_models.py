"""Forms that real exporters and quantizers write, and that once went wrong."""

import qpasses
from qpasses.testing import parse_model


def test_a_dynamic_layer_on_a_loops_state_is_lowered():
    """The state's rank is unknown, but its scale is one number all the same."""
    model = parse_model("""g (float[2,64] x) => (float[2,64] y)
      <int64 trips = {3}, int8[64,64] w = {...}, float ws = {0.001}> {
      y = Loop<body = b (int64 i, bool go, float[2,64] h) => (bool on, float[2,64] next) {
        on = Identity(go)  codes, s, z = DynamicQuantizeLinear(h)
        sums = MatMulInteger(codes, w, z)  real = Cast<to = 1>(sums)
        scale = Mul(s, ws)  next = Mul(real, scale)
      }>(trips, , x) }""")
    assert (
        "MatMulInteger" not in qpasses.optimize(model, target="arithmetic").report["after"]["ops"]
    )


def test_a_quantized_lstm_is_validated_however_the_threads_share_its_batch():
    model = parse_model("""g (float[9,8,64] x) => (float[9,1,8,96] y)
      <int8[1,64,384] w = {...}, int8[1,96,384] r = {...}, float[1] s = {0.002}, int8[1] z = {0}> {
      y = com.microsoft.DynamicQuantizeLSTM<hidden_size = 96>(x, w, r, , , , , , s, z, s, z) }""")
    assert "Scan" in qpasses.optimize(model, target="standard").report["after"]["ops"]
