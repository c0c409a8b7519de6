"""A graph's matrix in one dtype, and the other forms that products need of it."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from gcn_ext.core.normalise import Factors, edge_values
from gcn_ext.core.scatter import axis, column, concatenate
from gcn_ext.graph.edge_list import EdgeList
from gcn_ext.graph.edges import Edges
from gcn_ext.kernels.sparse.numpy_matrix import NumpyMatrix
from gcn_ext.runtime.autograd import Memo, remember

T = TypeVar("T")


class Matrix:
    """`factors` on `edges`. Its entries are a value for each edge, and then those of its diagonal.

    Its values never change. Its `memo` holds what has been made of it.
    """

    reused = False  # whether later calls will use it, so that it repays any preparation
    # Whether the sorted order of its entries is kept with the edges, for other values to use.
    shares_layout = True
    # Whether its values are the caller's own tensor. Autograd then saves it, and notices a write.
    borrowed = False
    in_numpy: NumpyMatrix | None = None  # the same matrix, if its graph is small

    def __init__(self, edges: Edges, dtype: torch.dtype, factors: Factors) -> None:
        self.edges, self.dtype, self._factors = edges, dtype, factors
        self.memo: Memo = {}
        self._may_hold_numpy = edges.in_numpy is not None
        values, _, _, diagonal = factors
        self.has_diagonal = diagonal != 0 if isinstance(diagonal, float) else diagonal is not None
        # The shape [..., 1, k] over which a list of edges has different values, or ().
        is_flat = values is None or values.ndim == 1
        self.sample_shape = () if is_flat else (*values.shape[:-2], 1, values.shape[-1])

    @property
    def factors(self) -> Factors:
        """In torch. Those of a small graph come in NumPy, and are seldom needed."""
        if self._may_hold_numpy:
            parts = [torch.from_numpy(p) if isinstance(p, np.ndarray) else p for p in self._factors]
            self._factors, self._may_hold_numpy = Factors(*parts), False
        return self._factors

    def derived(self, make: Callable[["Matrix"], T]) -> T:
        """`make(self)`, which is worked out once."""
        return remember(self.memo, make, lambda: make(self))

    def is_learnable(self) -> bool:
        return any(isinstance(part, Tensor) and part.requires_grad for part in self._factors)

    def is_unweighted(self) -> bool:
        """Whether it has a 1 for each edge, and nothing else."""
        values, dst, src, diagonal = self._factors
        return values is dst is src is diagonal is None

    def edge_values(self) -> Tensor:
        return edge_values(self.edges, self.factors, self.dtype)

    def diagonal(self) -> Tensor:
        """The diagonal as a tensor, even where it is one number."""
        if not isinstance(found := self.factors.diagonal, float):
            return found
        return torch.full((self.edges.num_dst,), found, dtype=self.dtype, device=self.edges.device)

    def entries(self) -> Tensor:
        values = self.edge_values()
        return concatenate(values, self.diagonal()) if self.has_diagonal else values

    def as_one_list(self) -> tuple[EdgeList, Tensor | None]:
        """Its edges with the diagonal as loops, and its entries unless all are 1."""
        edges = self.edges.as_list()
        if self.has_diagonal or edges.dst.dtype is not torch.int64:  # which torch scatters by
            src, dst = edges.ends(self.has_diagonal)
            edges = edges.with_ends(src, dst.long())
        return edges, None if self.is_unweighted() else self.entries()

    def loop_shares(self, weight: Tensor | None, last: bool, scale: Tensor | None = None) -> Tensor:
        """The part of the diagonal that the graph's own loops make up, or each node's `last` one.

        `weight` is what this matrix was made from. Each loop counts `scale` times.
        """
        values = None if weight is None else weight.to(self.dtype)
        shares = edge_values(self.edges, self.factors._replace(values=values), self.dtype)
        shares = shares if scale is None else shares * column(scale, shares)
        return self.edges.loop_weights(shares, last)[0]

    def with_values(self, edges: Edges, values: Tensor | None) -> "Matrix":
        """A matrix with no degrees and no diagonal, whose `values` come from this one's."""
        other = Matrix(edges, self.dtype, Factors(values))
        other.borrowed = self.borrowed
        return other

    def with_entries(self, entries: Tensor) -> "Matrix":
        """The matrix that has other `entries` in the same places."""
        values, diagonal = entries, self.factors.diagonal
        if self.has_diagonal:
            sizes = [self.edges.size, self.edges.num_dst]
            values, diagonal = entries.split(sizes, axis(entries))
        other = Matrix(self.edges, self.dtype, Factors(values, diagonal=diagonal))
        other.memo[Matrix.entries], other.borrowed = entries, self.borrowed
        return other

    def to_dense(self) -> Tensor:
        """[..., dst, src]."""
        return self.edges.to_dense(
            self.edge_values(), self.diagonal() if self.has_diagonal else None
        )
