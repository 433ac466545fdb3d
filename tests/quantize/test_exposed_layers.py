"""`quantize` on weights in the forms that other exporters give them, and on shared weights."""

import numpy as np

import qpasses
from tests.quantize.test_quantize import forms, snr
from tests.support.float_networks import gaussian, with_weights

ROWS, SQUARE = (32, 256), (256, 256)


def quantized_well(model, samples, most_bytes=0.35):
    result = qpasses.quantize(model, inputs=samples[:8], min_snr=15, cpu="vnni")
    assert result.to_proto().ByteSize() < most_bytes * model.ByteSize()
    assert snr(model, result, samples[8:]) > 24
    return result


def test_weights_in_an_einsum_in_a_stack_on_the_left_and_in_a_function():
    model = with_weights(
        """g (float[32, 256] x) => (float[256, 32] y) {
          heads = Einsum<equation = "td,dnh->nth">(x, into)
          mixed = MatMul(heads, stack)
          columns = Einsum<equation = "nth,nhd->dt">(mixed, out)
          hidden = local.Dense(columns, first)
          y = local.Dense(hidden, second)
        }
        <domain: "local", opset_import: ["": 17]>
        Dense (x, w) => (y) { product = MatMul(w, x)  y = Relu(product) }""",
        into=(256, 2, 256),
        stack=(2, 256, 256),
        out=(2, 256, 256),
        first=SQUARE,
        second=SQUARE,
    )
    assert len(forms(quantized_well(model, gaussian(10, x=ROWS)))) == 5


def test_a_weight_that_loud_and_quiet_layers_share_is_stored_once():
    model = with_weights(
        """g (float[32, 256] x) => (float[32, 256] y) <float less = {0.01}> {
          a = MatMul(x, w)
          b = Relu(a)
          quiet = Mul(b, less)
          c = MatMul(quiet, w)
          d = Tanh(c)
          y = MatMul(d, w)
        }""",
        w=SQUARE,
    )
    quantized_well(model, gaussian(10, x=ROWS), most_bytes=0.3)


def test_filters_that_layers_share_in_a_loop_are_stored_once():
    image = "float[1, 64, 12, 12]"
    model = with_weights(
        f"""g ({image} x) => ({image} y) <int64 trips = {{2}}, bool go = {{1}}> {{
          y = Loop(trips, go, x) <
          body = body (int64 k, bool on, {image} h) => (bool still, {image} next) {{
            still = Identity(on)
            a = Conv<pads = [1, 1, 1, 1]>(h, w)
            b = Relu(a)
            c = Conv<pads = [1, 1, 1, 1]>(b, w)
            d = Relu(c)
            next = Conv(d, last)
          }}>
        }}""",
        w=(64, 64, 3, 3),
        last=(64, 64, 1, 1),
    )
    quantized_well(model, gaussian(10, x=(1, 64, 12, 12)), most_bytes=0.45)


def test_a_scan_whose_state_starts_at_zero():
    rows = "float[32, 256]"
    model = with_weights(
        f"""g (float[3, 32, 256] x) => (float[32, 3, 256] y) {{
          last, y = Scan(zeros, x) <num_scan_inputs = 1, scan_output_axes = [1],
          body = body ({rows} state, {rows} step) => ({rows} next, {rows} seen) {{
            product = MatMul(state, w)
            sum = Add(product, step)
            next = Tanh(sum)
            seen = Identity(next)
          }}>
        }}""",
        w=SQUARE,
        zeros=np.zeros(ROWS),
    )
    result = quantized_well(model, gaussian(10, x=(3, *ROWS)), most_bytes=0.4)
    assert all(form.startswith("static") for form in forms(result).values())


def test_rows_of_nan_that_a_mask_discards():
    model = with_weights(
        """g (float[32, 256] x) => (float[32, 256] y) <float zero = {0}> {
          length = ReduceL2<axes = [1]>(x)
          unit = Div(x, length)
          product = MatMul(unit, w)
          is_real = Greater(length, zero)
          y = Where(is_real, product, zero)
        }""",
        w=SQUARE,
    )
    samples = gaussian(10, x=ROWS)
    for number, sample in enumerate(samples):
        sample["x"][20 + number :] = 0
    quantized_well(model, samples)


def test_no_range_is_fitted_to_an_input_that_never_varies():
    model = with_weights(
        """g (float[32, 256] x, float[1] gain) => (float[32, 256] y) {
          scaled = Mul(x, gain)
          y = MatMul(scaled, w)
        }""",
        w=SQUARE,
    )
    samples = [sample | {"gain": np.float32([1])} for sample in gaussian(10, x=ROWS)]
    for sample in samples[8:]:
        sample["gain"] = np.float32([20])
    assert snr(model, qpasses.quantize(model, inputs=samples[:8]), samples[8:]) > 25
