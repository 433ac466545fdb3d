"""The rule language and the machinery that applies it. Rules import from here."""

from qpasses.base.arrays import Array
from qpasses.base.options import Option
from qpasses.graph.constants import Const
from qpasses.graph.quantization import Dequantized, Quantized, QuantParams
from qpasses.rewrite.builder import Builder
from qpasses.rewrite.editor import Editor
from qpasses.rewrite.matching import Pattern
from qpasses.rewrite.onnxscript_rules import from_onnxscript
from qpasses.rewrite.pattern import SubPattern, any_of, either, optional, skipping, where
from qpasses.rewrite.refusal import known, require
from qpasses.rewrite.steps import Pass, Rule, Step, graph_pass, lowering, rule, steps_in
from qpasses.rewrite.target import Analysis, Objection, Target
from qpasses.validation.numerics import Numerics

EXACT = Numerics.EXACT
ROUNDING = Numerics.ROUNDING
ONE_STEP = Numerics.ONE_STEP
LOSSY = Numerics.LOSSY

__all__ = [
    "EXACT", "LOSSY", "ONE_STEP", "ROUNDING", "Analysis", "Array", "Builder", "Const",
    "Dequantized", "Editor", "Numerics", "Objection", "Option", "Pass", "Pattern", "QuantParams",
    "Quantized", "Rule", "Step", "SubPattern", "Target", "any_of", "either", "from_onnxscript",
    "graph_pass", "known", "lowering", "optional", "require", "rule", "skipping", "steps_in",
    "where",
]  # fmt: skip
