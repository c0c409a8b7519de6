"""Propagation for a PyG layer: fused, unless someone has a hand in PyG's message passing."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from torch_geometric.nn import MessagePassing, SumAggregation
from torch_geometric.utils import spmm

from gcn_ext.core import checks
from gcn_ext.core.filters import Propagate
from gcn_ext.core.graph import GraphInput, Matrix
from gcn_ext.core.recipe import Recipe
from gcn_ext.kernels import routes
from gcn_ext.kernels.backend import Kernel
from gcn_ext.kernels.csr import CsrLayout


class Passing(MessagePassing):
    """The part of a layer that deals with `MessagePassing`."""

    _weight_argument: ClassVar[str]  # what `message` calls the matrix's entries
    _stock_message: ClassVar[Any]
    fuse: bool

    # PyG generates a `propagate` for each class, for TorchScript. A subclass then takes its
    # parent's generated one for the general one, and explainers' masks are silently ignored.
    propagate = _orig_propagate = _jinja_propagate = MessagePassing.propagate

    def _set_jittable_templates(self, raise_on_error: bool = False) -> None:
        pass

    def message_and_aggregate(self, adj_t: Tensor, x: Tensor) -> Tensor:
        return spmm(adj_t, x, reduce="sum" if self._sums() else self.aggr)

    def explain_message(self, inputs: Tensor, dim_size: int, entry_mask: Any = None) -> Tensor:
        if entry_mask is None:  # a subclass's own `forward` has called `propagate`
            return super().explain_message(inputs, dim_size)
        return (inputs.movedim(self.node_dim, -1) * entry_mask).movedim(-1, self.node_dim)

    def _sums(self) -> bool:
        return type(self.aggr_module) is SumAggregation

    def _nodes_first(self, x: Tensor) -> Tensor:
        checks.features("x", x)
        if not -x.dim() <= self.node_dim < x.dim() or self.node_dim % x.dim() == x.dim() - 1:
            raise ValueError(
                f"`node_dim={self.node_dim}` must come before the features, but `x` is "
                f"{checks.describe(x)}."
            )
        return x if x.dim() == 2 else x.movedim(self.node_dim, 0)

    def _nodes_back(self, x: Tensor) -> Tensor:
        return x if x.dim() == 2 else x.movedim(0, self.node_dim).contiguous()

    def _needs_messages(self) -> bool:
        """Whether anything has to see or change each edge's message."""
        cls, own = type(self), self.__dict__
        return bool(
            self._explain
            or self._decomposed_layers > 1
            or self._propagate_forward_pre_hooks
            or self._propagate_forward_hooks
            or self._message_forward_pre_hooks
            or self._message_forward_hooks
            or self._aggregate_forward_pre_hooks
            or self._aggregate_forward_hooks
            or cls.message is not cls._stock_message
            or cls.aggregate is not MessagePassing.aggregate
            or cls.update is not MessagePassing.update
            or cls.propagate is not MessagePassing.propagate
            or "message" in own
            or "aggregate" in own
            or "update" in own
            or not self._sums()
        )

    def _needs_matrix(self) -> bool:
        """Whether anything has to see or change the call of `message_and_aggregate`."""
        return self.flow == "source_to_target" and bool(
            self._message_and_aggregate_forward_pre_hooks
            or self._message_and_aggregate_forward_hooks
            or type(self).message_and_aggregate is not Passing.message_and_aggregate
        )

    def _propagator(self, given: GraphInput, recipe: Recipe, x: Tensor) -> tuple[Propagate, bool]:
        """The product with the recipe's matrix, and whether it commutes with the weights."""
        if self._needs_messages():
            return self._by_messages(routes.per_edge_matrix(given, recipe, x, padded=False)), False
        if self._needs_matrix():
            return self._by_matrix(routes.per_edge_matrix(given, recipe, x)), False
        kernel = Kernel(CsrLayout, self.message_and_aggregate)
        return routes.propagator(given, recipe, x, kernel)[1], True

    def _by_messages(self, matrix: Matrix) -> Propagate:
        """PyG's `propagate`, over the built-in's edges: those between two nodes, then the loops."""
        arguments = {}
        if self._explain and self._edge_mask is not None:
            src = matrix.graph.edges.src
            mask = checks.vector("edge_mask", self._edge_mask, len(src), "edge", src.device)
            mask = mask.sigmoid() if self._apply_sigmoid else mask
            matrix, arguments["entry_mask"] = matrix.masked(mask)
        arguments[self._weight_argument] = matrix.entries()
        edge_index, size = (
            torch.stack(matrix.indices()),
            (matrix.graph.num_dst, matrix.graph.num_src),
        )
        if self.flow == "source_to_target":
            edge_index, size = edge_index.flip(0), (size[1], size[0])

        def propagate(x: Tensor) -> Tensor:
            out = self.propagate(edge_index, size, x=x.movedim(0, self.node_dim), **arguments)
            return out.movedim(
                self.node_dim, 0
            ).clone()  # filters write to it, and hooks may keep it

        return propagate

    def _by_matrix(self, matrix: Matrix) -> Propagate:
        """PyG's `propagate`, over a sparse matrix."""
        if not self.fuse:  # as in a converted `ChebConv`, which had no such method when it was made
            self.inspector.remove_signature(self.message_and_aggregate)
            self.inspector.inspect_signature(self.message_and_aggregate, [0])
            self._fused_user_args, self.fuse = ["x"], True
        shape, entries = (matrix.graph.num_dst, matrix.graph.num_src), matrix.entries()
        adj_t = torch.sparse_coo_tensor(
            torch.stack(matrix.indices()), entries, shape, check_invariants=False
        )
        adj_t = adj_t.coalesce().to_sparse_csr()

        def propagate(x: Tensor) -> Tensor:
            out = self.propagate(adj_t, x=x.flatten(1).to(entries.dtype))
            return out.unflatten(1, x.shape[1:]).clone()

        return propagate
