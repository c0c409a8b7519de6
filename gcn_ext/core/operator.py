"""A graph's matrix, as something to multiply by."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gcn_ext import checks, modes
from gcn_ext.core.prepare import Preparing
from gcn_ext.kernels import arrays, compiled, routes
from gcn_ext.kernels.call import entry
from gcn_ext.kernels.linear import combine
from gcn_ext.kernels.pattern import Complete


class Operator(Preparing):
    """A matrix made from a `Graph`, by `Graph.operator` or `Graph.scaled_laplacian`.

    `M @ x` is `M.to_dense() @ x`, in value, shape and gradients, without the dense matrix. It
    chooses its route and dtype at each product, so one that is held works in any later mode.
    """

    __module__ = "gcn_ext"

    commutes = True  # with a layer's weights; a hook or another `aggr` may not

    @property
    def shape(self) -> torch.Size:
        """[destinations, sources], after a batch dimension if there are weights per sample."""
        edges, weight = self._edges, self.graph.weight
        sizes = edges.num_dst, edges.num_rows
        samples = () if weight is None else weight.shape[:-2]
        return torch.Size((*samples, *(sizes[::-1] if self._flipped else sizes)))

    @property
    def T(self) -> "Operator":
        """The transpose, of each sample's matrix if there are several."""
        other = self._copy()
        other._flipped = not self._flipped
        return other

    @entry
    def matmul(self, x: Tensor) -> Tensor:
        """`M @ x` for `x` of [N], [N, F] or [..., N, F], in a form that `torch.compile` traces."""
        if isinstance(x, Tensor) and x.ndim == 1:
            checks.floating("x", x)
            return self.matmul(x.unsqueeze(1)).squeeze(-1)
        self.check(x)
        return self.step(x).to(x.dtype).contiguous()

    __matmul__ = matmul

    @entry
    def to_dense(self, dtype: torch.dtype | None = None) -> Tensor:
        """The matrix itself, by default in float64 if the weights are, and otherwise in float32."""
        if dtype is not None and dtype not in checks.FLOATS:
            raise TypeError(f"`dtype` must be None or a floating-point dtype, but got {dtype}.")
        if not self._edges.local:
            raise ValueError("A shard holds only part of its matrix. Multiply by it instead.")
        if self._edges.is_per_feature(self.graph.weight):
            raise ValueError("Weights per feature make no single matrix. Multiply by it instead.")
        dense = self._matrix(arrays.wide(dtype or self._dtype)).to_dense()
        return (dense.mT if self._flipped else dense).to(dtype or self._dtype, copy=True)

    def step(self, x: Tensor, a: float = 1.0, *terms: tuple[Any, Tensor | None]) -> Tensor:
        """a·Mx + Σ b·y over the pairs (b, y), unchecked, as a new tensor in at least float32."""
        if x.layout != torch.strided:
            x = x.to_dense()
        if x.itemsize < 4:
            x = x.float()
        out = self._product(x)
        return combine(out, a, terms) if terms or a != 1 else out

    def dropped(self, dropout: Callable[[Tensor], Tensor], dtype: torch.dtype) -> "Operator":
        """This matrix with `dropout` applied to its entries: the edges', then the diagonal's."""
        matrix = self._matrix(arrays.wide(dtype))
        diagonal, other = matrix.diagonal is not None, self._copy()
        listed = matrix.tensors()
        # Without its loops, one seed drops what it drops in the built-in. Finding them reads ids.
        readable = modes.readable(listed.edges.src)
        if self._fixed is None and (readable or type(listed.edges) is Complete):
            listed = listed.listed()[0]
        other._fixed = listed.from_entries(dropout(listed.entries(diagonal)), diagonal)
        return other

    def check(self, x: Tensor) -> None:
        checks.features("x", x)
        checks.device("x", x, self._edges.tensors().src.device)
        checks.rows("x", x, self.shape[-1])
        checks.samples("x", x, self.shape[:-2], least=2)

    def __repr__(self) -> str:
        name = "scaled " * (self._recipe[2] is not None) + self._recipe[0]
        return f"Operator({name!r}, shape={list(self.shape)})" + ".T" * self._flipped


compiled.define(Operator, routes.multiply)
