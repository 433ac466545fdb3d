"""Memory that has been freed, but still counts against the process."""

import ctypes
import sys


def trim_heap() -> None:
    """Give the system what glibc keeps of freed memory. Other allocators do so by themselves."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
