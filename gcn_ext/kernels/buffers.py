"""Large results on the CPU, without paying for a page fault every 4 KB."""

import ctypes
import mmap
import sys
from collections.abc import Callable

from torch import Tensor

_LARGE = 2**25  # bytes; glibc reuses no buffer of this size
_PIECE = 2**23


def by_rows(compute: Callable[[int, int], Tensor], count: int, width: int, like: Tensor) -> Tensor:
    """A [count, width] result, of which `compute(start, stop)` makes those rows.

    A large buffer comes fresh from the system, and its page faults cost more than the product that
    fills it. Huge pages avoid that, but the fast kernels take no `out=`. So they fill small pieces,
    whose memory is reused, and the pieces are copied.
    """
    row_bytes = width * like.element_size()
    if count * row_bytes < _LARGE or sys.platform != "linux":
        return compute(0, count)
    out = like.new_empty(count, width)
    address = ctypes.c_void_p(out.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE)
    ctypes.CDLL(None).madvise(address, ctypes.c_size_t(out.nbytes), mmap.MADV_HUGEPAGE)  # a hint
    step = max(_PIECE // row_bytes, 1)
    for start in range(0, count, step):
        out[start : start + step] = compute(start, min(start + step, count))
    return out
