"""The route through PyG's own `propagate`, for hooks, explainers and a subclass's own methods."""

from typing import NamedTuple

import torch
from torch import Tensor

from gcn_ext import checks
from gcn_ext.core.normalise import Factors
from gcn_ext.core.scatter import gather
from gcn_ext.nn.drop_in import AnyLayer
from gcn_ext.operator.bound import BoundOperator
from gcn_ext.operator.matrix import Matrix
from gcn_ext.pyg.conventions import sums


def through_propagate(M: BoundOperator, layer: AnyLayer, as_matrix: bool) -> BoundOperator:
    """`M`, whose graph is a list, with its products sent through `layer.propagate`.

    That sees the built-in's edges: those between two nodes, and then a loop on each node.
    """
    whole, rule, arguments = M.prepared(), M.recipe.rule, {}
    edges, places = whole.edges.as_list(), None
    values, dst, src, diagonal = whole.factors
    if diagonal is not None:
        diagonal = whole.diagonal()
    elif rule.laplacian:  # its identity has cancelled, at λ = 2
        diagonal = whole.loop_shares(M.graph.weight, last=False)
    if diagonal is not None and edges.has_loops:  # the diagonal stands for them
        edges, places = edges.without_loops()
        values = None if values is None else gather(values, places)
    if layer.explain and (mask := layer._edge_mask) is not None:
        edges.require_whole("An explainer")
        mask = checks.vector("edge_mask", mask, whole.edges.size, "edge", edges.device)
        mask = mask.sigmoid() if layer._apply_sigmoid else mask
        if places is not None and rule.loops != "drop":
            diagonal = diagonal - whole.loop_shares(M.graph.weight, rule.loops == "last", 1 - mask)
        loops = mask.new_ones(0 if diagonal is None else edges.num_dst)
        arguments["entry_mask"] = torch.cat([mask if places is None else mask[places], loops])
    matrix = Matrix(edges, M.dtype, Factors(values, dst, src, diagonal))
    M = M.replace(matrix, False, M.mode)
    M.observer, M.commutes = _Propagate(layer, as_matrix, arguments).multiply, False
    return M


class _Propagate(NamedTuple):
    layer: AnyLayer
    as_matrix: bool  # whether `propagate` gets a sparse matrix, and not an `edge_index`
    arguments: dict[str, Tensor]  # more of them for `propagate`, each with a value per entry

    def multiply(self, M: BoundOperator, x: Tensor) -> Tensor:
        matrix = M.prepared()
        if (entries := matrix.entries()).ndim == 1:
            return self._one_sample(matrix, entries, x).clone()  # hooks may keep what they saw
        x = x.expand(torch.broadcast_shapes(x.shape, (len(entries), 1, 1)))
        entries = entries.squeeze(-1).expand(x.size(-3), -1)
        return torch.stack([self._one_sample(matrix, *p) for p in zip(entries, x.unbind(-3))], -3)

    def _one_sample(self, matrix: Matrix, entries: Tensor, x: Tensor) -> Tensor:
        (layer, as_matrix, arguments), edges = self, matrix.edges.as_list()
        ids = torch.stack(edges.ends(matrix.has_diagonal)).long()
        if not edges.zeros_are_edges and not sums(layer):  # a mean or a maximum would count them
            places = (entries != 0).nonzero().squeeze(1)
            ids, entries = ids[:, places], entries[places]
            arguments = {name: values[places] for name, values in arguments.items()}
        size = edges.num_src, edges.num_dst
        if as_matrix or layer.flow != "source_to_target":
            ids, size = ids.flip(0), (edges.num_dst, edges.num_src)
        if as_matrix:
            adj_t = torch.sparse_coo_tensor(
                ids, entries, size, device=x.device, check_invariants=False
            )
            x = x.movedim(-2, 0)
            out = layer.propagate(adj_t.coalesce().to_sparse_csr(), x=x.flatten(1))
            return out.unflatten(1, x.shape[1:]).movedim(0, -2)
        arguments = {**arguments, layer._weight_argument: entries}
        out = layer.propagate(ids, size, x=x.movedim(-2, layer.node_dim), **arguments)
        return out.movedim(layer.node_dim, -2)
