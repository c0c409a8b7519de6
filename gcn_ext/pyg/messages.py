"""An operator whose products go through PyG's own `propagate`, for whoever has a hand in that."""

from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn import SumAggregation

from gcn_ext import checks
from gcn_ext.core.conventions import CONVENTIONS
from gcn_ext.core.operator import Operator
from gcn_ext.kernels import arrays
from gcn_ext.kernels.matrix import Matrix


class Messages(Operator):
    """It shows the built-in's edges: those between two nodes, then a loop on each node."""

    commutes = False

    def through(self, layer: Any, as_matrix: bool) -> "Messages":
        """Send products through `layer`, edge by edge or as a sparse matrix."""
        matrix = self._matrix(self._dtype).tensors()
        listed, places = matrix.listed()
        arguments = {}
        if layer.explain and (mask := layer._edge_mask) is not None:
            checks.whole(self.graph.edges.local, "An explainer")
            ids = matrix.edges.src
            mask = checks.vector("edge_mask", mask, len(ids), "edge", ids.device)
            mask = mask.sigmoid() if layer._apply_sigmoid else mask
            if places is not None:
                listed.diagonal = listed.diagonal - self._lost(matrix, mask)
                mask = mask.index_select(0, places)
            loops = 0 if listed.diagonal is None else listed.edges.num_dst
            arguments["entry_mask"] = torch.cat([mask, mask.new_ones(loops)])
        self._fixed, self._call = listed, (layer, as_matrix, arguments)
        return self

    def _lost(self, matrix: Matrix, mask: Tensor) -> Any:
        """What the mask takes from the diagonal, with which the caller's loops share an entry."""
        edges, loops = matrix.edges, CONVENTIONS[self._recipe[0]].loops
        if loops == "drop":
            return 0.0
        weight = edges.ones(matrix.dtype) if self.graph.weight is None else self.graph.weight
        shares = matrix.scaled(weight.to(matrix.dtype) * edges.self_loops(weight, loops == "last"))
        return edges.total("in", shares * arrays.column(1 - mask, shares))

    def _copy(self) -> "Messages":
        other: Any = super()._copy()
        other._call = self._call
        return other

    def _product(self, x: Tensor) -> Tensor:
        matrix, x = self._matrix(x.dtype), self.graph.edges.spread(x, watched=True)
        entries = matrix.entries(matrix.diagonal is not None)
        if entries.ndim == 1:
            return self._propagate(matrix, entries, x).clone()  # hooks may keep what they saw
        x = x.expand(torch.broadcast_shapes(x.shape, (len(entries), 1, 1)))
        entries = entries.squeeze(-1).expand(x.size(-3), -1)
        return torch.stack([self._propagate(matrix, *p) for p in zip(entries, x.unbind(-3))], -3)

    def _propagate(self, matrix: Matrix, entries: Tensor, x: Tensor) -> Tensor:
        (layer, as_matrix, arguments), edges = self._call, matrix.edges
        ids = torch.stack(edges.entries(matrix.diagonal is not None)).long()
        size = edges.num_dst, edges.num_src
        if not edges.zeros_count and type(layer.aggr_module) is not SumAggregation:
            kept = (entries != 0).nonzero().squeeze(1)  # a mean or a maximum would count the zeros
            ids, entries = ids[:, kept], entries[kept]
            arguments = {name: mask[kept] for name, mask in arguments.items()}
        if as_matrix:
            adj_t = torch.sparse_coo_tensor(
                ids, entries, size, device=x.device, check_invariants=False
            )
            x = x.movedim(-2, 0)
            out = layer.propagate(adj_t.coalesce().to_sparse_csr(), x=x.flatten(1))
            return out.unflatten(1, x.shape[1:]).movedim(0, -2)
        if layer.flow == "source_to_target":
            ids, size = ids.flip(0), (size[1], size[0])
        arguments = {**arguments, layer._weight_argument: entries}
        out = layer.propagate(ids, size, x=x.movedim(-2, layer.node_dim), **arguments)
        return out.movedim(layer.node_dim, -2)
