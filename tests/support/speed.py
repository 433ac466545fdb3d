"""Optimize for onnxruntime, and count the integer kernels that it then runs."""

import platform
from functools import cache

import pytest

from qpasses.optimizer import run
from qpasses.options import Options
from qpasses.runtime.client import Runtime
from qpasses_rules.targets.onnxruntime.analysis.layers import INTEGER_KERNELS
from tests.support.deployment import deployed_operators

on_x86 = pytest.mark.skipif(
    platform.machine() not in ("x86_64", "AMD64"), reason="onnxruntime fuses differently elsewhere"
)


_shared_runtime = cache(Runtime)


def for_onnxruntime(model, **options):
    return run(
        model, None, Options.of("optimize", target="onnxruntime", **options), _shared_runtime()
    )


def integer_kernels(model):
    found = deployed_operators(model)
    return sum(found[kernel] for kernel in INTEGER_KERNELS)
