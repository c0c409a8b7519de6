"""The operators that filters are given on the shortcut in `small.py`, and their gradients."""

import copy
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from gcn_ext.core.conventions import Convention
from gcn_ext.core.filters import clenshaw
from gcn_ext.core.normalise import Factors, normalise
from gcn_ext.core.protocols import Basis, Bias, Coefficients, Scalar, Term, Weight
from gcn_ext.core.scatter import as_dense
from gcn_ext.core.spectrum import scaled_laplacian
from gcn_ext.core.weights import columns_spared
from gcn_ext.graph.edge_list import EdgeList
from gcn_ext.graph.numpy_edges import NumpyEdges
from gcn_ext.kernels.dense.sums import add_terms
from gcn_ext.kernels.sparse.numpy_matrix import NumpyMatrix
from gcn_ext.operator import polynomial
from gcn_ext.operator.bound import BaseOperator
from gcn_ext.operator.lambda_max import refuse_tiny
from gcn_ext.operator.matrix import Matrix
from gcn_ext.runtime.autograd import Context, Gradients, is_batched, outside_inference_mode, release
from gcn_ext.runtime.mode import Mode

if TYPE_CHECKING:
    from gcn_ext.operator.small import SmallGraph


class SmallOperator(BaseOperator):
    """`core.protocols.OperatorLike`, less `cached_polynomial` and `with_dropout`."""

    traced = per_feature = per_sample = transposed = False

    def __init__(self, graph: "SmallGraph", rule: Convention, lambda_max: float | None) -> None:
        self.edges, self.weight, self.dtype = graph.edges, graph.weight, graph.dtype
        self.rule, self.lambda_max, self.mode = rule, lambda_max, graph.mode
        self._prepare(graph)

    def _find_factors(self) -> Factors:
        given = self.edges, self.weight, self.rule, self.dtype
        if self.lambda_max is None:
            return normalise(*given)
        return scaled_laplacian(*given, refuse_tiny(self.lambda_max, self.dtype))

    def _prepare(self, graph: "SmallGraph") -> None:
        raise NotImplementedError

    def per_edge(self, x: Tensor, transposed: bool = False) -> Tensor:
        """The product in plain torch, for dense `x` of any shape."""
        raise NotImplementedError

    def multiply(self, x: Tensor, transposed: bool = False) -> Tensor:
        """The product for a plain `x` of [N, F]."""
        raise NotImplementedError

    def step(self, x: Tensor, a: Scalar = 1.0, *terms: Term) -> Tensor:
        x = x if x.dtype is self.dtype else x.to(self.dtype)
        # `x` may have batch dimensions, or come from an unusual weight or a module in its place.
        if (eager := self.mode.eager) and type(x) is Tensor and x.ndim == 2:
            out = self.multiply(x, self.transposed)
        else:
            out = self.per_edge(as_dense(x), self.transposed)
        return add_terms(out, a, terms, eager) if terms or a != 1 else out

    def weight_first(
        self, x: Tensor, weight: Weight, builtin: bool = False, terms: int = 1, steps: float = 1
    ) -> bool:
        if not isinstance(weight, Tensor):
            return builtin
        return columns_spared(weight, terms, steps, self.edges) > 0 or self._needs_weight_first(x)

    def linear_of_step(self, x: Tensor, weight: Weight, bias: Bias) -> Tensor:
        return self.linear_of_sums(self.step(x), weight, bias)


class PerEdgeOperator(SmallOperator):
    """Plain torch, for a GPU or for weights that need a gradient."""

    edges: EdgeList

    def _prepare(self, graph: "SmallGraph") -> None:
        matrix = Matrix(self.edges, self.dtype, self._find_factors())
        self.listed, self.entries = matrix.as_one_list()

    def per_edge(self, x: Tensor, transposed: bool = False) -> Tensor:
        return self.listed.multiply(self.entries, x, transposed)

    multiply = per_edge

    def polynomial(self, x: Tensor, coefficients: Coefficients, basis: Basis) -> Tensor:
        """Autograd's own backward pass costs the host less than one that is written in Python."""
        x = x.to(self.dtype)
        return clenshaw(self, [(c, x) for c in coefficients], basis)  # type: ignore[arg-type]


class NumpyOperator(SmallOperator):
    """A sparse product on the CPU, for constant weights."""

    edges: NumpyEdges
    listed: tuple[EdgeList, Tensor] | None = None  # the entries in torch, if they were needed

    def _prepare(self, graph: "SmallGraph") -> None:
        entries = self.edges.entries(self._find_factors(), self.dtype)
        self.matrix = NumpyMatrix(entries, self.edges, graph.route == "sorted")

    def per_edge(self, x: Tensor, transposed: bool = False) -> Tensor:
        if self.listed is None:
            edges, entries = self.edges, self.matrix.entries
            src, dst, values = entries or edges.entries(self._find_factors(), self.dtype)
            with outside_inference_mode():
                ends = torch.from_numpy(src).long(), torch.from_numpy(dst).long()
                listed = EdgeList(*ends, (edges.num_src, edges.num_dst), edges.kind)
                self.listed = listed, torch.from_numpy(values)
        return self.listed[0].multiply(self.listed[1], x, transposed)

    def multiply(self, x: Tensor, transposed: bool = False) -> Tensor:
        if x.requires_grad and torch.is_grad_enabled():
            return _Product.apply(x, (self, transposed))
        return self.matrix.multiply(x, transposed)

    polynomial = polynomial.apply

    def transpose(self, mode: Mode) -> "NumpyOperator":
        other = copy.copy(self)
        other.transposed, other.mode = not self.transposed, mode
        return other

    def is_constant(self) -> bool:
        return True


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, x: Tensor, call: tuple[NumpyOperator, bool]) -> Tensor:
        ctx.call = call
        return call[0].matrix.multiply(x, call[1])

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> Gradients:
        ctx.saved_tensors  # noqa: B018 (it raises torch's own error on a second backward pass)
        M, transposed = release(ctx, "call")
        multiply = M.per_edge if is_batched(grad) else M.multiply  # no kernel can run under vmap
        return multiply(grad, not transposed), None
