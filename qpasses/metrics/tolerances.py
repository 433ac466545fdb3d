"""Every tolerance of validation, with its reason. None depends on the candidate's own error."""

# One piece: floats

FLOAT32 = 2.0**-14
"""Of an element's local scale. A long sum in another order errs by about 2^-20, and a wrong
constant by far more."""
FLOAT64 = 2.0**-30
"""The same for doubles: far above their rounding, and far below that of float32."""
HALF_ULPS = 8
"""For float16 and bfloat16, which onnxruntime rounds to only where a chain of operators ends."""
HALF_PEAK_OVER_TYPICAL = 4
"""Half precision moves few elements by its whole tolerance. A scale that is 1% off moves all."""
FUNCTION_SCALE = 2.0**-6
FUNCTION_RANGE = 4.0
"""No local scale is below this share of the tensor's size, which counts up to this range. Erf and
Tanh have an absolute error near 2^-22, which is all that is left in the tail of a GELU."""
AT_EXTREMES = 64
"""On huge, constant or offset inputs a bound is this much wider. Kernels lose digits there that no
nudge shows, as InstanceNormalization does, while a fault that needs such inputs is a gross one."""
SHORTEST_LINE = 4
"""Fewer elements than this, along an axis, say nothing of their neighbours' size."""
SMALL_QUANTILE, SMALL_QUANTILE_OF_SPREAD = 0.1, 0.125
"""The size of a tensor's small elements, which no mask or outlier moves. A tenth of normally
distributed values lie within an eighth of their spread."""

# One piece: rounding boundaries and ill-conditioned sums

SUM_NUDGE = 2.0**-22
"""The rounding of a term of a sum, which is all that is left where large terms cancel."""
SAME_INPUT_NUDGE = 2.0**-21
"""How near a boundary a float that both sides read may be and round either way: a few ulps, for a
division that became a multiplication."""
ROUNDING_NUDGE = 2.0**-17
"""The same for a float that each side computes for itself, as a share of its local scale."""
ONE_STEP_NUDGE = 2.0**-11
"""The same where a rule changes how a code is rounded: some 3% of a step, for 8 bits."""
COARSE_NUDGE = 2.0**-6
"""QLinearSoftmax rounds the reciprocal of its scale down to a whole number, and its exponentials
to a table."""
TAIL_FACTOR, TAIL_SHARE = 16, 2.0**-12
"""Float error has a long tail, so this share of the codes may be this much further from theirs."""
RESPONSE_MARGIN = 4.0
"""Of a few random nudges, even the largest may move an element less than rounding does."""
MAX_STEPS_IN_SERIES = 4
"""After more quantizers than this, a nudge has grown enough to excuse anything."""

# Whole runs, in relative L2 error

WHOLE = 2.0**-11
"""What rounding may add up to at an output, beyond the original's own noise."""
GROSS = 2.0**-9
"""The same for a region of a few nodes on another runtime, where only a plain fault is sought."""
WHOLE_MARGIN = 3.0
"""Over that noise, of which a run or two give only an estimate."""
WHOLE_MOST = 0.75
"""No bound is wider, since an output of zeros is at 1."""
WHOLE_SIZE_RATIO = 2.0
"""Where noise alone moves an output further than that, it must still keep its size this closely."""
FLIPPED_LABELS = 2
"""Of an integer output that rounding has a say in, this many may flip beyond the noise."""
FEW_DETECTED = 64
"""Where the data decides a length, an output of fewer numbers may change its size at will."""
REDRAWN_SCALE = 2.0**-7
"""Moving each scale by this share makes every quantizer round anew, and changes little else."""
REDRAWN_INPUT = 2.0**-20
"""Moving float inputs by this share does the same for float arithmetic."""

# Guessing pairs

NEAR = 0.25
"""Two values further apart than this, in relative L2 error, are not versions of each other."""
