"""The CPU backend: `embedding_bag` with per-sample weights is torch's fastest CSR product."""

import numpy as np
import torch

# The counting sort behind `tocsr`. That method would also merge duplicates, and its checks take
# several times as long as the sort on the graph of a mini-batch.
from scipy.sparse._sparsetools import coo_tocsr
from torch import Tensor

from gcn_ext.kernels import csr
from gcn_ext.kernels.backend import Kernel
from gcn_ext.kernels.buffers import by_rows


class BagLayout:
    """Entries grouped by row. Duplicates stay apart."""

    def __init__(self, rows: Tensor, columns: Tensor, shape: tuple[int, int]) -> None:
        row, count = rows.numpy(), rows.size(0)
        self.order: Tensor | None = None
        if (row[1:] >= row[:-1]).all():  # as a sampler's blocks and sparse features come
            # The public `searchsorted` takes eight times as long.
            self.pointers = torch._convert_indices_from_coo_to_csr(rows, shape[0], out_int32=True)
            self.columns = columns
            return
        parts = [np.empty(size, np.int32) for size in (shape[0] + 1, count, count)]
        coo_tocsr(*shape, count, row, columns.numpy(), np.arange(count, dtype=np.int32), *parts)
        self.pointers, self.columns, self.order = map(torch.from_numpy, parts)

    def load(self, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        grouped = values.contiguous() if self.order is None else values.index_select(0, self.order)
        return self.pointers, self.columns, grouped

    def sample(self, left: Tensor, right: Tensor) -> Tensor:
        grouped = csr.sample(self.pointers, self.columns, left, right)
        if self.order is None:
            return grouped
        return torch.zeros_like(grouped).index_add_(0, self.order, grouped)


def _multiply(matrix: tuple[Tensor, Tensor, Tensor], x: Tensor) -> Tensor:
    count = matrix[0].size(0) - 1

    def rows(start: int, stop: int) -> Tensor:
        pointers, columns, values = matrix
        if stop - start < count:
            first, last = int(pointers[start]), int(pointers[stop])
            pointers = pointers[start : stop + 1] - first
            columns, values = columns[first:last], values[first:last]
        if x.dtype == torch.float64:  # for which `embedding_bag` has no tuned kernel
            part = csr.matrix(pointers, columns, values, (stop - start, x.size(0)))
            return torch.sparse.mm(part, x, "sum")
        return torch.embedding_bag(x, columns, pointers, False, 0, False, values, True)[0]

    return by_rows(rows, count, x.size(1), x)


KERNEL = Kernel(BagLayout, _multiply)
