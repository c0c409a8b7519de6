"""Time what lies outside the suites: exact λ, coarsening, compilation, growth and more.

GCN_EXT_DATA=data python benchmarks/extras.py
"""

import copy
import random
import statistics
import subprocess
import sys
import warnings

import torch
import torch_geometric.nn as pyg
from torch_geometric.data import Data
from torch_geometric.transforms import LaplacianLambdaMax
from torch_geometric.utils import to_torch_csr_tensor

import gcn_ext
from gcn_ext import measure
from harness import contenders, graphs, rows
from harness.contenders import dgl

CPU = torch.device("cpu")


def line(name, steps):
    for step in steps.values():
        step()
    times = measure.race(steps, CPU, seconds=1, rounds=9)
    print(
        f"| {name} | " + ", ".join(f"{k} {t * 1e3:.1f}" for k, t in times.items()) + " |",
        flush=True,
    )


def graph_functions(name, edges):
    index, n = edges.index, edges.num_src
    graph, x = dgl.graph(tuple(index), num_nodes=n), torch.randn(n, 64)
    transform = LaplacianLambdaMax("sym", is_undirected=True)
    line(
        f"exact λ, {name}",
        {
            "gcn_ext": lambda: gcn_ext.lambda_max(index, num_nodes=n),
            "PyG": lambda: transform(Data(edge_index=index, num_nodes=n)),
            "DGL": lambda: dgl.laplacian_lambda_max(graph),
        },
    )
    line(
        f"coarsening, {name}",
        {
            "gcn_ext.pyg": lambda: gcn_ext.pyg.coarsen(x, index),
            "gcn_ext.dgl": lambda: gcn_ext.dgl.coarsen(graph, x),
        },
    )

    def classify(model, *inputs):
        return lambda: model(*inputs).sum().backward()

    line(
        f"GraphClassifier 64→64→64→64, {name}",
        {
            "gcn_ext.pyg": classify(gcn_ext.pyg.GraphClassifier(64, 64, 3, 2), x, index),
            "gcn_ext.dgl": classify(gcn_ext.dgl.GraphClassifier(64, 64, 3, 2), graph, x),
        },
    )


def compiled(name, edges):
    """Each is raced apart, since PyG's graph break makes torch skip the code that both share."""
    theirs, x = pyg.GCN(64, 64, 3), torch.randn(edges.num_src, 64)
    ours = gcn_ext.convert(copy.deepcopy(theirs))
    for label, model in ("gcn_ext compiled", ours), ("PyG compiled", theirs):
        torch.compiler.reset()
        models = {"gcn_ext": ours, label: torch.compile(model)}
        steps = {k: lambda m=m: m(x, edges.index).sum().backward() for k, m in models.items()}
        line(f"GCN 64→64→64→64, {name}", steps)


def peak_on_csr(nodes=170_000, edges=2_300_000):
    """The sizes of OGB's arXiv example, with ReLU alone or with its batch norm and dropout."""
    adj_t = to_torch_csr_tensor(graphs.skewed(nodes, edges).index, size=nodes)
    x, y = torch.randn(nodes, 128), torch.randint(40, (nodes,))
    for options in {}, {"norm": "batch_norm", "dropout": 0.5}:
        theirs, peaks = pyg.GCN(128, 256, 3, 40, cached=True, **options), []
        for model in gcn_ext.convert(copy.deepcopy(theirs)), theirs:

            def step(model=model):
                torch.nn.functional.cross_entropy(model(x, adj_t), y).backward()

            step()
            peaks.append(f"{measure.peak_bytes(step, CPU) / 1e6:.0f} MB")
        print(f"| peak of GCN({options}) on CSR | gcn_ext {peaks[0]}, PyG {peaks[1]} |", flush=True)


def growth(nodes):
    """A step's time and memory, to read beside those of ten times the nodes and edges."""
    problem = rows.Problem(
        rows.gcn("", lambda: graphs.skewed(nodes, 14 * nodes), 64, 64), CPU, torch.float32
    )
    found = contenders.gcn()
    peak = measure.peak_bytes(problem.step(found["gcn_ext.pyg"]), CPU) / 1e6
    steps = {name: problem.step(found[name]) for name in ("gcn_ext.pyg", "gcn_ext.dgl", "DGL")}
    line(f"GCN 64→64, {nodes:,} nodes of mean degree 14 (first peak {peak:.0f} MB)", steps)


def unseen_sizes(nodes, width):
    """Mini-batches that never repeat a size, which oneDNN has to generate new code for."""
    index = graphs.skewed(nodes, 8 * nodes).index
    sizes = iter(random.Random(0).sample(range(nodes, nodes + 2000), 2000))
    x = torch.randn(2 * nodes, width)

    def step(contender):
        layers = [contender.layer(width, width) for _ in range(3)]

        def run():
            out = x[: next(sizes)]
            prepared = contender.prepare(graphs.whole(index, len(out)))
            for layer in layers:
                out = contender.call(layer, out, prepared).relu()
            out.sum().backward()

        return run

    found = contenders.gcn(fresh=True)
    label = f"three GCN layers of {width}, a new size at each step, from {nodes:,} nodes"
    line(
        label,
        {name: step(contender) for name, contender in found.items() if not contender.compiled},
    )


def large_time_series():
    edges, x = graphs.skewed(100_000, 600_000), torch.randn(2, 100_000, 8, 12, requires_grad=True)
    graph = dgl.graph(tuple(edges.index), num_nodes=100_000)
    first, second = (m.TemporalChebConv(8, 8, 3) for m in (gcn_ext.pyg, gcn_ext.dgl))
    steps = {
        "gcn_ext.pyg": lambda: torch.autograd.grad(first(x, edges.index), [x, first.weight], x),
        "gcn_ext.dgl": lambda: torch.autograd.grad(second(graph, x), [x, second.weight], x),
    }
    peak = measure.peak_bytes(steps["gcn_ext.pyg"], CPU) / 1e6
    line(f"temporal K=3 8→8, x of (2, 100000, 8, 12) (first peak {peak:.0f} MB)", steps)


def import_time(before, module):
    code = f"import time, {before}; t = time.time(); import {module}; print(time.time() - t)"
    seconds = statistics.median(
        float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(3)
    )
    print(f"| `import {module}` after `{before}` | {seconds * 1e3:.1f} |")


def main():
    if dgl is None:
        raise SystemExit("These tasks need DGL. The suites of benchmarks/run.py run without it.")
    warnings.simplefilter("ignore")
    print("| task | ms |\n| --- | --- |")
    for task in graph_functions, compiled:
        task("Cora", graphs.cora_edges())
        task(
            "medium" if task is compiled else "large",
            rows.medium() if task is compiled else rows.large(),
        )
    for nodes in 20_000, 200_000, 2_000_000:
        growth(nodes)
    for nodes, width in (9_000, 64), (30_000, 128):
        unseen_sizes(nodes, width)
    large_time_series()
    peak_on_csr()
    models = [pyg.GCN(64, 64, 10) for _ in range(9)]
    seconds = [measure.once(lambda m=m: gcn_ext.convert(m), CPU) for m in models]
    print(f"| `convert`, ten layers | {statistics.median(seconds) * 1e3:.1f} |")
    for before, module in (
        ("torch", "gcn_ext"),
        ("torch_geometric", "gcn_ext.pyg"),
        ("dgl.nn", "gcn_ext.dgl"),
    ):
        import_time(before, module)


if __name__ == "__main__":
    main()
