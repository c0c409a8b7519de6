"""The real data sets, or where GCN_EXT_DATA is not set, generated ones of the same sizes."""

import os
from functools import cache
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch_geometric.data import Data
from torch_geometric.datasets import Planetoid, TUDataset
from torch_geometric.utils import to_dense_adj, to_undirected

ROOT = Path(os.environ["GCN_EXT_DATA"]) if os.environ.get("GCN_EXT_DATA") else None

# Graphs, nodes, directed edges, node labels, and the standard deviation of a graph's log size.
_COLLECTIONS = {"MUTAG": (188, 3371, 7442, 7, 0.26), "PROTEINS": (1113, 43471, 162088, 3, 0.84)}


def seeded(seed=0):
    """Its own generator, so that what is drawn does not depend on which rows ran before."""
    return torch.Generator().manual_seed(seed)


def skewed_pairs(nodes, pairs, generator):
    """Pairs of nodes whose degrees follow a power law, in random node order."""
    chance = (torch.randperm(nodes, generator=generator) + 1.0) ** -0.5
    return torch.multinomial(chance, 2 * pairs, True, generator=generator).view(2, -1)


def _connected(nodes, pairs, generator):
    """A path and skewed pairs: as many distinct pairs as asked, if the nodes have that many."""
    low, high = skewed_pairs(nodes, 4 * pairs, generator).sort(0).values
    keys = (low * nodes + high)[high > low + 1].unique()
    keys = keys[torch.randperm(len(keys), generator=generator)[: max(pairs - nodes + 1, 0)]]
    path = torch.arange(nodes - 1)
    return torch.stack([torch.cat([path, keys // nodes]), torch.cat([path + 1, keys % nodes])])


@cache
def cora():
    if ROOT:
        return Planetoid(ROOT, "Cora")[0]
    generator, n, words = seeded(), 2708, 1433
    x = torch.zeros(n * words)
    x[torch.randperm(len(x), generator=generator)[:49216]] = 1
    return Data(
        x.view(n, words),
        to_undirected(_connected(n, 5278, generator)),
        y=torch.randint(7, (n,), generator=generator),
        train_mask=torch.arange(n) < 140,
    )


def tolokers():
    """Each undirected edge once, and the number of nodes."""
    if not ROOT:
        return _connected(11758, 519000, seeded()), 11758
    found = np.load(next((ROOT / "tolokers").glob("*.npz")))
    return torch.from_numpy(found["edges"]).long().T, len(found["node_labels"])


def _table(name, **options):
    path = ROOT / "los_loop" / name
    return torch.from_numpy(np.loadtxt(path, np.float32, delimiter=",", **options))


def roads():
    """los_loop's weighted adjacency matrix."""
    if ROOT:
        return _table("los_adj.csv")
    generator = seeded()
    weight = 0.1 + 0.9 * torch.rand(1313, generator=generator)
    upper = to_dense_adj(_connected(207, 1313, generator), edge_attr=weight)[0]
    return upper + upper.T + torch.eye(207)


def speeds():
    """los_loop's readings, as [time, sensors]."""
    if ROOT:
        return _table("los_speed.csv", skiprows=1)
    return 60 + 10 * torch.randn(2016, 207, generator=seeded())


@cache
def collection(name):
    """The small graphs of MUTAG or PROTEINS, with one-hot features and one of two classes."""
    if ROOT:
        return [Data(g.x, g.edge_index, y=g.y) for g in TUDataset(ROOT, name)]
    (count, nodes, edges, labels, spread), generator = _COLLECTIONS[name], seeded()
    shares = (spread * torch.randn(count, generator=generator)).softmax(0)
    ends = (shares.cumsum(0) * (nodes - 4 * count)).round().long()
    return [
        Data(
            F.one_hot(torch.randint(labels, (n,), generator=generator), labels).float(),
            to_undirected(_connected(n, round(n * edges / nodes / 2), generator)),
            y=torch.randint(2, (1,), generator=generator),
        )
        for n in (4 + ends.diff(prepend=torch.tensor([0]))).tolist()
    ]
