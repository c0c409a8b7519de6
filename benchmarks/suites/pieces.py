"""Dropout, edge dropout and `cached=True`, each beside what it replaces.

A step is forward plus backward. Edge dropout is timed beside our own step without it, so its row
shows a cost.
"""

from functools import partial

import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch_geometric.utils import to_undirected

import gcn_ext
from harness import data, report, timing
from harness.contenders import DEFAULT

SECONDS = 1
BASELINES = (report.REPLACED,)


def _race(ours, theirs, setting):
    return report.Result(timing.race({"gcn_ext.pyg": ours, DEFAULT: theirs}, setting), {})


def dropout(shape, p, setting):
    x = setting.put(torch.randn(shape)).requires_grad_()
    steps = [timing.passes(partial(drop, x, p), [x]) for drop in (gcn_ext.dropout, F.dropout)]
    return _race(*steps, setting)


def light_gcn(setting, users=943, items=1682, ratings=100_000):
    drawn = torch.randperm(users * items)[:ratings]
    index = to_undirected(torch.stack([drawn // items, users + drawn % items]))
    graph = gcn_ext.Graph(setting.put(index), num_nodes=users + items)
    x = setting.put(torch.randn(users + items, 64)).requires_grad_()

    def forward(p):
        M, hops = graph.operator("sym_no_loops").dropout(p), [x]
        for _ in range(3):
            hops.append(M @ hops[-1])
        return sum(hops) / 4

    return _race(*[timing.passes(partial(forward, p), [x]) for p in (0.2, 0)], setting)


def cached(nodes, width, outputs, setting):
    x, index = data.cora().x, data.cora().edge_index
    if nodes is not None:
        x, index = torch.randn(nodes, width), torch.randint(nodes, (2, 10 * nodes))
    x, index, steps = setting.put(x), setting.put(index), []
    for home in gcn_ext.pyg, pyg:
        layer = home.SGConv(width, outputs, K=2, cached=True).to(setting.device, setting.dtype)
        steps.append(timing.passes(partial(layer, x, index), list(layer.parameters())))
        steps[-1]()
    return _race(*steps, setting)


def rows(setting):
    for shape, p in ((2708, 64), 0.5), ((20_000, 256), 0.5), ((20_000, 64), 0.2):
        yield f"dropout of {p} on {list(shape)}", partial(dropout, shape, p)
    yield "three LightGCN hops with edge dropout, beside none", light_gcn
    yield "SGConv(cached=True) on Cora", partial(cached, None, 1433, 7)
    yield "SGConv(cached=True) 128→40 on 50,000 nodes", partial(cached, 50_000, 128, 40)
