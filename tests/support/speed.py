"""Optimize for onnxruntime, and count the integer kernels that it then runs."""

import platform
from functools import cache

import pytest

from qpasses.base.options import Options
from qpasses.commands.optimize import optimize_on
from qpasses.runtime.client import Runtime
from qpasses_rules.targets.onnxruntime.analysis.layers import INTEGER_KERNELS
from tests.support.deployment import deployed_operators

on_x86 = pytest.mark.skipif(
    platform.machine() not in ("x86_64", "AMD64"), reason="onnxruntime fuses differently elsewhere"
)


_shared_runtime = cache(Runtime)


def for_onnxruntime(model, **options):
    return optimize_on(
        _shared_runtime(), model, Options.of("optimize", target="onnxruntime", **options)
    )


def integer_kernels(model):
    found = deployed_operators(model)
    return sum(found[kernel] for kernel in INTEGER_KERNELS)
