"""torch's own CSR storage, which is cuSPARSE's on a GPU."""

import warnings
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from gcn_ext.kernels.sparse.backend import Backend, Positions
from gcn_ext.runtime.autocast import full_precision


def matrix(pointers: Tensor, columns: Tensor, values: Tensor, shape: tuple[int, int]) -> Tensor:
    return torch.sparse_csr_tensor(
        pointers, columns, values, shape, device=values.device, check_invariants=False
    )


def sddmm(pointers: Tensor, columns: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """The entries of `left @ right.T` at the positions of a CSR matrix."""
    if len(columns) > len(left) * len(right):  # duplicates; torch would drop the excess entries
        return (left @ right.T)[
            torch.repeat_interleave(pointers.diff(), output_size=len(columns)), columns
        ]
    positions = matrix(pointers, columns, left.new_zeros(len(columns)), (len(left), len(right)))
    return torch.sparse.sampled_addmm(positions, left, right.T, beta=0).values()


class CsrLayout:
    """Sorted and distinct entries with 32-bit indices, as cuSPARSE requires.

    Counting the distinct entries would make the host wait. So there is room for all, and the room
    that duplicates leave holds zeros, in a few spare rows below the matrix.
    """

    reorders = False

    def __init__(self, positions: Positions) -> None:
        self.height, width = positions.shape
        keys, order = _flat_places(positions).sort()
        ranks = keys.diff(prepend=keys[:1]).ne(0).cumsum(0, dtype=torch.int32)
        self.slots = torch.empty_like(ranks).scatter_(0, order, ranks)
        del order  # each array is freed as early as it can be
        room, first_spare = min(len(keys), self.height * width), self.height * width
        self.shape = self.height + -(-room // width), width
        places = torch.arange(first_spare, first_spare + room, device=keys.device)
        places[ranks] = keys
        del keys, ranks
        starts = torch.arange(0, (self.shape[0] + 1) * width, width, device=places.device)
        self.pointers = torch.searchsorted(places, starts, out_int32=True)
        self.columns = places.remainder_(width).int()

    def load(self, values: Tensor) -> tuple[Tensor, int]:
        merged = values.new_zeros(len(self.columns)).index_add_(0, self.slots, values)
        return matrix(self.pointers, self.columns, merged, self.shape), self.height

    def sddmm(self, left: Tensor, right: Tensor) -> Tensor:
        left = F.pad(left, (0, 0, 0, self.shape[0] - self.height))
        return sddmm(self.pointers, self.columns, left, right).index_select(0, self.slots)


def _flat_places(positions: Positions) -> Tensor:
    """Where each entry would be in the dense matrix, flattened."""
    rows, columns = positions.listed()
    return rows.to(torch.int64, copy=True).mul_(positions.shape[1]).add_(columns)


def backend(spmm: Callable[[Tensor, Tensor], Tensor]) -> Backend:
    """The backend that multiplies a CSR tensor by features with `spmm`."""
    return Backend(CsrLayout, lambda x, loaded: _multiply(x, *loaded, spmm))


@full_precision
def _multiply(x: Tensor, sparse: Tensor, height: int, spmm: Callable[..., Tensor]) -> Tensor:
    return spmm(sparse, x)[:height].detach()  # autograd forbids writes to a view that we return


def _spmm(sparse: Tensor, x: Tensor) -> Tensor:
    """`torch.sparse.mm`, less its second buffer. A kernel might keep a NaN in an empty `out`."""
    out = x.new_zeros(sparse.shape[0], x.shape[1])
    return torch.addmm(out, sparse, x, beta=0, out=out)


BACKEND = backend(_spmm)

# torch warns once per process that CSR is in beta, which says nothing to a caller who made none.
with warnings.catch_warnings(record=True):
    warnings.simplefilter("ignore")
    torch.zeros(1, 1, device="cpu").to_sparse_csr()
