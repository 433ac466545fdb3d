"""The target for onnxruntime's WebGPU provider, which browsers run through transformers.js."""

from qpasses_rules.targets.webgpu.target import WEBGPU

__all__ = ["WEBGPU"]
