"""Hand back to the system the memory that encoding has freed.

glibc keeps freed blocks of up to 32 MB in its heap. The codes that are stored between them leave
holes that later tensors do not fit, so the process would grow as if nothing had been saved.
"""

import ctypes
import sys

_BYTES_BETWEEN_TRIMS = 64 << 20

_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
_passed = 0


def count(size: int) -> None:
    """Note that a CPU tensor of this many bytes is about to be encoded or decoded."""
    global _passed
    _passed += size
    if _trim is not None and _passed >= _BYTES_BETWEEN_TRIMS:
        _passed = 0
        _trim(0)
