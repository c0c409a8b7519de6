"""Whole models on the built-in layers, each beside its own copy after `gcn_ext.convert`.

A step includes the loss, the optimiser and any negative sampling. Batches are collated and moved to
the device outside the time. Each is made of new tensors or a new DGL graph and is used once, so
neither side can reuse what it prepared for a batch. The share is the part of the built-in's step
that its graph layers take, forward and backward, as `gcn_ext.compare` times them. The first step,
on a new graph, is timed once.
"""

import copy
import itertools
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch_geometric.data import Batch
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import negative_sampling, to_torch_csr_tensor, to_undirected

import gcn_ext
from gcn_ext import measure
from harness import data, graphs, report, timing
from harness.contenders import BUILTINS, dgl, needs_dgl
from suites import models

SECONDS = 1
BASELINES = (report.REPLACED,)
WITH_DROPOUT = "gcn_ext with its dropout"
QUICK = (
    "GCN on Cora, input dropout, PyG",
    "GCN on Cora, PyG",
    "GCN on MUTAG batches, PyG",
    "Chebyshev on PROTEINS batches, PyG",
    "GCN on PROTEINS batches, DGL",
    "inference on one molecule, PyG",
    "APPNP on Cora, PyG",
    "recurrent Chebyshev cell on los_loop, PyG",
)


class Program(NamedTuple):
    model: torch.nn.Module
    run: Callable  # (model, *batch) -> the output and the loss
    batches: Callable | None = None  # () -> an endless iterator, the same at every call
    adam: dict | None = None  # the optimiser's options, or None in inference


def _cora(setting):
    cora = data.cora()
    return map(setting.put, (F.normalize(cora.x, p=1), cora.edge_index, cora.y, cora.train_mask))


def _nodes(setting, model, prepare=lambda index, x: index):
    x, index, y, train = _cora(setting)
    graph = prepare(index, x)

    def run(model):
        out = model(x, graph)
        return out, F.cross_entropy(out[train], y[train])

    return Program(model, run, adam={"lr": 0.01, "weight_decay": 5e-4})


def two_layers(layer, input_dropout, setting):
    return _nodes(setting, models.TwoLayers(layer, (1433, 16, 7), 0.5, input_dropout))


def appnp(setting):
    return _nodes(setting, models.APPNP(1433, 7, pyg.APPNP(10, 0.1)))


def dgl_appnp(setting):
    model = models.DGLAPPNP(1433, 7, dgl.nn.APPNPConv(10, 0.1, edge_drop=0.5))
    return _nodes(setting, model, lambda index, _: dgl.graph(tuple(index)).int().add_self_loop())


def gcnii(setting):
    def matrix(index, x):
        return to_torch_csr_tensor(*gcn_norm(index, num_nodes=len(x), dtype=x.dtype), len(x))

    return _nodes(setting, models.GCNII(1433, 7), matrix)


def link_prediction(setting):
    x, index, *_ = _cora(setting)
    pairs = index[:, index[0] < index[1]]
    known = pairs[:, torch.randperm(pairs.size(1))[: int(0.85 * pairs.size(1))]]
    index, count = to_undirected(known), known.size(1)

    def run(model):
        z = model(x, index)
        src, dst = torch.cat([known, negative_sampling(index, len(x), count)], 1)
        out = (z[src] * z[dst]).sum(-1)
        labels = torch.cat([out.new_ones(count), out.new_zeros(len(out) - count)])
        return out, F.binary_cross_entropy_with_logits(out, labels)

    return Program(models.TwoLayers(pyg.GCNConv, (1433, 128, 64)), run, adam={"lr": 0.01})


def _shuffled(items, size):
    generator = data.seeded()
    while True:
        for chosen in torch.randperm(len(items), generator=generator).split(size):
            if len(chosen) == size:
                yield [items[i] for i in chosen.tolist()]


def _classify(model, batch, y):
    out = model(batch)
    return out, F.cross_entropy(out, y)


def pyg_graphs(name, width, chebyshev, setting, size=32):
    found = data.collection(name)

    def batches():
        for chosen in _shuffled(found, size):
            batch = Batch.from_data_list(chosen).apply(setting.put)
            yield batch, batch.y

    model = models.PyGClassifier(found[0].num_features, width, chebyshev)
    return Program(model, _classify, batches, {"lr": 0.01})


def dgl_graphs(name, width, chebyshev, setting):
    found = []
    for item in data.collection(name):
        graph = dgl.graph(tuple(item.edge_index), num_nodes=item.num_nodes)
        graph.ndata["x"] = item.x.to(setting.dtype)
        found.append((graph if chebyshev else graph.add_self_loop(), item.y))

    def batches():
        for chosen in _shuffled(found, 32):
            members, y = zip(*chosen)
            yield dgl.batch(members).to(setting.device), setting.put(torch.cat(y))

    model = models.DGLClassifier(item.num_features, width, chebyshev)
    return Program(model, _classify, batches, {"lr": 0.01})


def molecule(setting):
    program = pyg_graphs("MUTAG", 32, False, setting, size=1)
    return program._replace(run=lambda model, batch, _: (model(batch), None), adam=None)


def light_gcn(setting, users=943, items=1682, ratings=100_000, size=8192):
    """On generated ratings, of the size of MovieLens 100K."""
    drawn = torch.randperm(users * items)[:ratings]
    liked = setting.put(torch.stack([drawn // items, users + drawn % items]))
    index = to_undirected(liked)

    def batches():
        generator = data.seeded()
        while True:
            yield (liked[:, torch.randperm(ratings, generator=generator)[:size]],)

    def run(model, positive):
        others = torch.randint(users, users + items, (size,), device=setting.device)
        pairs = torch.cat([positive, torch.stack([positive[0], others])], 1)
        out = model(index, pairs)
        return out, model.recommendation_loss(*out.chunk(2), node_id=pairs.unique())

    return Program(pyg.LightGCN(users + items, 64, 2), run, batches, {"lr": 0.001})


def recurrent(setting, history=12):
    """One window of readings at a step, over a graph that stays."""
    roads, speeds = graphs.los_loop().to(setting.device, setting.dtype), data.speeds()
    speeds = setting.put((speeds - speeds.mean()) / speeds.std()).unsqueeze(-1)

    def batches():
        for end in itertools.cycle(range(history, len(speeds))):
            yield speeds[end - history : end].clone(), speeds[end].clone()

    def run(model, readings, future):
        out = model(readings, roads.index, roads.weight)
        return out, F.mse_loss(out, future)

    return Program(models.ChebGRU(), run, batches, {"lr": 0.01})


PROGRAMS = {
    "GCN on Cora, input dropout, PyG": partial(two_layers, pyg.GCNConv, 0.5),
    "GCN on Cora, PyG": partial(two_layers, pyg.GCNConv, 0.0),
    "link prediction on Cora, PyG": link_prediction,
    **{
        f"{kind} on {name} batches, {framework}": partial(build, name, width, kind != "GCN")
        for framework, build in (("PyG", pyg_graphs), ("DGL", dgl_graphs))
        for name, width in (("MUTAG", 32), ("PROTEINS", 64))
        for kind in ("GCN", "Chebyshev")
    },
    "inference on one molecule, PyG": molecule,
    "APPNP on Cora, PyG": appnp,
    "APPNP on Cora, DGL": dgl_appnp,
    "TAGCN on Cora, PyG": partial(two_layers, pyg.TAGConv, 0.0),
    "GCNII of 64 layers on Cora, PyG": gcnii,
    "LightGCN on 100,000 generated ratings, PyG": light_gcn,
    "recurrent Chebyshev cell on los_loop, PyG": recurrent,
}


def _step(program, model, training=False):
    """Without `training`, the first step has no dropout, so that outputs can be compared."""
    optimiser = program.adam and torch.optim.Adam(model.parameters(), **program.adam)
    model.train(training and bool(optimiser))

    def infer(*batch):
        with torch.no_grad():
            return program.run(model, *batch)[0]

    def train(*batch):
        optimiser.zero_grad()
        out, loss = program.run(model, *batch)
        loss.backward()
        optimiser.step()
        if not model.training:
            model.train()
        return out

    step = train if optimiser else infer
    return timing.Fed(step, program.batches()) if program.batches else step


class _WithLoss(torch.nn.Module):
    def __init__(self, program):
        super().__init__()
        self.model, self.run = copy.deepcopy(program.model), program.run
        self.requires_grad_(bool(program.adam)).train(bool(program.adam))

    def forward(self, *batch):
        out, loss = self.run(self.model, *batch)
        return out if loss is None else loss


def _compared(program):
    batch = next(program.batches()) if program.batches else ()
    return gcn_ext.compare(_WithLoss(program), *batch)


def converted(model):
    """A converted copy, and a cell that says how many of its graph layers `convert` took."""
    twin = copy.deepcopy(model)
    kinds = {
        layer: type(layer)
        for layer in twin.modules()
        if isinstance(layer, pyg.MessagePassing) or "dgl.nn.pytorch.conv" in type(layer).__module__
    }
    gcn_ext.convert(twin)
    taken = sum(type(layer) is not kind for layer, kind in kinds.items())
    return twin, {"layers converted": f"{taken} of {len(kinds)}"}


def race(build, ours, setting, peaks=False):
    program, builtin = build(setting), BUILTINS[ours]
    model = program.model.to(setting.device, setting.dtype)
    twin, notes = converted(model)
    makers = {ours: partial(_step, program, twin), builtin: partial(_step, program, model)}
    if any(type(module) is torch.nn.Dropout and module.p for module in model.modules()):
        fastest = gcn_ext.convert(copy.deepcopy(model), dropout=True)
        makers[WITH_DROPOUT] = partial(_step, program, fastest)
    steps = timing.checked(makers, setting, warm=2)
    times = timing.race(steps, setting, rounds=5)
    if WITH_DROPOUT in times:
        notes["with `dropout=True`"] = f"{times[builtin] / times.pop(WITH_DROPOUT):.2f}x"
    found = _compared(program)
    part = min(found.share * found.builtin_seconds / times[builtin], 1)
    notes["layers converted"] = f"{len(found.layers)} of {notes['layers converted'].split()[-1]}"
    if peaks:
        sizes = [measure.peak_bytes(steps[name], setting.device) for name in (ours, builtin)]
        notes["peak, converted / built-in (MB)"] = " / ".join(f"{n / 1e6:.1f}" for n in sizes)
    first = {}
    for name, trained in (ours, twin), (builtin, model):
        first[name] = timing.once(_step(build(setting), trained, training=True), setting)
    notes["first step, converted / built-in (ms)"] = report.pair(first, ours, builtin)
    return report.Result(times, {"graph layers' share": f"{part:.0%}", **notes})


def rows(setting):
    for name, build in PROGRAMS.items():
        if setting.dgl or not needs_dgl(name):
            ours = "gcn_ext.dgl" if needs_dgl(name) else "gcn_ext.pyg"
            yield name, partial(race, build, ours)
