"""The options that narrow what a model computes, before any target sees it."""

from qpasses_rules.targets.onnxruntime.padding.narrowing import SKIP_PADDING

__all__ = ["SKIP_PADDING"]
