"""The CPU backend: `embedding_bag` with per-sample weights is torch's fastest CSR product."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gcn_ext.kernels import arrays, buffers, csr
from gcn_ext.kernels.arrays import Array
from gcn_ext.kernels.backend import Backend

try:
    # The counting sort behind `tocsr`. That method would also merge duplicates, and its checks take
    # several times as long as the sort on the graph of a mini-batch.
    from scipy.sparse._sparsetools import coo_tocsr
except ImportError:
    coo_tocsr = None

# MKL's CSR product is the faster one for narrow features, given enough entries to repay its set-up.
_MKL = torch.backends.mkl.is_available()
_MANY = 2**15


def _by_row(rows: Array, columns: Array, size: int) -> tuple[Array, Array, Array]:
    """CSR pointers and columns, and the place that each entry came from."""
    count = len(rows)
    if coo_tocsr is None:
        order = rows.argsort(kind="stable").astype(np.int32)
        return rows[order].searchsorted(np.arange(size + 1)).astype(np.int32), columns[order], order
    found = np.empty(size + 1, np.int32), np.empty(count, np.int32), np.empty(count, np.int32)
    coo_tocsr(size, 0, count, rows, columns, arrays.arange(count, rows), *found)
    return found


class BagLayout:
    """Entries grouped by row. Duplicates stay apart."""

    def __init__(self, rows: Array, columns: Array, shape: tuple[int, int], loops: int) -> None:
        self.size, height = len(rows), shape[0]
        if type(rows) is not np.ndarray:
            row, column = rows.int().numpy(), columns.int().numpy()
            if not loops and (row[1:] >= row[:-1]).all():  # as blocks and sparse features come
                self.pointers = F.pad(
                    rows.bincount(minlength=height).cumsum(0, dtype=torch.int32), (1, 0)
                )
                self.columns, self.order = columns.int(), None
                return
            rows, columns = row, column
        if loops:  # they go to a last row, which is cut off
            rows = rows.copy()
            rows[:loops][rows[:loops] == columns[:loops]] = height
        pointers, columns, order = _by_row(rows, columns, height + (loops > 0))
        if loops:
            pointers, columns, order = pointers[:-1], columns[: pointers[-2]], order[: pointers[-2]]
        self.pointers, self.columns = torch.from_numpy(pointers), torch.from_numpy(columns)
        self.order = order

    @property
    def sorts(self) -> bool:
        return self.order is not None

    def load(self, values: Array) -> tuple[Tensor, Tensor, Tensor]:
        if self.order is None:
            values = arrays.tensor(values).contiguous()
        elif type(values) is not np.ndarray:
            values = values.index_select(0, torch.from_numpy(self.order))
        else:
            values = torch.from_numpy(values.take(self.order))
        return self.pointers, self.columns, values

    def sample(self, left: Tensor, right: Tensor) -> Tensor:
        if (missing := 8 - left.size(1)) > 0:  # narrower rows miss the vector instructions
            left, right = F.pad(left, (0, missing)), F.pad(right, (0, missing))
        grouped = csr.sample(self.pointers, self.columns, left, right)
        if self.order is None:
            return grouped
        return grouped.new_zeros(self.size).index_add_(0, torch.from_numpy(self.order), grouped)


def _multiply(x: Tensor, matrix: tuple[Tensor, Tensor, Tensor], whole: bool = False) -> Tensor:
    pointers, columns, values = matrix
    count, width = pointers.numel() - 1, x.shape[1]
    if not whole and count * width * x.itemsize >= buffers.LARGE:
        return buffers.by_rows(
            lambda *rows: _multiply(x, _part(matrix, *rows), True), count, width, x
        )
    double = x.dtype is torch.float64  # for which `embedding_bag` has no tuned kernel
    if (
        width <= (16 if double else 7)
        and _MKL
        and (double or values.numel() > max(4 * count, _MANY))
    ):
        return csr.BACKEND.multiply(x, (csr.matrix(*matrix, (count, len(x))), count))
    if double:
        return torch.sparse.mm(csr.matrix(*matrix, (count, len(x))), x, "sum")
    return torch.embedding_bag(x, columns, pointers, False, 0, False, values, True)[0]


def _part(
    matrix: tuple[Tensor, Tensor, Tensor], start: int, stop: int
) -> tuple[Tensor, Tensor, Tensor]:
    pointers, columns, values = matrix
    first, last = int(pointers[start]), int(pointers[stop])
    return pointers[start : stop + 1] - first, columns[first:last], values[first:last]


BACKEND = Backend(BagLayout, _multiply)
