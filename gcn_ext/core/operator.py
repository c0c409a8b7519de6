"""A graph's matrix, as something to multiply by."""

import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gcn_ext import checks, modes
from gcn_ext.core.assemble import assemble, prepared
from gcn_ext.kernels import arrays, compiled, routes
from gcn_ext.kernels.call import entry
from gcn_ext.kernels.linear import combine
from gcn_ext.kernels.matrix import Matrix
from gcn_ext.kernels.snapshot import Snapshot


class Operator:
    """A matrix made from a `Graph`, by `Graph.operator` or `Graph.scaled_laplacian`.

    `M @ x` is `M.to_dense() @ x`, in value, shape and gradients, without the dense matrix. It
    chooses its route and dtype at each product, so one that is held works in any later mode.
    """

    __module__ = "gcn_ext"

    commutes = True  # with a layer's weights; a hook or another `aggr` may not
    _flipped = False
    _fixed: Matrix | None = None

    def __init__(
        self,
        graph: Snapshot,
        convention: str,
        dtype: torch.dtype,
        degree: Tensor | None = None,
        lambda_max: Any = None,
        framework: routes.Framework = None,
    ) -> None:
        dtype = dtype if dtype is torch.float64 else torch.float32
        self.graph, self._dtype, self._framework = graph, dtype, framework
        self._recipe = convention, degree, lambda_max
        self._matrices: dict[torch.dtype, Matrix] = {}
        # Within a layer's call, the mode and the matrix stay as they are now.
        self._ready = None
        if graph.checked and modes.eager():
            self._ready = self._matrices[dtype] = prepared(
                graph, convention, dtype, degree, lambda_max
            )

    @property
    def shape(self) -> torch.Size:
        """[destinations, sources], after a batch dimension if there are weights per sample."""
        edges, weight = self._edges, self.graph.weight
        sizes = (edges.num_dst, edges.num_src if edges.local else edges.num_dst)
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
            return self.matmul(x.unsqueeze(1)).squeeze(-1)
        self.check(x)
        return self.step(x).to(x.dtype).contiguous()

    __matmul__ = matmul

    @entry
    def to_dense(self, dtype: torch.dtype | None = None) -> Tensor:
        """The matrix itself, by default in float64 if the weights are, and otherwise in float32."""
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
        listed = matrix if self._fixed else matrix.listed()[0]
        other._fixed = listed.from_entries(dropout(listed.entries(diagonal)), diagonal)
        return other

    def is_constant(self) -> bool:
        """Whether no gradient flows into the matrix."""
        numbers = self.graph.weight, *self._recipe
        return not any(isinstance(t, Tensor) and t.requires_grad for t in numbers)

    def check(self, x: Tensor) -> None:
        checks.features("x", x)
        checks.device("x", x, self._edges.tensors().src.device)
        checks.rows("x", x, self.shape[-1])
        checks.samples("x", x, self.shape[:-2], least=2)

    def hold(self) -> "Operator":
        """Let a user keep this through several backward passes, each of which frees its matrix."""
        self._matrices = matrices = OrderedDict(self._matrices)
        self._ready = None
        reference = weakref.ref(matrices)
        for t in self.graph.weight, *self._recipe:
            if isinstance(t, Tensor) and t.requires_grad and modes.recording():
                t.register_hook(
                    torch.utils.hooks.unserializable_hook(lambda _: (reference() or {}).clear())
                )
        return self

    @property
    def _edges(self) -> Any:
        return self.graph.edges

    def _copy(self) -> "Operator":
        other = object.__new__(type(self))
        other.graph, other._dtype, other._framework = self.graph, self._dtype, self._framework
        other._recipe, other._matrices = self._recipe, self._matrices
        other._flipped, other._fixed, other._ready = self._flipped, self._fixed, None
        return other

    def _matrix(self, dtype: torch.dtype) -> Matrix:
        graph, (convention, degree, lambda_max) = self.graph, self._recipe
        if self._fixed is not None:
            return self._fixed
        if graph.checked and not modes.eager():
            return assemble(graph.unkept(), convention, dtype, degree, lambda_max)
        if (matrix := self._matrices.get(dtype)) is None:
            if not graph.checked:
                matrix = assemble(graph, convention, dtype, degree, lambda_max)
            else:
                with modes.lasting(), torch.enable_grad():
                    matrix = prepared(graph, convention, dtype, degree, lambda_max)
            self._matrices[dtype] = matrix
        return matrix

    def _product(self, x: Tensor) -> Tensor:
        graph, matrix = self.graph, self._ready
        if matrix is not None and matrix.dtype is x.dtype and graph.edges.local:
            return routes.multiply(x, matrix, False, self._framework, True)
        eager = graph.checked and modes.eager() and not modes.batched(x)
        if not eager and self._fixed is None and (self.is_constant() or not modes.recording()):
            if compiled.fuses(graph.edges, graph.weight, x, graph.held):
                return compiled.propagate(x, graph.unkept(), *self._recipe, self._flipped)
        matrix, edges = self._matrix(x.dtype), graph.edges
        if edges.local:
            return routes.multiply(x, matrix, self._flipped, self._framework, eager)
        if self._flipped:
            return edges.gather(routes.multiply(x, matrix, True, self._framework, eager))
        return routes.multiply(edges.spread(x), matrix, False, self._framework, eager)

    def __repr__(self) -> str:
        name = "scaled " * (self._recipe[2] is not None) + self._recipe[0]
        return f"Operator({name!r}, shape={list(self.shape)})" + ".T" * self._flipped


compiled.define(Operator, routes.multiply)
