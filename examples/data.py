"""The examples' data, read from the folder GCN_EXT_DATA or else from a framework's download."""

import os
import pickle
import warnings
from pathlib import Path
from typing import NamedTuple

import networkx
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

DOWNLOADS = Path.home() / ".cache" / "gcn_ext"


class Nodes(NamedTuple):
    x: Tensor
    edge_index: Tensor
    y: Tensor
    train: Tensor
    val: Tensor
    test: Tensor


def _folder(name):
    """The data set's folder, or None where GCN_EXT_DATA is not set."""
    if "GCN_EXT_DATA" not in os.environ:
        return None
    if not (folder := Path(os.environ["GCN_EXT_DATA"]) / name).is_dir():
        raise SystemExit(f"GCN_EXT_DATA is set, but {folder} does not exist: see docs/examples.md.")
    return folder


def _download(load, name):
    try:
        return load()
    except Exception as error:  # each framework has its own errors for a failed download
        raise SystemExit(
            f"Could not download {name} ({error}). Set GCN_EXT_DATA: see docs/examples.md."
        ) from None


def _undirected(pairs):
    index = torch.tensor([pair for pair in pairs if pair[0] != pair[1]]).T
    return torch.cat([index, index.flip(0)], 1).unique(dim=1)


def nodes(name, framework):
    """A graph whose nodes are to be classified, with row-normalised features."""
    if name == "karate":
        found = _karate()
    elif folder := _folder(name):
        found = _planetoid(folder / "raw", name.lower())
    else:
        found = _download(lambda: _downloaded_nodes(name, framework), name)
    return found._replace(x=F.normalize(found.x, p=1))


def _karate():
    """Zachary's karate club. Only the two leaders are labelled, and nodes have no features."""
    graph = networkx.karate_club_graph()
    y = torch.tensor([int(club == "Officer") for _, club in graph.nodes("club")])
    leaders = torch.tensor([0, 33])
    return Nodes(torch.eye(34), _undirected(graph.edges), y, leaders, leaders, torch.arange(1, 33))


def _planetoid(folder, name):
    def read(part):
        with warnings.catch_warnings():  # the files name modules that NumPy and SciPy have moved
            warnings.simplefilter("ignore")
            return pickle.loads((folder / f"ind.{name}.{part}").read_bytes(), encoding="latin1")

    test = torch.from_numpy(np.loadtxt(folder / f"ind.{name}.test.index", dtype=np.int64))
    neighbours, known, labelled = read("graph"), read("allx"), len(read("y"))
    rows = torch.cat([torch.arange(known.shape[0]), test])
    x, y = (
        torch.zeros(len(neighbours), known.shape[1]),
        torch.zeros(len(neighbours), dtype=torch.long),
    )
    x[rows] = torch.from_numpy(np.vstack([known.toarray(), read("tx").toarray()])).float()
    y[rows] = torch.from_numpy(np.vstack([read("ally"), read("ty")]).argmax(1))
    edges = _undirected((a, b) for a, others in neighbours.items() for b in others)
    return Nodes(x, edges, y, torch.arange(labelled), torch.arange(labelled, labelled + 500), test)


def _downloaded_nodes(name, framework):
    if framework == "pyg":
        from torch_geometric.datasets import Planetoid

        fields = Planetoid(DOWNLOADS, name)[0]
        x, edges, y = fields.x, fields.edge_index, fields.y
    else:
        import dgl

        graph = (dgl.data.CoraGraphDataset if name == "Cora" else dgl.data.CiteseerGraphDataset)()[
            0
        ]
        fields = graph.ndata
        x, edges, y = fields["feat"], torch.stack(graph.edges()), fields["label"]
    return Nodes(
        x, edges, y, *[fields[f"{part}_mask"].nonzero()[:, 0] for part in ("train", "val", "test")]
    )


def graphs(name, framework):
    """A list of (one-hot node labels, edge_index), and each graph's class."""
    if folder := _folder(name):
        folder /= "raw"
    elif framework == "pyg":
        from torch_geometric.datasets import TUDataset

        folder = Path(_download(lambda: TUDataset(DOWNLOADS, name), name).raw_dir)
    else:
        from dgl.data import TUDataset

        folder = Path(_download(lambda: TUDataset(name), name).raw_path) / name

    def read(part):
        return torch.from_numpy(np.loadtxt(folder / f"{name}_{part}.txt", np.int64, delimiter=","))

    owner, edges = read("graph_indicator") - 1, read("A").T - 1
    x = F.one_hot(read("node_labels").unique(return_inverse=True)[1]).float()
    sizes = owner.bincount()
    parts = enumerate(zip(x.split(sizes.tolist()), sizes.cumsum(0) - sizes))
    found = [(rows, edges[:, owner[edges[0]] == i] - start) for i, (rows, start) in parts]
    return found, read("graph_labels").unique(return_inverse=True)[1]


def traffic():
    """Speeds as [time, sensors], the adjacency matrix, and what they are."""
    if folder := _folder("los_loop"):
        speeds = np.loadtxt(folder / "los_speed.csv", np.float32, delimiter=",", skiprows=1)
        adjacency = np.loadtxt(folder / "los_adj.csv", np.float32, delimiter=",")
        return torch.from_numpy(speeds), torch.from_numpy(adjacency), "los_loop"
    generator, ring = torch.Generator().manual_seed(0), torch.eye(30)
    adjacency, states = ring.roll(1, 0) + ring.roll(-1, 0), [torch.zeros(30)]
    for _ in range(800):
        spread = 0.2 * states[-1] + 0.39 * adjacency @ states[-1]
        states.append(spread + torch.randn(30, generator=generator))
    return (
        55 + 4 * torch.stack(states),
        adjacency,
        "a simulated diffusion (GCN_EXT_DATA is not set)",
    )
