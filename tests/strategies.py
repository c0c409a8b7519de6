"""Graphs to test on."""

import itertools
from typing import NamedTuple

import torch
from hypothesis import strategies as st

LAPLACIANS = ["laplacian", "laplacian_rw", "laplacian_sym"]
VARIANTS = ["sum", "self_loop", "mean", "rw", "sym_no_loops", "sym", *LAPLACIANS]
PATH = torch.tensor([[0, 1, 1, 2], [1, 0, 2, 1]])


class Drawn(NamedTuple):
    n: int
    edge_index: torch.Tensor
    weight: torch.Tensor | None

    def features(self, width):
        return torch.randn(self.n, width, dtype=torch.float64, requires_grad=True)


@st.composite
def graphs(draw, min_nodes=0, weighted=None, loops=True, zeros=False):
    """Directed or not, with duplicates, self-loops and isolated nodes, and perhaps empty.

    Weights are drawn from a continuous range, so that no maximum or eigenvalue ties by chance.
    """
    torch.manual_seed(draw(st.integers(0, 999)))
    n = draw(st.integers(min_nodes, 8))
    node = st.integers(0, max(n - 1, 0))
    pairs = draw(st.lists(st.tuples(node, node), max_size=20)) if n else []
    edge_index = torch.tensor([p for p in pairs if loops or p[0] != p[1]], dtype=torch.long)
    edge_index = edge_index.view(-1, 2).T.contiguous()
    weight = 0.2 + 2 * torch.rand(edge_index.size(1), dtype=torch.float64)
    if zeros:
        weight *= torch.rand(len(weight)) > 0.25
    if draw(st.booleans()):
        edge_index, weight = torch.cat([edge_index, edge_index.flip(0)], 1), weight.repeat(2)
    if not (draw(st.booleans()) if weighted is None else weighted):
        return Drawn(n, edge_index, None)
    return Drawn(n, edge_index, weight.requires_grad_(draw(st.booleans())))


def batches(**options):
    return st.booleans().flatmap(
        lambda w: st.lists(graphs(weighted=w, **options), min_size=1, max_size=3)
    )


def joined(parts):
    """One graph of several, and their node counts."""
    sizes = [part.n for part in parts]
    starts = itertools.accumulate(sizes, initial=0)
    edge_index = torch.cat([part.edge_index + start for part, start in zip(parts, starts)], 1)
    weight = None if parts[0].weight is None else torch.cat([part.weight for part in parts])
    return Drawn(sum(sizes), edge_index, weight), sizes


def undirected(edge_index):
    return torch.cat([edge_index, edge_index.flip(0)], 1)


def random_graph(n=12, edges=40):
    """Directed and weighted, with an edge into every node."""
    edge_index = torch.randint(n, (2, edges))
    edge_index[1, :n] = torch.arange(n)
    return Drawn(n, edge_index, 0.5 + torch.rand(edges, dtype=torch.float64))


def path(n):
    return torch.stack([torch.arange(n - 1), torch.arange(1, n)])


def star(leaves):
    return undirected(
        torch.stack([torch.zeros(leaves, dtype=torch.long), torch.arange(1, leaves + 1)])
    )
