"""The short-time Fourier transform."""

import numpy as np
from onnx_ir import Value

from qpasses.graph.operators import attribute, input_at, operand
from qpasses.graph.sizes import rank, static_size
from qpasses.rewrite import EXACT, ROUNDING, Builder, Const, any_of, known, lowering, require


@lowering(any_of("STFT"), numerics=EXACT)
def standardize_stft(b: Builder, x: Value) -> Value:
    """Give a real signal the last axis of 1 that ONNX requires and onnxruntime does without."""
    require(rank(x) == 2, "the signal is not of rank 2")
    return b.like_root(b.Unsqueeze(x, axes=[2]), *b.root.inputs[1:])


@lowering(any_of("STFT"), numerics=ROUNDING)
def stft_as_conv(b: Builder, x: Value) -> Value:
    """The STFT of a real signal is a Conv with the windowed cosine and sine of each frequency."""
    require(rank(x) == 2 or static_size(x, 2) == 1, "the signal may be complex")
    step = known(Const.of(operand(b.root, 1)), "the frames are not constant")
    window, stated = input_at(b.root, 2), Const.of(input_at(b.root, 3))
    length = int(stated.array.item()) if stated else static_size(window, 0)
    length = known(length, "the frames are not constant")
    bins = length // 2 + 1 if attribute(b.root, "onesided") else length
    turns = np.outer(np.arange(bins), np.arange(length)) % length / length
    waves = np.exp(-2j * np.pi * turns).round(15)  # So that a sine is 0 at half a turn.
    filters = np.stack([waves.real, waves.imag], 1).reshape(2 * bins, 1, length)
    weight = b.constant(filters, known(x.dtype, "the signal may be complex"))
    weight = weight if window is None else b.Mul(weight, window)
    spectra = b.Conv(b.Reshape(x, [0, 1, -1]), weight, strides=[int(step.array.item())])
    return b.Reshape(b.Transpose(spectra, perm=[0, 2, 1]), [0, 0, bins, 2])
