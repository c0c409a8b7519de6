"""A graph's matrix in one dtype, with the scaling by degrees not yet multiplied in."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from gcn_ext import modes
from gcn_ext.kernels import arrays
from gcn_ext.kernels.arrays import Array
from gcn_ext.kernels.pattern import Complete, Pattern

T = TypeVar("T")


class Matrix:
    """`values[e] / (dst[i] · src[j])` for each edge e from j to i, plus `diagonal`.

    A part that is None is left out, and `dst` and `diagonal` may be one number for all nodes.
    Where there is a diagonal, `values` is 0 at the self-loops. Dividing, where the formulas
    multiply by a negative power, keeps gradients from overflowing.
    """

    kept = False  # whether later calls will use it, so that it repays any preparation
    alone = False  # whether no other values will come for its edges, and want their sorted order

    def __init__(
        self,
        edges: Pattern,
        dtype: torch.dtype,
        values: Array,
        dst: Array = None,
        src: Array = None,
        diagonal: Array = None,
    ) -> None:
        self.edges, self.dtype, self.values = edges, dtype, values
        self.dst, self.src, self.diagonal = dst, src, diagonal
        self.memo: dict[Any, Any] = {}  # the forms in which backends hold it

    def tensors(self) -> "Matrix":
        """This matrix in torch."""
        if isinstance(self.edges.src, Tensor):
            return self
        parts = map(arrays.tensor, (self.values, self.dst, self.src, self.diagonal))
        return Matrix(self.edges.tensors(), self.dtype, *parts)

    def derived(self, make: Callable[["Matrix"], T]) -> T:
        """`make(self)`, made once, and fit for a later product that wants a gradient."""
        if make not in self.memo:
            with modes.lasting(), torch.enable_grad():
                self.memo[make] = make(self)
        return self.memo[make]

    def learnable(self) -> bool:
        parts = self.values, self.dst, self.src, self.diagonal
        return any(isinstance(p, Tensor) and p.requires_grad for p in parts)

    def samples(self) -> tuple[int, ...]:
        """The shape [..., 1, k] over which a list of edges has different values, or ()."""
        return (
            ()
            if self.values is None or self.values.ndim == 1
            else (*self.values.shape[:-2], 1, self.values.shape[-1])
        )

    def has_diagonal(self) -> bool:
        diagonal = self.diagonal
        return diagonal != 0 if isinstance(diagonal, float) else diagonal is not None

    def scaled(self, values: Array) -> Array:
        """`values` on the edges, or ones, divided by `dst` and `src`."""
        edges, dst = self.edges, self.dst
        if values is None:
            if self.src is not None and dst is not None:
                inverse = 1 / dst
                return edges.at_dst(inverse) * edges.at_src(
                    inverse if self.src is dst else 1 / self.src
                )
            values = edges.ones(self.dtype)
        if dst is not None:
            values = values / (dst if isinstance(dst, float) else edges.at_dst(dst))
        return values if self.src is None else values / edges.at_src(self.src)

    def full_diagonal(self) -> Array:
        if not isinstance(self.diagonal, float):
            return self.diagonal
        return arrays.full(self.edges.num_dst, self.diagonal, self.dtype, self.edges.src)

    def entries(self, diagonal: bool) -> Array:
        """The value at each of `edges.entries(diagonal)`."""
        values = self.scaled(self.values)
        return arrays.join(values, self.full_diagonal()) if diagonal else values

    def from_entries(self, entries: Tensor, diagonal: bool) -> "Matrix":
        """The matrix on these edges whose `entries(diagonal)` are the given ones."""
        if not diagonal:
            return Matrix(self.edges, self.dtype, entries)
        sizes = [self.edges.src.size(0), self.edges.num_dst]
        values, own = entries.split(sizes, arrays.axis(entries))
        return Matrix(self.edges, self.dtype, values, diagonal=own)

    def listed(self) -> tuple["Matrix", Tensor | None]:
        """This matrix less the edges that its diagonal stands for, and the places of the others."""
        matrix = self.tensors()
        edges = matrix.edges
        if isinstance(edges, Complete):
            values = matrix.scaled(matrix.values)
            edges, values = edges.listed(values)
            diagonal = matrix.diagonal
            if values.ndim == 1 and isinstance(diagonal, Tensor):
                diagonal = diagonal.squeeze(-1)
            matrix = Matrix(edges, self.dtype, values, diagonal=diagonal)
        if self.diagonal is None or not edges.loops:
            return matrix, None
        links, places = edges.links()
        values = arrays.take(matrix.values, places)
        return Matrix(links, self.dtype, values, matrix.dst, matrix.src, matrix.diagonal), places

    def to_dense(self) -> Tensor:
        """[..., dst, src]."""
        matrix = self.tensors()
        edges = matrix.edges
        if isinstance(edges, Complete):
            dense = matrix.scaled(matrix.values)
            if not matrix.has_diagonal():
                return dense
            own = arrays.column(matrix.full_diagonal(), dense).squeeze(-1)
            return dense.diagonal_scatter(own.expand(dense.shape[:-1]), 0, -2, -1)
        diagonal = matrix.has_diagonal()
        rows, columns = edges.entries(diagonal)
        places, entries = rows.long() * edges.num_src + columns, matrix.entries(diagonal)
        flat = arrays.sum_by(places, entries, edges.num_dst * edges.num_src)
        return flat.view(*entries.shape[:-2], edges.num_dst, edges.num_src)
