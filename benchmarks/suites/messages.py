"""Whole models on PyG layers that we have no class for, beside their copies after `convert`.

`convert` gives these fused messages. Steps are timed as in the programs. The generated graph has
10,000 nodes, of mean degree 17. The peak is the tensor memory that a later step adds.
"""

import itertools
from functools import partial

import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import nn
from torch_geometric.utils import add_self_loops, degree

from harness import graphs, report
from suites import programs
from suites.programs import Program

SECONDS = 2
BASELINES = (report.REPLACED,)
QUICK = ("GIN, width 48",)
CLASSES = 10


class OwnGCN(pyg.MessagePassing):
    def __init__(self, a, b):
        super().__init__()
        self.lin = nn.Linear(a, b)

    def forward(self, x, edge_index):
        edge_index, _ = add_self_loops(edge_index, num_nodes=len(x))
        scale = degree(edge_index[1], len(x), x.dtype).rsqrt()
        return self.propagate(edge_index, x=self.lin(x), norm=scale[edge_index].prod(0))

    def message(self, x_j, norm):
        return norm.view(-1, 1) * x_j


class OwnPageRank(pyg.MessagePassing):
    def __init__(self, a, b):
        super().__init__(aggr="mean")
        self.lin = nn.Linear(a, b)

    def forward(self, x, edge_index):
        h = start = self.lin(x)
        for _ in range(5):
            h = 0.85 * self.propagate(edge_index, x=h) + 0.15 * start
        return h


class Stack(nn.Module):
    def __init__(self, layer, width, count, edges=0):
        super().__init__()
        self.convs = nn.ModuleList(layer(width, width) for _ in range(count))
        self.head = nn.Linear(width, CLASSES)
        self.weights = nn.ParameterList([torch.zeros(edges)] * bool(edges))

    def forward(self, x, edge_index):
        weights = [weight.sigmoid() for weight in self.weights]
        for conv in self.convs:
            x = conv(x, edge_index, *weights).relu()
        return self.head(x)


class OnBlocks(nn.Module):
    def __init__(self, *widths):
        super().__init__()
        self.convs = nn.ModuleList(pyg.SAGEConv(a, b) for a, b in itertools.pairwise(widths))

    def forward(self, x, blocks):
        for i, (conv, (index, size)) in enumerate(zip(self.convs, blocks)):
            x = x.relu() if i else x
            x = conv((x, x[:size]), index)
        return x


class OnMolecules(nn.Module):
    def __init__(self, features, width):
        super().__init__()
        self.gin, self.head = pyg.GIN(features, width, 3), nn.Linear(width, 2)

    def forward(self, batch):
        return self.head(pyg.global_add_pool(self.gin(batch.x, batch.edge_index), batch.batch))


def generated():
    return graphs.skewed(10_000, 180_000)


def nodes(build, width, graph, setting):
    found = graph()
    x, index = setting.put(torch.randn(found.num_src, width)), setting.put(found.index)
    y = setting.put(torch.randint(CLASSES, (len(x),)))

    def run(model):
        out = model(x, index)
        return out, F.cross_entropy(out, y)

    return Program(build(), run, adam={"lr": 0.01})


def hetero(setting, users=6000, items=4000, ratings=85_000, width=64):
    liked = torch.stack([torch.randint(users, (ratings,)), torch.randint(items, (ratings,))])
    index = {("user", "likes", "item"): liked, ("item", "liked", "user"): liked.flip(0)}
    index = {relation: setting.put(ids) for relation, ids in index.items()}
    x = {"user": torch.randn(users, width), "item": torch.randn(items, width)}
    x = {kind: setting.put(features) for kind, features in x.items()}
    y = setting.put(torch.randint(CLASSES, (users,)))

    def run(model):
        out = model(x, index)["user"]
        return out, F.cross_entropy(out, y)

    model = pyg.to_hetero(pyg.GraphSAGE(width, width, 3, CLASSES), (list(x), list(index)))
    return Program(model, run, adam={"lr": 0.01})


def blocks(setting, seeds=512):
    samples, y = graphs.tolokers_blocks(layers=2), setting.put(torch.randint(2, (seeds,)))
    features = setting.put(torch.randn(graphs.tolokers().num_src, 64))

    def batches():
        for sample in itertools.cycle(samples):
            found = [(setting.put(block.index), block.num_dst) for block in sample]
            yield features[: sample[0].num_src].clone(), found

    def run(model, x, found):
        out = model(x, found)
        return out, F.cross_entropy(out, y)

    return Program(OnBlocks(64, 64, 2), run, batches, {"lr": 0.01})


def molecules(setting):
    return programs.pyg_graphs("MUTAG", 32, False, setting)._replace(model=OnMolecules(7, 32))


def _on(graph, width, build):
    return partial(nodes, build, width, graph)


PROGRAMS = {
    "GraphSAGE, width 64": _on(generated, 64, lambda: pyg.GraphSAGE(64, 64, 3, CLASSES)),
    "GAT, 4 heads of 24": _on(generated, 96, lambda: pyg.GAT(96, 96, 2, CLASSES, heads=4)),
    "GIN, width 48": _on(generated, 48, lambda: pyg.GIN(48, 48, 3, CLASSES)),
    "GraphSAGE on tolokers, width 64": _on(
        graphs.tolokers, 10, lambda: pyg.GraphSAGE(10, 64, 3, CLASSES)
    ),
    "GraphConv with learnable weights, width 64": _on(
        generated, 64, lambda: Stack(pyg.GraphConv, 64, 2, generated().index.size(1))
    ),
    "a GCN of one's own, width 64": _on(generated, 64, lambda: Stack(OwnGCN, 64, 2)),
    "a PageRank layer of one's own, width 48": _on(
        generated, 48, lambda: Stack(OwnPageRank, 48, 1)
    ),
    "GraphSAGE under to_hetero, width 64": hetero,
    "GraphSAGE on blocks sampled from tolokers": blocks,
    "GIN on MUTAG batches": molecules,
}


def rows(setting):
    for name, build in PROGRAMS.items():
        yield name, partial(programs.race, build, "gcn_ext.pyg", peaks=True)
