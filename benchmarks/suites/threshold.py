"""Both sides of `GPU_FUSES_FROM`, with the choices that a GPU makes, in a training step.

Each row gives the times of one converted layer below the threshold, where it goes per edge, and
above it, where it is fused. The threshold belongs where fusing starts to win on fresh graphs.
A graph that keeps coming is fused from an eighth of it. DGL's layers fuse from a sixty-fourth, as
their built-ins make no messages.
"""

import itertools
import math
from functools import partial
from unittest import mock

import torch

import gcn_ext
from harness import report, timing
from harness.contenders import BUILTINS
from suites import search
from suites.programs import converted

SECONDS = 0.5
BASELINES = (report.REPLACED,)
WIDTH, DEGREE = 64, 16
POWERS = 18, 20, 22, 23, 24, 25, 26, 28  # of two, in edges times features
LARGEST_ON_CPU = 20  # larger rows take a CPU minutes, and tell nothing of a GPU
SIDES = {"gcn_ext per edge": math.inf, "gcn_ext fused": 0}


def _with_threshold(value, make):
    step = make()

    def run(*inputs):
        with mock.patch.object(gcn_ext.runtime.mode, "GPU_FUSES_FROM", value):
            return step(*inputs)

    return run


def race(framework, kind, power, fresh, setting):
    edges = 2**power // WIDTH
    index = setting.put(torch.randint(nodes := edges // DEGREE, (2, edges)))
    x = setting.put(torch.randn(nodes, WIDTH)).requires_grad_()
    layer = search.build(framework, kind, WIDTH, WIDTH).to(setting.device, setting.dtype)

    def step(layer):
        found = (search.new_graph(framework, index.roll(i, 1), nodes) for i in itertools.count())
        graphs = found if fresh else itertools.repeat(next(found))
        sources = [x, *layer.parameters()]
        return timing.passes(lambda: search.call(layer, next(graphs), x), sources)

    ours, twin = f"gcn_ext.{framework.lower()}", partial(step, converted(layer)[0])
    makers = {ours: twin, BUILTINS[ours]: partial(step, layer)}
    makers |= {name: partial(_with_threshold, value, twin) for name, value in SIDES.items()}
    with gcn_ext.use_kernel("gpu"):
        times = timing.race(timing.checked(makers, setting), setting, rounds=3)
    return report.Result(times, {f"{name[8:]} (ms)": report.ms(times.pop(name)) for name in SIDES})


def _name(framework, kind, power, fresh):
    return f"{framework} {kind}, 2^{power}, {'a fresh graph' if fresh else 'the same graph'}"


KINDS = ("PyG", "GCN"), ("PyG", "SAGEConv"), ("PyG", "GATConv with 4 heads"), ("DGL", "GCN")
ROWS = [(*kind, power, fresh) for kind in KINDS for fresh in (True, False) for power in POWERS]


def rows(setting):
    for row in ROWS:
        is_quick = setting.device.type != "cpu" or row[2] <= LARGEST_ON_CPU
        if is_quick and (setting.dgl or row[0] == "PyG"):
            yield _name(*row), partial(race, *row)
