"""The CPU backend: `embedding_bag` with per-sample weights is torch's fastest CSR product."""

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from gcn_ext.kernels import csr
from gcn_ext.kernels.backend import Kernel


class BagLayout:
    """Entries grouped by row, with 32-bit indices. Duplicates stay apart."""

    def __init__(self, rows: Tensor, columns: Tensor, shape: tuple[int, int]) -> None:
        # Transposing a matrix with one entry per row is a counting sort, and merges nothing.
        count = len(rows)
        parts = columns.int().numpy(), rows.int().numpy(), np.arange(count + 1, dtype=np.int32)
        grouped = scipy.sparse.csr_array(parts, shape=(count, shape[0])).tocsc()
        self.pointers, self.columns, self.order = (
            torch.from_numpy(part) for part in (grouped.indptr, grouped.data, grouped.indices)
        )

    def load(self, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self.pointers, self.columns, values.index_select(0, self.order)

    def sample(self, left: Tensor, right: Tensor) -> Tensor:
        grouped = csr.sample(self.pointers, self.columns, left, right)
        return torch.empty_like(grouped).scatter_(0, self.order.long(), grouped)


def _multiply(matrix: tuple[Tensor, Tensor, Tensor], x: Tensor) -> Tensor:
    pointers, columns, values = matrix
    return torch.embedding_bag(x, columns, pointers, False, 0, False, values, True)[0]


KERNEL = Kernel(BagLayout, _multiply)
