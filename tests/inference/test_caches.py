"""Which of a decoder's declared sizes inference takes to be alike."""

import pytest

import qpasses
from qpasses.testing import parse_model

MODEL = """
g (int64[n,s] TOKENS, float[n,2,p,4] keys, float[n,2,NAME,4] values, float[n,2,s,4] new)
  => (int64[4] difference, float[n,2,t,4] all_keys, float[n,2,u,4] all_values)
  <int64[1] start = {-3}, int64[1] end = {99}, int64[1] axis = {2}> {
  all_keys = Concat<axis = 2>(keys, new)
  APPEND
  first = Shape(keys)
  second = Shape(values)
  difference = Sub(first, second)
}
"""
APPENDED = "all_values = Concat<axis = 2>(values, new)"
TRIMMED = "whole = Concat<axis = 2>(values, new) all_values = Slice(whole, start, end, axis)"


@pytest.mark.parametrize(
    ("tokens", "name", "append", "is_alike"),
    [
        pytest.param("input_ids", "p", APPENDED, True, id="caches that grow together"),
        pytest.param("input_ids", "q", APPENDED, False, id="another name"),
        pytest.param("input_ids", "p", TRIMMED, False, id="a sliding window"),
        pytest.param("audio", "p", APPENDED, False, id="no tokens"),
    ],
)
def test_only_growing_caches_are_trusted(tokens, name, append, is_alike):
    text = MODEL.replace("TOKENS", tokens).replace("NAME", name).replace("APPEND", append)
    result = qpasses.optimize(parse_model(text), verify=False)
    assert ("Sub" not in result.report["after"]["ops"]) == is_alike
