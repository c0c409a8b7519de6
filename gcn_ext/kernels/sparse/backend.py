"""What a library supplies so that its sparse kernels can run our products."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor


class Positions(NamedTuple):
    """Where a sparse matrix has entries: at (rows[i], columns[i]), and then on the diagonal."""

    rows: Tensor
    columns: Tensor
    shape: tuple[int, int]
    diagonal: int  # how many entries of the diagonal follow
    zero_loops: bool  # whether the entries with rows[i] == columns[i] are zeros, to skip at will

    def listed(self) -> tuple[Tensor, Tensor]:
        """The row and the column of every entry."""
        if not self.diagonal:
            return self.rows, self.columns
        nodes = torch.arange(self.diagonal, dtype=self.rows.dtype, device=self.rows.device)
        return torch.cat([self.rows, nodes]), torch.cat([self.columns, nodes])


class Layout(Protocol):
    """Positions, sorted into a library's own storage. It is made from 32-bit indices."""

    @property
    def reorders(self) -> bool:
        """Whether `sddmm` spends a pass on reordering, which the transpose's might not need."""

    def __init__(self, positions: Positions) -> None: ...

    def load(self, values: Any) -> object:
        """The matrix with one of these values at each position, for `Backend.multiply`."""

    def sddmm(self, left: Tensor, right: Tensor) -> Tensor:
        """The entry of `left @ right.T` at each position."""


class Backend(NamedTuple):
    """A storage, and the product of dense [N, F] features with a loaded matrix, without gradients.

    One that `broadcasts` also takes values of [E, C, 1] with features of [N, C, F]. One that
    `skips_ones` loads None for values that are all 1, and is faster without values on a GPU.
    """

    layout: type[Layout]
    multiply: Callable[[Tensor, Any], Tensor]
    broadcasts: bool = False
    skips_ones: bool = False
