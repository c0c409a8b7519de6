"""The layer rows, and the step that a contender takes in one."""

import itertools
import random
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch_geometric.utils import remove_self_loops

from gcn_ext import Dropout
from gcn_ext.operator.bound import linear
from gcn_ext.runtime.mode import find_mode
from harness import contenders, data, graphs


class Row(NamedTuple):
    name: str
    graphs: Callable  # () -> Edges, or in a fresh-graph row a list of Edges or of lists of blocks
    contenders: Callable
    widths: tuple[int, ...]
    terms: int = 1
    x_grad: bool = True
    mode: str = "train"  # or "inference", "learnable", "temporal", "model", "words"


def gcn(name, graph, *widths, x_grad=True, mode="train", **options):
    label = f"{name}, GCN {'→'.join(map(str, widths))}"
    return Row(label, graph, lambda: contenders.gcn(**options), widths, 1, x_grad, mode)


def cheb(name, graph, k, *widths, x_grad=True):
    label = f"{name}, Chebyshev K={k} {'→'.join(map(str, widths))}"
    return Row(label, graph, lambda: contenders.chebyshev(k), widths, k, x_grad)


def blocks(name, graph, *widths):
    return gcn(name, graph, *widths, x_grad=False)._replace(contenders=contenders.gcn_on_blocks)


def temporal(name, graph, k, *widths):
    label = f"{name}, temporal K={k} {'→'.join(map(str, widths))}"
    return Row(label, graph, lambda: contenders.temporal(k), widths, k, mode="temporal")


def medium():
    return graphs.skewed(20_000, 90_000)


def large():
    return graphs.skewed(170_000, 2_300_000)


def weighted():
    return graphs.tolokers(weighted=True)


def los_loop():
    """Without its self-loops, which PyG's layer would drop and ours would keep."""
    edges = graphs.los_loop()
    index, weight = remove_self_loops(edges.index, edges.weight)
    return edges._replace(index=index, weight=weight)


ROWS = [
    gcn("Cora", graphs.cora_edges, 1433, 16, x_grad=False),
    gcn("Cora", graphs.cora_edges, 16, 7),
    cheb("Cora", graphs.cora_edges, 3, 1433, 16, x_grad=False),
    cheb("Cora", graphs.cora_edges, 3, 16, 7),
    gcn("Cora's own words", graphs.cora_edges, 1433, 16, x_grad=False, mode="words"),
    gcn("Cora's own words", graphs.cora_edges, 1433, 128, x_grad=False, mode="words"),
    gcn("medium", medium, 500, 64),
    gcn("medium", medium, 64, 64),
    cheb("medium", medium, 3, 64, 64),
    cheb("medium", medium, 6, 64, 64),
    gcn("large", large, 128, 256),
    gcn("large", large, 256, 40),
    cheb("large", large, 3, 128, 64),
    gcn("tolokers", graphs.tolokers, 64, 64),
    gcn("tolokers weighted", weighted, 64, 64, weighted=True),
    gcn("tolokers learnable", weighted, 64, 64, mode="learnable", learnable=True),
    gcn("tolokers inference", graphs.tolokers, 64, 64, mode="inference"),
    gcn("fresh PROTEINS", graphs.proteins, 3, 64, 64, 64, x_grad=False, fresh=True),
    cheb("fresh PROTEINS", graphs.proteins, 3, 3, 64, 64, x_grad=False),
    gcn("fresh Cora", graphs.cora_dropped, 1433, 64, 64, 7, x_grad=False, fresh=True),
    cheb("fresh Cora", graphs.cora_dropped, 3, 1433, 16, 7, x_grad=False),
    blocks("fresh tolokers blocks", graphs.tolokers_blocks, 10, 64, 64, 2),
    cheb("fresh tolokers subgraphs", graphs.tolokers_subgraphs, 3, 10, 64, 2, x_grad=False),
    temporal("los_loop", los_loop, 3, 32, 32),
    # DGL's own normalisation cannot scale sparse features, so it gets weights made beforehand.
    gcn(
        "Cora whole model",
        graphs.cora_edges,
        1433,
        16,
        7,
        x_grad=False,
        mode="model",
        weighted=True,
    ),
]


def drawn(seed):
    """Rows of random size, degree, width and K, to show what holds away from the rows above."""
    draw = random.Random(seed)
    for _ in range(12):
        nodes = int(10 ** draw.uniform(2, 5))
        edges = min(int(nodes * 10 ** draw.uniform(0.3, 1.8)), 1_500_000)
        widths, k = [int(2 ** draw.uniform(2, 8)) for _ in range(2)], draw.randint(2, 5)
        where = f"{nodes} nodes, {edges} edges", partial(graphs.skewed, nodes, edges)
        yield gcn(*where, *widths) if draw.random() < 0.5 else cheb(*where, k, *widths)
    for _ in range(2):  # mini-batches, through two layers
        nodes, widths = int(10 ** draw.uniform(2, 4)), [int(2 ** draw.uniform(2, 8)) for _ in "abc"]
        edges, k = int(nodes * 10 ** draw.uniform(0.3, 1.3)), draw.randint(2, 5)
        where = f"fresh {nodes} nodes, {edges} edges", partial(graphs.skewed_batches, nodes, edges)
        yield gcn(*where, *widths, x_grad=False, fresh=True)
        yield cheb(*where, k, *widths, x_grad=False)
        seeds, fanout = int(2 ** draw.uniform(5, 10)), draw.randint(5, 25)
        name = f"fresh blocks, {seeds} seeds, fan-out {fanout}"
        yield blocks(name, partial(graphs.tolokers_blocks, 2, seeds, fanout), *widths)


class Problem:
    """A row's tensors, which all contenders share."""

    def __init__(self, row, device, dtype):
        torch.manual_seed(0)
        self.row, self.to = row, {"device": device, "dtype": dtype}
        found = row.graphs()
        self.fresh = isinstance(found, list)
        samples = [s if isinstance(s, list) else [s] for s in (found if self.fresh else [found])]
        learnable = row.mode == "learnable"
        self.samples = [[e.to(device, dtype, learnable) for e in sample] for sample in samples]
        self.parameters = [
            (torch.randn(row.terms, a, b) / (row.terms * a) ** 0.5, torch.randn(b))
            for a, b in itertools.pairwise(row.widths)
        ]
        nodes = max(sample[0].num_src for sample in samples)
        shapes = [(32, nodes, w, 12) if row.mode == "temporal" else (nodes, w) for w in row.widths]
        self.x, self.grad = torch.randn(shapes[0], **self.to), torch.randn(shapes[-1], **self.to)
        if row.mode == "words":
            self.x = data.cora().x.to(**self.to)
        if row.mode == "model":
            self.cora = data.cora().clone().to(device)
            self.x = self.cora.x.to(dtype).to_sparse_csr()
        self.x.requires_grad_(row.x_grad and row.mode != "inference")

    def step(self, contender):
        """A function that takes one step, and returns its output. The first has no dropout."""
        layers = torch.nn.ModuleList(
            contender.layer(*w) for w in itertools.pairwise(self.row.widths)
        )
        for layer, parameters in zip(layers, self.parameters):
            contenders.load(layer, *parameters)
        layers.to(**self.to)
        mode, samples = self.row.mode, itertools.cycle(self.samples)
        dropout = Dropout(0.5).eval() if mode == "model" else None
        optimiser = torch.optim.Adam(layers.parameters(), 0.01, fused=torch.__version__ >= "2.4")
        kept = None if self.fresh else [contender.prepare(self.samples[0][0])]
        sources = [*layers.parameters(), self.x, self.samples[0][0].weight]
        sources = [t for t in sources if t is not None and t.requires_grad]

        def forward(x, prepared):
            for i, layer in enumerate(layers):
                x = x.relu() if i else x
                x = contender.call(layer, dropout(x) if dropout else x, prepared[i % len(prepared)])
            return x

        if contender.compiled:
            forward = torch.compile(forward, dynamic=self.fresh)

        def step():
            sample = next(samples)
            x = self.x[: sample[0].num_src] if self.fresh else self.x
            prepared = kept or [contender.prepare(edges) for edges in sample]
            if mode == "inference":
                with torch.no_grad():
                    return forward(x, prepared)
            out = forward(x, prepared)
            if mode == "model":
                optimiser.zero_grad()
                F.cross_entropy(out[:140], self.cora.y[:140]).backward()  # the training nodes
                optimiser.step()
                dropout.train()
            else:
                torch.autograd.grad(out, sources, self.grad[: len(out)])
            return out

        return step

    def floor(self):
        """A step of the row's dense products alone, by the quickest means that we know."""
        sample, products = self.samples[len(self.samples) // 2], []
        for i, (weights, _) in enumerate(self.parameters):
            if self.row.mode == "model" and not i:
                continue  # a sparse product
            nodes = sample[i % len(sample)].num_dst * (
                32 * 12 if self.row.mode == "temporal" else 1
            )
            _, a, b = weights.shape
            x = torch.randn(nodes, a, **self.to).requires_grad_(i > 0 or self.row.x_grad)
            weight = torch.randn(self.row.terms * b, a, **self.to, requires_grad=True)
            products.append((x, weight, torch.randn(nodes, len(weight), **self.to)))

        def step():
            for x, weight, grad in products:
                with torch.set_grad_enabled(self.row.mode != "inference"):
                    out = linear(x, weight, None, find_mode(x.device))
                if out.requires_grad:
                    torch.autograd.grad(out, [x, weight][not x.requires_grad :], grad)

        return step
