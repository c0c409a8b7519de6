"""The benchmark's inputs. Every graph but a block is undirected, so both frameworks agree."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch_geometric.loader import DataLoader
from torch_geometric.utils import dropout_edge, remove_self_loops, to_undirected

from harness import data

FRESH = 40  # graphs that a fresh-graph row cycles through, each rebuilt whenever its turn comes


class Edges(NamedTuple):
    index: Tensor
    num_src: int
    num_dst: int
    weight: Tensor | None = None
    dtype: torch.dtype = torch.float32  # of the features, and so of weights that a peer computes

    def to(self, device, dtype, learnable=False):
        weight = self.weight
        if weight is not None:
            weight = weight.to(device, dtype, copy=True).requires_grad_(learnable)
        return self._replace(index=self.index.to(device), weight=weight, dtype=dtype)


def whole(index, n, weight=None):
    return Edges(index, n, n, weight)


def cora_edges():
    return whole(data.cora().edge_index, data.cora().num_nodes)


@cache
def skewed(nodes, edges):
    """About `edges` directed edges, whose degrees follow a power law, in random node order."""
    ends = data.skewed_pairs(nodes, edges // 2, data.seeded(nodes))
    return whole(to_undirected(remove_self_loops(ends)[0], num_nodes=nodes), nodes)


@cache
def tolokers(weighted=False):
    index, n = data.tolokers()
    if not weighted:
        return whole(to_undirected(index, num_nodes=n), n)
    weight = 0.5 + torch.rand(index.size(1), generator=data.seeded())
    index, weight = to_undirected(index, weight, num_nodes=n)
    return whole(index, n, weight)


def from_dense(adjacency):
    matrix = adjacency.to_sparse()
    return whole(matrix.indices().flip(0), len(adjacency), matrix.values())


def los_loop():
    return from_dense(data.roads())


def batches(name, size, epochs=1):
    loader = DataLoader(data.collection(name), batch_size=size, shuffle=True, drop_last=True)
    return [whole(batch.edge_index, batch.num_nodes) for _ in range(epochs) for batch in loader]


def proteins():
    return batches("PROTEINS", 32)


def cora_dropped():
    index, n = cora_edges()[:2]
    return [whole(dropout_edge(index, 0.2, force_undirected=True)[0], n) for _ in range(FRESH)]


def skewed_batches(nodes, edges):
    return [skewed(nodes + i, edges) for i in range(FRESH)]


def sample_blocks(graph, layers, seeds, fanout):
    """One block per layer, input first. Each node draws its neighbours with replacement."""
    src, dst = graph.index
    degree = src.bincount(minlength=graph.num_src)
    start, nodes, blocks = degree.cumsum(0) - degree, torch.randperm(graph.num_src)[:seeds], []
    for _ in range(layers):
        offsets = (torch.rand(len(nodes), fanout) * degree[nodes, None]).long()
        found = dst[start[nodes, None] + offsets].flatten()
        inputs = torch.cat([nodes, found[~torch.isin(found, nodes)].unique()])
        local = torch.empty(graph.num_src, dtype=torch.long)
        local[inputs] = torch.arange(len(inputs))
        index = torch.stack([local[found], torch.arange(len(nodes)).repeat_interleave(fanout)])
        blocks.insert(0, Edges(index, len(inputs), len(nodes)))
        nodes = inputs
    return blocks


def tolokers_blocks(layers=3, seeds=512, fanout=10):
    return [sample_blocks(tolokers(), layers, seeds, fanout) for _ in range(FRESH)]


def tolokers_subgraphs():
    """A Chebyshev layer walks several hops, so it takes the sampled edges as one subgraph."""
    blocks = [sample[0] for sample in tolokers_blocks(layers=2)]
    return [whole(to_undirected(b.index, num_nodes=b.num_src), b.num_src) for b in blocks]
