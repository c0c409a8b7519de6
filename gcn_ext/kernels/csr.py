"""torch's own CSR storage, which is cuSPARSE's on a GPU."""

import warnings

import torch
from torch import Tensor

from gcn_ext.kernels.backend import Kernel


def matrix(pointers: Tensor, columns: Tensor, values: Tensor, shape: tuple[int, int]) -> Tensor:
    return torch.sparse_csr_tensor(pointers, columns, values, shape, check_invariants=False)


def sample(pointers: Tensor, columns: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """The entries of `left @ right.T` at the positions of a CSR matrix."""
    if len(columns) > len(left) * len(right):  # duplicates; torch would drop the excess entries
        return (left @ right.T)[torch.repeat_interleave(pointers.diff()), columns]
    positions = matrix(pointers, columns, left.new_zeros(len(columns)), (len(left), len(right)))
    return torch.sparse.sampled_addmm(positions, left, right.T, beta=0, out=positions).values()


class CsrLayout:
    """Sorted entries with 32-bit indices. Duplicates are merged, as cuSPARSE requires."""

    def __init__(self, rows: Tensor, columns: Tensor, shape: tuple[int, int]) -> None:
        keys, self.slots = columns.long().add(rows, alpha=shape[1]).unique(return_inverse=True)
        starts = torch.arange(0, (shape[0] + 1) * shape[1], shape[1], device=keys.device)
        self.pointers = torch.searchsorted(keys, starts, out_int32=True)
        self.columns, self.shape = (keys % shape[1]).int(), shape

    def load(self, values: Tensor) -> Tensor:
        merged = values.new_zeros(len(self.columns)).index_add_(0, self.slots, values)
        return matrix(self.pointers, self.columns, merged, self.shape)

    def sample(self, left: Tensor, right: Tensor) -> Tensor:
        return sample(self.pointers, self.columns, left, right).index_select(0, self.slots)


KERNEL = Kernel(CsrLayout, torch.sparse.mm)

# torch warns once per process that CSR is in beta, which says nothing to a caller who made none.
with warnings.catch_warnings(record=True):
    warnings.simplefilter("ignore")
    torch.zeros(1, 1, device="cpu").to_sparse_csr()
