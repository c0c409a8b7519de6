"""GCN's relatives, beside each built-in at its best.

The peers are PyG by default, with its normalisation cached, and on a CSR matrix (normalised
beforehand where the layer allows it), and DGL with int32 ids. None keeps propagated features. A
step is forward plus backward. A peer whose step takes over 0.15 s, and three times ours, takes no
turns: the quicker of two warm steps counts.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch_geometric.nn as pyg
from torch_geometric.nn.conv.gcn_conv import gcn_norm

import gcn_ext
from harness import graphs, report, timing
from harness.contenders import DEFAULT, csr, dgl, dgl_graph, edge_list, needs_dgl
from harness.rows import medium

SECONDS = 0.5
BASELINES = report.FASTEST, report.REPLACED


class Kind(NamedTuple):
    """Each maker takes the module that holds the class, the two widths, and further options."""

    pyg: Callable
    dgl: Callable | None = None
    products: int = 1  # sparse products in a forward pass
    loops: bool = True  # whether PyG's layer adds them, so that DGL's graph needs them
    options: tuple[str, ...] = ()  # those of PyG's that save normalising at every call
    square: bool = False  # has one width
    features: int = 1  # how many tensors of features `forward` takes


KINDS = {
    "SGConv K=2": Kind(
        lambda m, a, b: m.SGConv(a, b, 2),
        lambda m, a, b: m.SGConv(a, b, 2),
        products=2,
    ),
    "SSGConv K=4": Kind(lambda m, a, b: m.SSGConv(a, b, 0.05, 4), products=4),
    "APPNP K=10": Kind(
        lambda m, a, b, **options: m.APPNP(10, 0.1, **options),
        lambda m, a, b: m.APPNPConv(10, 0.1),
        products=10,
        options=("cached", "normalize"),
        square=True,
    ),
    "TAGConv K=3": Kind(
        lambda m, a, b, **options: m.TAGConv(a, b, 3, **options),
        lambda m, a, b: m.TAGConv(a, b, 3),
        products=3,
        loops=False,
        options=("normalize",),
    ),
    "GCN2Conv": Kind(
        lambda m, a, b, **options: m.GCN2Conv(a, 0.1, 0.5, 2, **options),
        lambda m, a, b: m.GCN2Conv(a, 2, 0.1, 0.5, bias=False),
        options=("cached", "normalize"),
        square=True,
        features=2,
    ),
    "LGConv": Kind(
        lambda m, a, b, **options: m.LGConv(**options),
        loops=False,
        options=("normalize",),
        square=True,
    ),
    "ARMAConv 2 stacks of 2": Kind(lambda m, a, b: m.ARMAConv(a, b, 2, 2), products=4, loops=False),
    "MixHopConv": Kind(lambda m, a, b: m.MixHopConv(a, b), products=2),
}

_INPUTS = [
    ("Cora", graphs.cora_edges, (16, 128)),
    ("medium", medium, (16, 128)),
    ("tolokers", graphs.tolokers, (16, 64)),
]


def _for_dgl(state, layer):
    """PyG's checkpoint under DGL's names. DGL's `TAGConv` has its weights side by side."""

    def joined(word):
        return torch.cat([value for key, value in state.items() if word in key], -1)

    return {key: joined("bias" if "bias" in key else "weight") for key in layer.state_dict()}


def _contenders(kind, edges, width):
    """By name, a function that gives the layer and its graph."""

    def through_pyg(module, prepare=edge_list, **options):
        return kind.pyg(module, width, width, **options), prepare(edges)

    def through_dgl(module):
        return kind.dgl(module, width, width), dgl_graph(edges, kind.loops)[0]

    def matrix(edges):
        index, n = edges.index, edges.num_src
        weight = torch.ones_like(index[0], dtype=edges.dtype)
        if "normalize" in kind.options:
            index, weight = gcn_norm(index, weight, n, add_self_loops=kind.loops)
        return csr(index, weight, (n, n))

    raw = {"normalize": False} if "normalize" in kind.options else {}
    found = {
        "gcn_ext.pyg": lambda: through_pyg(gcn_ext.pyg),
        DEFAULT: lambda: through_pyg(pyg),
        "PyG CSR": lambda: through_pyg(pyg, matrix, **raw),
    }
    if "cached" in kind.options:
        found["PyG cached"] = lambda: through_pyg(pyg, cached=True)
    elif raw:
        once = gcn_norm(edges.index, None, edges.num_src, False, kind.loops, dtype=edges.dtype)
        found["PyG normalised once"] = lambda: through_pyg(pyg, lambda _: once, **raw)
    if kind.dgl:
        found["gcn_ext.dgl"] = lambda: through_dgl(gcn_ext.dgl)
        found["DGL"] = lambda: through_dgl(dgl.nn)
    return found


def _measure(kind, graph, width, setting):
    edges, state = (
        graph().to(setting.device, setting.dtype),
        kind.pyg(pyg, width, width).state_dict(),
    )
    shape = edges.num_src, width
    xs = [setting.put(torch.randn(shape)).requires_grad_() for _ in range(kind.features)]

    def step(name, make):
        layer, prepared = make()
        layer.load_state_dict(_for_dgl(state, layer) if needs_dgl(name) else state)
        layer.to(setting.device, setting.dtype)
        inputs = (prepared, *xs) if needs_dgl(name) else (*xs, *prepared)
        return timing.passes(partial(layer, *inputs), [*xs, *layer.parameters()])

    makers = {n: partial(step, n, make) for n, make in _contenders(kind, edges, width).items()}
    return report.Result(timing.brief_race(makers, setting), {})


def rows(setting):
    for where, graph, widths in _INPUTS:
        for name, kind in KINDS.items():
            for width in widths:
                yield f"{where}, {name}, width {width}", partial(_measure, kind, graph, width)
