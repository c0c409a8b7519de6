"""The CPU backend: `embedding_bag` with per-sample weights is torch's fastest CSR product."""

import functools

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from gcn_ext.kernels import buffers
from gcn_ext.kernels.sparse import csr
from gcn_ext.kernels.sparse.backend import Backend, Positions

try:
    # The counting sort behind `tocsr`. That method would also merge duplicates, and its checks take
    # several times as long as the sort on the graph of a mini-batch.
    from scipy.sparse._sparsetools import coo_tocsr
except ImportError:
    coo_tocsr = None

# MKL's CSR product is the faster one for narrow features, given enough entries to repay its set-up.
_MKL = torch.backends.mkl.is_available()
_MANY = 2**15
_FEW = 2**13  # multiplications; fewer do not repay making a CSR tensor
_COUNTING = np.arange(2**14, dtype=np.int32)  # slicing it is quicker than a new `arange`
_CHECK_ORDER_FROM = 4096  # entries; fewer are sorted as quickly as they are checked

Ids = NDArray[np.int32]
Array = NDArray[np.generic]
Loaded = tuple[Tensor, Tensor, Tensor]  # a CSR matrix's pointers, columns and values


def _arange(size: int) -> Ids:
    return _COUNTING[:size] if size <= len(_COUNTING) else np.arange(size, dtype=np.int32)


def _by_row(rows: Ids, columns: Ids, values: Array, size: int) -> tuple[Ids, Ids, Array]:
    """CSR pointers, columns and values."""
    count = len(rows)
    if coo_tocsr is None:
        order = rows.argsort(kind="stable")
        pointers = rows[order].searchsorted(np.arange(size + 1)).astype(np.int32)
        return pointers, columns[order], values[order]
    found = np.empty(size + 1, np.int32), np.empty(count, np.int32), np.empty_like(values)
    coo_tocsr(size, 0, count, rows, columns, values, *found)
    return found


def load_arrays(rows: Ids, columns: Ids, values: Array, height: int) -> Loaded:
    """What a `BagLayout` would load for these entries, in one sort and with no torch operation."""
    pointers, columns, values = _by_row(rows, columns, values, height)
    return torch.from_numpy(pointers), torch.from_numpy(columns), torch.from_numpy(values)


def load_once(positions: Positions, values: Tensor) -> Loaded:
    """What a `BagLayout` would load. Sorting the values spares a gather, but leaves no order."""
    pointers, columns, grouped = _grouped(positions, values.contiguous().numpy())
    return pointers, columns, values.contiguous() if grouped is None else grouped


def _grouped(positions: Positions, values: Array | None) -> tuple[Tensor, Tensor, Tensor | None]:
    """CSR pointers and columns, and in their order the `values`, or else each entry's number.

    The last is None if the entries are in that order already, as in blocks and sparse features.
    """
    row_ids, column_ids, (height, _), diagonal, zero_loops = positions
    rows, columns = row_ids.numpy(), column_ids.numpy()
    if not (diagonal or zero_loops) and len(rows) >= _CHECK_ORDER_FROM:
        if (rows[1:] >= rows[:-1]).all():
            ends = row_ids.bincount(minlength=height).cumsum(0, dtype=torch.int32)
            return F.pad(ends, (1, 0)), column_ids, None
    if zero_loops:  # they are sorted into an extra last row, which is then cut off
        rows = np.where(rows == columns, np.int32(height), rows)
    if diagonal:
        nodes = _arange(diagonal)
        rows, columns = np.concatenate((rows, nodes)), np.concatenate((columns, nodes))
    values = _arange(len(rows)) if values is None else values
    pointers, columns, values = _by_row(rows, columns, values, height + zero_loops)
    if zero_loops:
        pointers, columns, values = pointers[:-1], columns[: pointers[-2]], values[: pointers[-2]]
    return torch.from_numpy(pointers), torch.from_numpy(columns), torch.from_numpy(values)


class BagLayout:
    """Entries grouped by row. Duplicates stay apart."""

    def __init__(self, positions: Positions) -> None:
        self.pointers, self.columns, self.order = _grouped(positions, None)
        self.size, self.reorders = len(positions.rows) + positions.diagonal, self.order is not None

    def load(self, values: Tensor) -> Loaded:
        values = values.contiguous() if self.order is None else values.index_select(0, self.order)
        return self.pointers, self.columns, values

    def sddmm(self, left: Tensor, right: Tensor) -> Tensor:
        if (missing := 8 - left.size(1)) > 0:  # narrower rows miss the vector instructions
            left, right = F.pad(left, (0, missing)), F.pad(right, (0, missing))
        grouped = csr.sddmm(self.pointers, self.columns, left, right)
        if self.order is None:
            return grouped
        return grouped.new_zeros(self.size).index_add_(0, self.order, grouped)


def _multiply(x: Tensor, matrix: Loaded, piece: bool = False) -> Tensor:
    pointers, columns, values = matrix
    count, width = pointers.numel() - 1, x.shape[1]
    if not piece and count * width * x.itemsize >= buffers.LARGE:
        return buffers.by_rows(functools.partial(_some_rows, x, matrix), count, width, x)
    if x.dtype is torch.float64 and values.numel() * width >= _FEW:  # `embedding_bag` is slow
        if width > 16 or not _MKL:
            return torch.sparse.mm(csr.matrix(*matrix, (count, len(x))), x, "sum")
    elif width > 7 or not _MKL or values.numel() <= max(4 * count, _MANY):
        return torch.embedding_bag(x, columns, pointers, False, 0, False, values, True)[0]
    return csr.BACKEND.multiply(x, (csr.matrix(*matrix, (count, len(x))), count))


def _some_rows(x: Tensor, matrix: Loaded, start: int, stop: int) -> Tensor:
    pointers, columns, values = matrix
    first, last = int(pointers[start]), int(pointers[stop])
    part = pointers[start : stop + 1] - first, columns[first:last], values[first:last]
    return _multiply(x, part, piece=True)


BACKEND = Backend(BagLayout, _multiply)
