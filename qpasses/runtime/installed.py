"""Find the onnxruntime that is installed, without loading it.

It is no dependency of the package: its CPU and GPU builds are different distributions with the
same files, so pip would put one over the other.
"""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from qpasses.base.errors import UnverifiedError

OLDEST = (1, 24)
_VERSION = re.compile(rb"""^__version__ = ["'](\d+)\.(\d+)""", re.MULTILINE)


@cache
def onnxruntime_version() -> tuple[int, int]:
    """Give its major and minor version; raise UnverifiedError if there is none that will do."""
    needed = "{}.{}".format(*OLDEST)
    spec = find_spec("onnxruntime")
    if spec is None or spec.origin is None:
        raise UnverifiedError(
            f"onnxruntime is not installed; run: pip install 'onnxruntime>={needed}' "
            "(onnxruntime-gpu or another build of it will do too)"
        )
    stated = _VERSION.search(Path(spec.origin).read_bytes())
    version = (int(stated[1]), int(stated[2])) if stated else OLDEST
    if version < OLDEST:
        raise UnverifiedError(
            "onnxruntime {}.{} is too old; upgrade it to {} or later, or give qpasses an "
            "environment of its own with `uv tool` or `pipx`".format(*version, needed)
        )
    return version


def has_sturdy_kernels() -> bool:
    """Tell whether it is known to take empty batches, and rows with a large mean.

    In 1.24 attention aborts on the first, and layer normalization loses the variance of the second.
    Every rewrite to or from those kernels would then fail, for no fault of its own.
    """
    return onnxruntime_version() >= (1, 32)
