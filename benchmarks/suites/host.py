"""Four layers on 24 nodes, forward and backward, with the choices that a GPU makes.

A GPU's step on so small a graph is bound by its host, so on the CPU these times stand in for it.
"""

from functools import partial

import torch

import gcn_ext
from harness import graphs, report, timing
from harness.contenders import BUILTINS
from suites import search
from suites.programs import converted

SECONDS = 2
BASELINES = (report.REPLACED,)
NODES, WIDTH, LAYERS = 24, 16, 4


def race(framework, kind, setting, graph_per_layer=False, weights=None, **changes):
    index = setting.put(graphs.skewed(NODES, 60).index)
    x = setting.put(torch.randn(NODES, WIDTH)).requires_grad_()
    weight = setting.put(0.5 + torch.rand(index.size(1))).requires_grad_()
    options = (
        {"edge_weight": weight if weights == "learnable" else weight.detach()} if weights else {}
    )
    model = torch.nn.ModuleList(search.build(framework, kind, WIDTH, WIDTH) for _ in range(LAYERS))
    for layer in model.to(setting.device, setting.dtype):
        vars(layer).update(changes)

    def batches():
        while changes.get("cached"):
            yield [index]
        while True:
            count = LAYERS if graph_per_layer else 1
            yield [search.new_graph(framework, index, NODES) for _ in range(count)]

    def step(layers):
        def forward(*found):
            h = x
            for i, layer in enumerate(layers):
                h = search.call(layer, found[i % len(found)], h, **options).relu()
            return h

        return timing.Fed(timing.passes(forward, [x, weight, *layers.parameters()]), batches())

    ours = f"gcn_ext.{framework.lower()}"
    makers = {ours: partial(step, converted(model)[0]), BUILTINS[ours]: partial(step, model)}
    with gcn_ext.use_kernel("gpu"):
        return report.Result(timing.race(timing.checked(makers, setting), setting), {})


WEIGHTED_PER_LAYER = {"weights": "constant", "graph_per_layer": True}
ROWS = [
    ("PyG", "GCN", "a fresh graph at each step", {}),
    ("PyG", "GCN", "a fresh graph for each layer", {"graph_per_layer": True}),
    ("PyG", "GCN", "learnable weights", {"weights": "learnable"}),
    ("PyG", "GCN", "constant weights, a fresh graph for each layer", WEIGHTED_PER_LAYER),
    ("PyG", "GCN", "normalize=False", {"normalize": False, "add_self_loops": False}),
    ("PyG", "GCN", "cached=True on one graph", {"cached": True}),
    ("PyG", "Chebyshev K=3", "a fresh graph at each step", {}),
    ("PyG", "TAGConv K=3", "a fresh graph at each step", {}),
    ("PyG", "SGConv K=2", "a fresh graph for each layer", {"graph_per_layer": True}),
    ("DGL", "GCN", "a fresh graph at each step", {}),
    ("DGL", "GCN", "a fresh graph for each layer", {"graph_per_layer": True}),
    ("DGL", "TAGConv K=3", "a fresh graph at each step", {}),
]


def rows(setting):
    for framework, kind, how, options in ROWS:
        if setting.dgl or framework == "PyG":
            yield f"{framework} {kind}, {how}", partial(race, framework, kind, **options)
