"""`--skip-padding`, for the models in which a padded position reaches an output."""

import numpy as np
import pytest

import qpasses
from tests.support.encoders import awkward_batch, encoder, is_packed, optimized, result_of


@pytest.mark.parametrize(
    ("spelling", "tolerance"),
    [
        ({"head": "every token"}, 1e-5),
        ({"dense": "dynamic"}, 0.1),
        ({"attention": "clipped", "head": "mean"}, 0.1),
    ],
    ids=["outputs", "ranges", "clipped masks"],
)
def test_padding_that_matters_is_skipped_only_on_request(spelling, tolerance):
    model = encoder(**spelling)
    assert not is_packed(optimized(model, verify=False))
    result, feeds = optimized(model, skip_padding=True, verify=False), awkward_batch(model)
    assert is_packed(result)
    expected, actual = result_of(model, feeds), result_of(result, feeds)
    real = feeds["mask"] != 0 if actual.ndim == 3 else ...
    np.testing.assert_allclose(actual[real], expected[real], atol=tolerance)
    assert optimized(result, skip_padding=True, verify=False) == result
    unpacked = optimized(model, skip_padding=True, verify=False, disable=["pack_tokens"])
    np.testing.assert_allclose(actual, result_of(unpacked, feeds), atol=1e-5)


def test_verify_overlooks_padded_positions_only_on_request(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    model = encoder(head="every token", dense="dynamic")
    result = optimized(model, skip_padding=True, verify=False)
    qpasses.verify(model, result, skip_padding=True)
    with pytest.raises(qpasses.MismatchError) as caught:
        qpasses.verify(model, result)
    assert caught.value.report["validation"]["status"] == "failed"
