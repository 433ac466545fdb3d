"""Test rules against cases in ONNX text syntax, on onnxruntime."""

from qpasses.testing.cases import Case, load_cases, parse_model
from qpasses.testing.examples import examples_json
from qpasses.testing.runner import check_attributes, check_case, check_variants, run_case

__all__ = [
    "Case",
    "check_attributes",
    "check_case",
    "check_variants",
    "examples_json",
    "load_cases",
    "parse_model",
    "run_case",
]
