"""Coarsen a `Graph`, for both adapters' `coarsen` and `GraphClassifier`."""

import torch
from torch import Tensor

from gcn_ext import checks
from gcn_ext.core import coarsening
from gcn_ext.core.scatter import column, sum_dtype
from gcn_ext.graph.graph import Graph
from gcn_ext.runtime.mode import find_mode, outside_compiler


def coarsen(graph: Graph, x: Tensor, how: str, num_graphs: int = 1) -> coarsening.Coarse:
    """With `x` of [B, N, F], each sample's `num_graphs` graphs become graphs of one batch."""
    return outside_compiler(_coarsen)(graph, x, how, num_graphs)


def _coarsen(graph: Graph, x: Tensor, how: str, num_graphs: int) -> coarsening.Coarse:
    mode, dtype = find_mode(x.device), sum_dtype(x.dtype)
    mode.refuse_recording("Coarsening", "Coarsen beforehand, or use `pool_levels=0`.")
    checks.choice("pool", how, coarsening.POOLS)
    checks.square("edge_index` or `graph", graph.edges.kind, "Coarsening")
    graph.edges.require_whole("Coarsening")
    (edges, weight), batch = graph.edges.listed(graph.weight, mode), graph.graph_ids()
    weight = edges.ones(dtype) if weight is None else weight.to(dtype)
    if graph.signed and mode.readable:
        checks.finite("edge_weight", weight)
    src, dst = edges.src.long(), edges.dst.long()
    if x.ndim == 3:
        src, dst = edges.with_ends(src, dst).repeated(len(x), diagonal=False).tensors
        weight = column(weight, x).expand(len(x), -1, 1).flatten()
        batch = (batch + num_graphs * torch.arange(len(x), device=x.device).unsqueeze(1)).flatten()
        x = x.flatten(0, 1)
    if not edges.zeros_are_edges:
        src, dst, weight = (t[weight != 0] for t in (src, dst, weight))
    return coarsening.coarsen(x, src, dst, weight, batch, how)
