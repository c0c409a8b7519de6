"""The process's resident size stays flat over a long run.

Each run has a process of its own, since memory that another test freed would hide its growth.
"""

import ctypes
import functools
import json
import mmap
import os
import subprocess
import sys
import traceback
from pathlib import Path

import pytest
import torch
from conftest import INSTALLED
from test_drop_in import LAYERS, PRODUCT, Case, agree, param

import gcn_ext

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it relies on fork and glibc")

NAMES = "pyg.GCNConv", "pyg.ChebConv", "pyg.APPNP", "dgl.GraphConv", "dgl.ChebConv", "dgl.APPNPConv"
KEPT = [Case(name, nodes=2000) for name in (*NAMES, PRODUCT.name)]
WINDOWS = [(150_000, 200, False), (150_000, 200, True), (400, 9000, False)]
WINDOWS += [(150_000, 60, False, Case("pyg.GCNConv", width=1, outputs=1))] * INSTALLED["pyg"]


def resident():
    """In megabytes, less the freed pages that glibc still holds, which vary by tens."""
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 1e6


def growth(step, steps, warm_up):
    """The megabytes by which `steps` calls of `step` grow the process."""
    for _ in range(warm_up):
        step()
    before = resident()
    for _ in range(steps):
        step()
    return resident() - before


def kept_losses(case, learnable, steps=10):
    layer, x, losses = case.layer(), case.inputs()[0], []

    def step():
        edges = torch.randint(case.nodes, (2, 100_000))
        # A kept loss pins its leaves, so the weights come from a leaf that lasts.
        weight = torch.rand(100_000) * x[0, 0].exp() if learnable else None
        losses.append(case.call(layer, x, edges, weight).square().mean())
        losses[-1].backward()

    return growth(step, steps, warm_up=2)


def changing_sizes(framework, ours=True, steps=20):
    case = Case({"pyg": "pyg.GCNConv", "dgl": "dgl.GraphConv"}[framework], width=64, outputs=64)
    layers, features = [case.layer(ours) for _ in range(3)], torch.randn(20_000, 64)
    sizes = iter([20_000, 19_999, *(12_000 + torch.randperm(8000)).tolist()])

    def step():
        h = features[: (count := next(sizes))]
        graph = case.graph(torch.stack([torch.randperm(count), torch.arange(count)]), count)
        for layer in layers:
            h = case.call(layer, h, graph).relu()
        h.sum().backward()

    return growth(step, steps, warm_up=2)


def windows(nodes, steps, weighted, case=None):
    """Slices of one long list of edges, which lives on, so that none of them ever dies."""
    events, weights = torch.randint(nodes, (2, steps + 302)), torch.rand(steps + 302)
    x, starts = torch.randn(nodes, 1, requires_grad=True), iter(range(steps + 2))
    layer = case and case.layer().float()

    def step():
        window = slice(start := next(starts), start + 300)
        for _ in range(2):  # as two layers would
            weight = weights[window] if weighted else None
            if layer:
                layer(x, events[:, window], weight).sum().backward()
            else:
                graph = gcn_ext.Graph(events[:, window], weight, num_nodes=nodes)
                (graph.operator() @ x).sum().backward()

    return growth(step, steps, warm_up=2)


def forked(function, *args):
    """`function(*args)` in a copy of this process, which spares importing torch again."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            with open(writer, "w") as pipe:
                json.dump(function(*args), pipe)
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader) as pipe:
        result = pipe.read()
    os.waitpid(child, 0)
    return json.loads(result)


def measure():
    torch.set_num_threads(1)  # a pool of threads does not survive a fork
    torch.manual_seed(0)
    found = {}
    for case in KEPT:
        if INSTALLED.get(case.framework, True):
            case.layer()  # imports, once for all runs
            for learnable in False, True:
                found[f"{case.name} {learnable}"] = forked(kept_losses, case, learnable)
    for sizes in WINDOWS:
        found[str(sizes)] = forked(windows, *sizes)
    for framework in filter(INSTALLED.get, INSTALLED):
        found[framework] = forked(changing_sizes, framework)
    return found


def output_of(script):
    """The JSON that it prints last. It sees no GPU, so that it can fork."""
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, script], capture_output=True, env=environment)
    assert done.returncode == 0, done.stderr.decode()
    return json.loads(done.stdout.splitlines()[-1])


@functools.cache
def measured():
    return output_of(__file__)


@pytest.mark.parametrize("learnable", [False, True])
@pytest.mark.parametrize("case", [param(case) for case in KEPT])
def test_a_kept_loss_does_not_keep_its_graph(case, learnable):
    assert measured()[f"{case.name} {learnable}"] < 4  # the ids alone of ten graphs take 8


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=getattr(pytest.mark, n)) for n in INSTALLED]
)
def test_a_new_size_at_every_step(name):
    assert measured()[name] < 50


@pytest.mark.parametrize("sizes", WINDOWS, ids=str)
def test_42_windows_that_slide_over_one_list_of_edges(sizes):
    assert measured()[str(sizes)] < 100


@pytest.mark.parametrize("case", [param(case) for case in (*LAYERS, PRODUCT)])
def test_retain_graph_allows_another_backward_pass(case):
    layer, (x, edges, weight) = case.layer(), case.inputs()
    for given in None, weight.requires_grad_():
        loss = case.call(layer, x, edges, given).sin().sum()
        first, second, last = (
            torch.autograd.grad(loss, [x, weight], retain_graph=keep, materialize_grads=True)
            for keep in (True, True, False)
        )
        agree([*second, *last], [*first, *first])


if __name__ == "__main__":
    print(json.dumps(measure()))
