"""Generated samples fit what the graph does with them; given ones are checked."""

import numpy as np
import pytest

from qpasses import UnverifiedError, UsageError
from qpasses.base.options import Options
from qpasses.model.stored import read
from qpasses.runtime.copies import program_of
from qpasses.samples.stream import SampleStream
from qpasses.testing import parse_model
from tests.support.networks import encoder


@pytest.fixture
def generate(runtime):
    """Samples, which the model is also shown to run on."""

    def samples(model, **options):
        stored = read(parse_model(model) if isinstance(model, str) else model)
        program, inputs = program_of(stored), Options.of("optimize", **options).inputs
        found = list(SampleStream(program, inputs, runtime).typical())
        runtime.run(program, found)
        return found

    return samples


def joined(samples, name):
    return np.concatenate([sample[name].ravel() for sample in samples])


def test_indices_span_their_table(generate):
    ids = joined(generate(encoder()), "ids")
    assert (ids.min(), ids.max()) == (0, 1999)
    assert np.histogram(ids, bins=8, range=(0, 2000))[0].all()


def test_masks_have_a_full_row_and_trailing_padding(generate):
    for sample in generate(encoder()):
        mask = sample["attention_mask"]
        assert set(mask.flat) == {0, 1}
        assert mask[0].all() and mask[:, 0].all()
        assert (np.diff(mask) <= 0).all()


def test_named_sizes_agree_differ_exceed_one_and_vary(generate):
    samples = generate(encoder())
    shapes = {sample["ids"].shape for sample in samples}
    assert all(sample["ids"].shape == sample["attention_mask"].shape for sample in samples)
    assert all(1 < batch != length > 1 for batch, length in shapes)
    assert [len(set(sizes)) for sizes in zip(*shapes, strict=True)] == [2, 2]


def test_samples_are_seeded(generate):
    np.testing.assert_equal(generate(encoder()), generate(encoder()))


def test_lengths_agree_with_their_sequences(generate):
    for sample in generate("""g (float[b, t] x, int64[b] n) => (bool[b, t] y)
      <int64 zero = {0}, int64 one = {1}, int64[1] last = {1}> {
      shape = Shape(x)
      t = Gather(shape, one)
      steps = Range(zero, t, one)
      column = Unsqueeze(n, last)
      y = Less(steps, column)
    }"""):
        assert 1 <= sample["n"].min() < sample["n"].max() == sample["x"].shape[1]


def test_floats_cover_their_quantizer_with_ties_and_saturation(generate):
    steps = 4096 * joined(
        generate("""g (float[512] x) => (uint8[512] y)
          <float s = {0.000244140625}, uint8 z = {100}> {
          y = QuantizeLinear(x, s, z)
        }"""),
        "x",
    )
    assert steps.min() < -100 and steps.max() > 155
    assert np.histogram(steps, bins=16, range=(-100, 155))[0].all()
    assert 0.1 < np.mean(steps % 1 == 0.5) < 0.3


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_a_small_8_bit_input_takes_every_code(generate, dtype):
    samples = generate(f"g ({dtype}[2, 3] x) => (float[2, 3] y) {{ y = Cast<to = 1>(x) }}")
    assert len(set(joined(samples, "x"))) == 256


def test_divisors_and_rates_are_near_one(generate):
    samples = generate("""g (float[n, 8] x, float[1] speed, float[1] gain) => (float[n, 8] y) {
      slow = Div(x, speed)
      y = Mul(slow, gain)
    }""")
    for name in ("speed", "gain"):
        assert (abs(joined(samples, name) - 1) < 0.3).all()


def test_a_convolution_gets_its_channels_and_no_more_than_twice_its_minimum(generate):
    samples = generate("""g (float[n, c, h, w] x) => (float[n, 2, a, b] y)
      <float[2, 6, 21, 21] kernel = {...}> { y = Conv(x, kernel) }""")
    assert {sample["x"].shape[1:] for sample in samples} == {(6, 32, 32), (6, 32, 64)}


def test_an_open_size_that_the_model_fixes_is_found(generate):
    samples = generate("""g (float[n, frames] x) => (float[n, frames] y)
      <float[3000] offsets = {...}> { y = Add(x, offsets) }""")
    assert {sample["x"].shape[1] for sample in samples} == {3000}
    assert len({len(sample["x"]) for sample in samples}) == 2


def test_a_length_that_tracing_has_fixed_is_found(generate):
    samples = generate("""g (float[n, length, 4] x) => (float[?, 53, 2, 2] y)
      <int64[4] heads = {-1, 53, 2, 2}> { y = Reshape(x, heads) }""")
    assert {sample["x"].shape[1] for sample in samples} == {53}


@pytest.mark.parametrize("total", ["total", '"past + 1"', '"past + new"'])
def test_a_decoders_mask_covers_its_past_and_its_new_tokens(generate, total):
    for sample in generate(f"""g (float[b, new] x, float[b, past] past_key, float[b, {total}] mask)
        => (float[b, ?] y) {{
      present = Concat<axis = 1>(past_key, x)
      y = Mul(present, mask)
    }}"""):
        assert sample["x"].shape[1] > 1 and sample["past_key"].shape[1] > 1


def test_inputs_that_give_only_nan_are_replaced(generate):
    samples = generate("""g (float[64] x) => (float y) {
      same = Tanh(x)
      roots = Sqrt(same)
      y = ReduceSum<keepdims = 0>(roots)
    }""")
    assert (joined(samples, "x") > 0).all()


def test_a_default_is_both_left_and_overridden(generate):
    samples = generate("""g (float[4] x, float[4] gain) => (float[4] y)
      <float[4] gain = {1, 2, 3, 0}> { y = Mul(x, gain) }""")
    assert "gain" not in samples[0]
    assert (samples[1]["gain"] != [1, 2, 3, 0]).all()


def test_a_huge_declared_input_is_refused(generate):
    with pytest.raises(UnverifiedError, match=r"'x' has shape \[1000000,1000000\].*--inputs"):
        generate("g (float[1000000, 1000000] x) => (float[?, ?] y) { y = Relu(x) }")


ADD = "g (float[n, 4] a, float[n, 4] b) => (float[n, 4] y) { y = Add(a, b) }"
GOOD = np.ones((2, 4), np.float32)


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ({"a": GOOD}, r"input 'b' is missing; it is float\[n,4\]"),
        ({"c": GOOD}, "no input 'c'; its inputs are 'a', 'b'"),
        ({"a": GOOD, "b": np.ones((2, 4), np.uint8)}, "'b' is uint8, but the model takes float32"),
        ({"a": GOOD, "b": GOOD.T}, r"'b' has shape \[4,2\], but the model takes \[n,4\]"),
        ({"a": GOOD[None], "b": GOOD}, r"'a' has shape \[1,2,4\]"),
    ],
)
def test_a_given_sample_that_does_not_fit_is_named(generate, tmp_path, sample, message):
    np.savez(tmp_path / "mine.npz", **sample)
    with pytest.raises(UsageError, match=f"mine.npz: .*{message}"):
        generate(ADD, inputs=[tmp_path / "mine.npz"])


@pytest.mark.parametrize(
    ("content", "message"), [(None, "No such file"), (b"text", "it is damaged, or not an .npz")]
)
def test_an_unreadable_sample_file_is_named(generate, tmp_path, content, message):
    if content:
        (tmp_path / "mine.npz").write_bytes(content)
    with pytest.raises(UsageError, match=f"mine.npz: {message}"):
        generate(ADD, inputs=[tmp_path / "mine.npz"])


def test_given_samples_whose_named_sizes_disagree_are_named(judge):
    with pytest.raises(UsageError, match="dimension 'n' is 2 in 'a' but 3 in 'b'"):
        judge(ADD, ADD, inputs=[{"a": GOOD, "b": np.ones((3, 4), np.float32)}])


def test_given_samples_that_the_original_cannot_run_show_nothing(judge):
    text = "g (int64[1] i) => (float[1] y) <float[4] table = {...}> { y = Gather(table, i) }"
    verdict = judge(text, text, inputs=[{"i": np.array([4])}])
    assert verdict.status == "unverified"
    assert "the original fails on the inputs given" in verdict.summary


def test_a_program_gives_inner_values(runtime):
    model = parse_model("g (float[4] x) => (float[4] y) { t = Neg(x) y = Relu(t) }")
    (values,) = runtime.run(program_of(read(model)).giving(["t"]), [{"x": GOOD[0]}])
    np.testing.assert_equal(values, {"t": -GOOD[0]})
