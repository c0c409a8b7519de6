"""Coarsening by heavy-edge matching, and pooling of features."""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from gcn_ext.core.scatter import as_dense, scatter_max, scatter_sum, sum_dtype

POOLS = ("mean", "max", "sum")
_WEIGHTED_ROUNDS = 16


class Coarse(NamedTuple):
    """A coarsened graph.

    Attributes:
        x: The pooled features of its nodes.
        edge_index: Its edges, sorted, without self-loops or duplicates.
        edge_weight: For each, the summed weight of the edges that it replaces.
        batch: The graph of each of its nodes.
        cluster: For each node of the input, the node that it became.
    """

    x: Tensor
    edge_index: Tensor
    edge_weight: Tensor
    batch: Tensor
    cluster: Tensor


def coarsen(x: Tensor, src: Tensor, dst: Tensor, weight: Tensor, batch: Tensor, how: str) -> Coarse:
    """Merge matched nodes, pool their features, and add up the edges that become parallel."""
    n = len(batch)
    nodes = torch.arange(n, device=src.device)
    first = torch.minimum(nodes, _match(src, dst, weight.detach(), batch))
    leaders = (first == nodes).nonzero().squeeze(1)
    cluster, size = torch.searchsorted(leaders, first), len(leaders)
    src, dst, weight = _merge(cluster[src], cluster[dst], weight, size)
    pooled = pool(as_dense(x), cluster, size, how)
    return Coarse(pooled, torch.stack([src, dst]), weight, batch[leaders], cluster)


def pool(x: Tensor, group: Tensor, size: int, how: str) -> Tensor:
    """The mean, maximum or sum of each group of rows. An empty group gives zeros."""
    count = scatter_sum(torch.ones_like(group), group, size).unsqueeze(1)
    if how == "max":
        return scatter_max(x, group, size, -math.inf).masked_fill(count == 0, 0)
    total = scatter_sum(x.to(sum_dtype(x.dtype)), group, size)
    return (total if how == "sum" else total / count.clamp(min=1)).to(x.dtype)


def _merge(src: Tensor, dst: Tensor, weight: Tensor, n: int) -> tuple[Tensor, Tensor, Tensor]:
    """Drop self-loops, and add up parallel edges."""
    kept = (src != dst).nonzero().squeeze(1)
    keys, slot = (src * n + dst).index_select(0, kept).unique(return_inverse=True)
    return (
        keys // max(n, 1),
        keys % max(n, 1),
        scatter_sum(weight.index_select(0, kept), slot, len(keys)),
    )


def _match(src: Tensor, dst: Tensor, weight: Tensor, batch: Tensor) -> Tensor:
    """Each node's partner in a maximal matching, or the node itself.

    In each round, an edge is taken if it is the best one left at both of its ends.
    """
    n = len(batch)
    if weight.device.type == "mps":  # which has no float64
        return _match(src.cpu(), dst.cpu(), weight.cpu(), batch.cpu()).to(weight.device)
    # A GPU adds in any order. In float64, that leaves the float32 weights that are compared alike.
    u, v, weight = _merge(torch.minimum(src, dst), torch.maximum(src, dst), weight.double(), n)
    local = _position_in_graph(batch)
    order = _scramble(local[u], local[v]).argsort(stable=True)
    heavy = weight.float()[order].argsort(stable=True, descending=True)
    # One column per edge, best first: its ends, and its place in the order that ignores weights.
    edges = torch.stack([u[order[heavy]], v[order[heavy]], heavy])

    partner = torch.arange(n, device=batch.device)
    free = torch.ones_like(partner, dtype=torch.bool)
    for rounds in itertools.count():
        if not edges.size(1):
            break
        u, v, place = edges
        # On a chain of ever heavier edges, a round matches only one edge. So later rounds ignore
        # the weights, which keeps their number small.
        rank = torch.arange(len(u), device=u.device) if rounds < _WEIGHTED_ROUNDS else place
        best = torch.full_like(partner, len(heavy))
        best = best.scatter_reduce(0, edges[:2].flatten(), rank.repeat(2), "amin")
        a, b, _ = edges[:, (best[u] == rank) & (best[v] == rank)]
        partner[a], partner[b], free[a], free[b] = b, a, False, False
        edges = edges[:, free[u] & free[v]]
    return partner


def _position_in_graph(batch: Tensor) -> Tensor:
    """Each node's id within its own graph, so that ties break alike in any batch."""
    ordered, order = batch.sort(stable=True)
    position = torch.arange(len(batch), device=batch.device) - torch.searchsorted(ordered, ordered)
    return position.scatter(0, order, position)


def _scramble(u: Tensor, v: Tensor) -> Tensor:
    """A fixed hash. Breaking ties by id would take as many rounds as a path has edges."""
    mixed = u * 1_000_003 + v
    for _ in range(3):
        mixed = ((mixed ^ (mixed >> 16)) & 0x7FFFFFFF) * 0x45D9F3B
    return mixed & 0x7FFFFFFF
