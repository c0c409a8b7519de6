"""Large results on the CPU, without paying for a page fault every 4 KB."""

import ctypes
import mmap
import sys
from collections.abc import Callable

from torch import Tensor

LARGE = 2**25  # bytes; glibc reuses no buffer of this size
_PIECE = 2**23
_HUGE_PAGES = 14  # Linux's MADV_HUGEPAGE, which some builds of `mmap` do not name


def is_large(x: Tensor) -> bool:
    """Whether a float32 result of this size would come fresh from the system."""
    return 4 * x.numel() >= LARGE


def empty(count: int, width: int, like: Tensor) -> Tensor:
    """A [count, width] buffer, in huge pages if it is large.

    A large buffer comes fresh from the system, and its page faults cost more than the product that
    fills it.
    """
    out = like.new_empty(count, width)
    if _wants_huge_pages(out.nbytes):
        address = ctypes.c_void_p(out.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE)
        ctypes.CDLL(None).madvise(address, ctypes.c_size_t(out.nbytes), _HUGE_PAGES)
    return out


def by_rows(compute: Callable[[int, int], Tensor], count: int, width: int, like: Tensor) -> Tensor:
    """A [count, width] result, of which `compute(start, stop)` makes those rows.

    A kernel that takes no `out=` cannot fill huge pages. So it fills small pieces, whose memory is
    reused, and the pieces are copied.
    """
    row_bytes = width * like.element_size()
    if not _wants_huge_pages(count * row_bytes):
        return compute(0, count)
    out, step = empty(count, width, like), 1 << (_PIECE // row_bytes | 1).bit_length() - 1
    for start in range(0, count, step):
        out[start : start + step] = compute(start, min(start + step, count))
    return out


def _wants_huge_pages(size: int) -> bool:
    return size >= LARGE and sys.platform == "linux"
