"""A search for inputs on which a converted layer is slower than the very layer that it replaces.

Inputs that have been slow come first, then random draws, each with its own dtype. A step is forward
plus backward, unless the row says inference. A fresh graph is built outside the time, and used
once. In a compiled row, both sides are compiled. A built-in whose step takes over 0.15 s, and three
times ours, takes no turns: the quicker of two warm steps counts.
"""

import itertools
import random
from functools import partial
from typing import NamedTuple

import torch
import torch_geometric.nn as pyg

from harness import data, graphs, report, timing
from harness.contenders import BUILTINS, dgl
from suites import relatives
from suites.programs import converted
from suites.relatives import Kind

SECONDS = 1
BASELINES = (report.REPLACED,)
DRAWS = 48
WORK = 5e7  # in multiplications of a sparse product, which bounds the built-in's time and memory

KINDS = {
    "GCN": Kind(lambda m, a, b: m.GCNConv(a, b), lambda m, a, b: m.GraphConv(a, b)),
    "Chebyshev K=3": Kind(
        lambda m, a, b: m.ChebConv(a, b, 3), lambda m, a, b: m.ChebConv(a, b, 3), products=2
    ),
    "unnormalised GCN": Kind(
        lambda m, a, b: m.GCNConv(a, b, normalize=False),
        lambda m, a, b: m.GraphConv(a, b, norm="none"),
    ),
    **relatives.KINDS,
}
# These keep their class, and get fused messages where the rule in `pyg/fusion/costs.py` says so.
FUSED = {
    "SAGEConv": Kind(lambda m, a, b: m.SAGEConv(a, b), None),
    "SAGEConv with a maximum": Kind(lambda m, a, b: m.SAGEConv(a, b, aggr="max"), None),
    "GraphConv": Kind(lambda m, a, b: m.GraphConv(a, b), None),
    "GATConv": Kind(lambda m, a, b: m.GATConv(a, b), None),
    "GATConv with 4 heads": Kind(lambda m, a, b: m.GATConv(a, -(-b // 4), heads=4), None),
    "EdgeConv": Kind(lambda m, a, b: m.EdgeConv(torch.nn.Linear(2 * a, b)), None, products=4),
}
# What the built-ins cannot take.
_UNBATCHED = {"PyG GCN2Conv", "DGL GCN2Conv", "DGL SGConv K=2", "DGL Chebyshev K=3"}
_UNWEIGHTED = {"DGL Chebyshev K=3"}


class Case(NamedTuple):
    framework: str
    kind: str
    nodes: int
    edges: int  # drawn, before duplicates are merged
    widths: tuple[int, int]
    batch: tuple[int, ...] = ()
    dtype: str | None = None
    weights: str | None = None  # or "constant", "learnable"
    formats: tuple[str, ...] = ()  # those that DGL's graph is limited to
    fresh: bool = False
    inference: bool = False
    compiled: bool = False

    def __str__(self):
        parts = [
            f"{self.framework} {self.kind} {self.widths[0]}→{self.widths[1]}",
            f"{self.nodes} nodes, {self.edges} edges drawn",
            self.batch and f"batch {list(self.batch)}",
            self.dtype,
            self.weights and f"{self.weights} weights",
            self.formats and f"formats {' and '.join(self.formats)}",
            *[flag for flag in ("fresh", "inference", "compiled") if getattr(self, flag)],
        ]
        return ", ".join(filter(None, parts))

    def work(self):
        (a, b), samples = self.widths, torch.Size(self.batch).numel()
        each = (self.edges + 4 * self.nodes) * (max(a, b) + 8) + self.nodes * a * b / 50
        return (KINDS | FUSED)[self.kind].products * samples * each


def _race(framework, layer, step, setting):
    """`step(layer)` makes a step of the built-in or of its converted copy."""
    ours = f"gcn_ext.{framework.lower()}"
    twin, notes = converted(layer.to(setting.device, setting.dtype))
    makers = {ours: partial(step, twin), BUILTINS[ours]: partial(step, layer)}
    return report.Result(timing.brief_race(makers, setting), notes)


def new_graph(framework, index, nodes, formats=()):
    """A new graph, which shares nothing with any other."""
    if framework == "PyG":
        return index.clone()
    graph = dgl.graph(tuple(index), num_nodes=nodes).add_self_loop()
    return graph.formats(list(formats)) if formats else graph


def call(layer, graph, *xs, **options):
    return layer(*xs, graph, **options) if torch.is_tensor(graph) else layer(graph, *xs, **options)


def build(framework, name, *widths):
    kind = (KINDS | FUSED)[name]
    return kind.pyg(pyg, *widths) if framework == "PyG" else kind.dgl(dgl.nn, *widths)


def single(case, setting):
    setting = setting._replace(dtype=getattr(torch, case.dtype) if case.dtype else setting.dtype)
    kind, n, in_pyg = (KINDS | FUSED)[case.kind], case.nodes, case.framework == "PyG"
    index = setting.put(graphs.skewed(n, case.edges).index)
    shape = (*case.batch, n) if in_pyg else (n, *case.batch)
    xs = [setting.put(torch.randn(*shape, case.widths[0])) for _ in range(kind.features)]
    learned, options = [x.requires_grad_() for x in xs], {}
    if case.weights:
        weight = setting.put(0.5 + torch.rand(index.size(1) + (0 if in_pyg else n)))
        options["edge_weight"] = weight
        learned += [weight.requires_grad_()] if case.weights == "learnable" else []
    elif not in_pyg and case.kind.startswith("Chebyshev"):
        options["lambda_max"] = [2]

    def fresh():
        for turn in itertools.count():  # other contents too, or a layer would know its last graph
            ids = index.roll(turn, 1) if case.kind in FUSED else index
            yield (new_graph(case.framework, ids, n, case.formats),)

    def step(layer):
        sources = [] if case.inference else [*learned, *layer.parameters()]
        layer = torch.compile(layer) if case.compiled else layer
        run = timing.passes(lambda graph: call(layer, graph, *xs, **options), sources)
        return timing.Fed(run, fresh()) if case.fresh else partial(run, *next(fresh()))

    return _race(case.framework, build(case.framework, case.kind, *case.widths), step, setting)


def in_turn(framework, setting):
    """A step visits every graph of MUTAG, each of which is kept."""
    found = data.collection("MUTAG")

    def step(layer):
        kept = [
            (new_graph(framework, setting.put(g.edge_index), g.num_nodes), setting.put(g.x))
            for g in found
        ]
        visit = timing.passes(
            lambda graph, x: call(layer, graph, x).sum(0), list(layer.parameters())
        )
        return lambda: torch.stack([visit(*pair) for pair in kept])

    layer = pyg.GCNConv(7, 32) if framework == "PyG" else dgl.nn.GraphConv(7, 32)
    return _race(framework, layer, step, setting)


def relations(setting, count=104, nodes=2000, edges=500, width=16):
    ends = {("node", f"r{i}", "node"): torch.randint(nodes, (2, edges)) for i in range(count)}
    x = setting.put(torch.randn(nodes, width)).requires_grad_()

    def step(layer):
        found = {key: tuple(setting.put(index)) for key, index in ends.items()}
        graph = dgl.heterograph(found, {"node": nodes})
        return timing.passes(lambda: layer(graph, {"node": x})["node"], [x, *layer.parameters()])

    layers = {key[1]: dgl.nn.GraphConv(width, width, allow_zero_in_degree=True) for key in ends}
    return _race("DGL", dgl.nn.HeteroGraphConv(layers), step, setting)


def _draw(draw):
    """Half of the draws are of the GCN and Chebyshev layers."""
    name = draw.choice(list(KINDS)[:3] if draw.random() < 0.5 else list(relatives.KINDS))
    framework = draw.choice(["PyG", "DGL"] if KINDS[name].dgl else ["PyG"])
    label, nodes = f"{framework} {name}", int(10 ** draw.uniform(0.5, 6))
    case = Case(
        framework,
        name,
        nodes,
        0,
        (0, 0),
        dtype=draw.choice(["float32"] * 4 + ["float64", "bfloat16"]),
        weights=draw.choice(
            [None] if label in _UNWEIGHTED else [None, None, "constant", "learnable"]
        ),
        fresh=draw.random() < 0.3,
        inference=draw.random() < 0.25,
        compiled=draw.random() < 0.1,
    )
    for _ in range(1000):  # the nodes stay, or few huge graphs would pass the bound
        a, b = (round(2 ** draw.uniform(0, 11)) for _ in "ab")
        axes = 0 if label in _UNBATCHED else draw.choice([0, 0, 0, 0, 1, 2])
        case = case._replace(
            edges=min(int(nodes * 10 ** draw.uniform(0.2, 2)), nodes**2),
            widths=(a, a if KINDS[name].square else b),
            batch=tuple(round(2 ** draw.uniform(1, 5 / axes)) for _ in range(axes)),
        )
        if case.work() <= WORK:
            return case
    return _draw(draw)


def _draw_fused(draw):
    """Sizes lie around the break-even, where a wrong rule would show."""
    name, edges = draw.choice(list(FUSED)), int(10 ** draw.uniform(3.5, 5.7))
    case = Case(
        "PyG",
        name,
        int(edges / 10 ** draw.uniform(-0.2, 1.7)),
        edges,
        tuple(round(2 ** draw.uniform(2, 8.5)) for _ in "ab"),
        dtype=draw.choice(["float32"] * 4 + ["float64", "bfloat16"]),
        weights=draw.choice(["constant", "learnable"]) if name == "GraphConv" else None,
        fresh=draw.random() < 0.6,
        inference=draw.random() < 0.3,
    )
    return case if case.work() <= WORK else _draw_fused(draw)


def rows(setting):
    for framework in ["PyG", "DGL"][: 1 + setting.dgl]:
        yield f"{framework} GCN 7→32, 188 small graphs in turn", partial(in_turn, framework)
    if setting.dgl:
        yield "DGL HeteroGraphConv 16→16 over 104 relations", relations
    cases = [
        Case("DGL", "GCN", 50_000, 500_000, (64, 64), formats=("csr", "csc")),
        Case("DGL", "GCN", 16, 64, (2048, 2048)),
    ]
    if setting.compiled:
        known = Case("PyG", "GCN", 20_000, 90_000, (64, 64), weights="learnable", compiled=True)
        cases += [known, known._replace(framework="DGL")]
    draw = random.Random(setting.draw or 0)
    cases += [_draw(draw) for _ in range(DRAWS)]
    for case in cases + [_draw_fused(draw) for _ in range(DRAWS)]:
        case = case._replace(compiled=case.compiled and setting.compiled)
        if case.dtype == "float64" and setting.device.type == "mps":
            continue
        if setting.dgl or case.framework == "PyG":
            yield str(case), partial(single, case)
