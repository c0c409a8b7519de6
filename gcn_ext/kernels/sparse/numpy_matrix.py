"""A matrix on the CPU that is loaded with no torch operation, for small graphs or few features."""

import numpy as np
from torch import Tensor

from gcn_ext.core.protocols import EdgesLike
from gcn_ext.kernels.sparse import cpu
from gcn_ext.runtime import private
from gcn_ext.runtime.memory import bytes_of
from gcn_ext.runtime.mode import PLAIN_TENSORS

try:
    # The loops behind a COO matrix's `@`, from SciPy 1.15. They check no shape and no index.
    # Making the matrix that `@` needs would take several times as long as a tiny product.
    from scipy.sparse._sparsetools import coo_matmat_dense, coo_matvec
except ImportError:
    coo_matmat_dense = coo_matvec = None

HAS_UNSORTED = coo_matvec is not None
# With fewer entries, and fewer multiplications, a product does not repay sorting by row.
_UNSORTED_ENTRIES, _UNSORTED_WORK = 2**12, 2**15

Entries = tuple[cpu.Ids, cpu.Ids, cpu.Array]  # sources, destinations and values


class NumpyMatrix:
    """The matrix with these `entries`, whose ids are within the sizes of `edges`.

    If it `sorts`, it does so for all products but tiny ones.
    """

    def __init__(self, entries: Entries, edges: EdgesLike, sorts: bool = True) -> None:
        self.sorts = sorts
        self.entries: Entries | None = entries  # until no product needs them
        self.count, self.sizes = len(entries[0]), (edges.num_src, edges.num_dst)
        self.sorted: list[cpu.Loaded | None] = [None, None]  # the matrix, and its transpose

    def multiply(self, x: Tensor, transposed: bool) -> Tensor:
        """The product with `x` of [N, F] in the matrix's dtype, without gradients."""
        if (entries := self.entries) is not None:
            (src, dst, values), count, (nodes, width) = entries, self.count, x.shape
            rows, columns = (src, dst) if transposed else (dst, src)
            wanted, height = self.sizes[::-1] if transposed else self.sizes
            is_tiny = count < _UNSORTED_ENTRIES and count * width < _UNSORTED_WORK
            is_unsorted = HAS_UNSORTED and (is_tiny or not self.sorts)
            if is_unsorted and nodes == wanted and _is_plain_memory(x):
                out = x.new_zeros(height, width)
                given = np.frombuffer(bytes_of(x), values.dtype)
                sums = np.frombuffer(bytes_of(out), values.dtype)
                if width == 1:  # the loop for a vector is twice as fast
                    coo_matvec(count, rows, columns, values, given, sums)
                else:
                    coo_matmat_dense(count, width, rows, columns, values, given, sums)
                return out
            if self.sorted[transposed] is None:
                self.sorted[transposed] = cpu.load_arrays(rows, columns, values, height)
                if self.sorted[not transposed] and count >= _UNSORTED_ENTRIES:
                    self.entries = None
        x = (x.detach() if x.requires_grad else x).contiguous()
        return cpu.BACKEND.multiply(x, self.sorted[transposed])


def _is_plain_memory(x: Tensor) -> bool:
    """Whether torch need not see the product. A backward pass may be traced by itself."""
    is_watched = (
        private.count_dispatch_modes() or private.is_jit_tracing() or private.compiler_hook()
    )
    return type(x) in PLAIN_TENSORS and x.is_cpu and not is_watched
