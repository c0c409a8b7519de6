"""The models, coarsening, and the layers' options."""

import copy

import pytest
import torch
import torch.nn.functional as F
from adapters import close, expected, parameters, same_function
from hypothesis import given
from hypothesis import strategies as st
from strategies import batches, graphs, joined, path, random_graph, star, undirected
from torch.nn.utils import parametrize

from gcn_ext import reference


def coarsen(adapter, x, edges, weight=None, sizes=None, pool="max"):
    """(x, edge_index, edge_weight, cluster) from either adapter."""
    x, weight = x.to(adapter.device), None if weight is None else weight.to(adapter.device)
    graph = adapter.graph(edges, len(x), sizes)
    if adapter.name == "dgl":
        smaller, x, weight, cluster = adapter.module.coarsen(graph, x, weight, pool=pool)
        return [t.cpu() for t in (x, torch.stack(smaller.edges()), weight, cluster)]
    batch = (
        None if sizes is None else torch.repeat_interleave(torch.tensor(sizes)).to(adapter.device)
    )
    found = adapter.module.coarsen(x, graph, weight, batch, pool=pool)
    return [t.cpu() for t in (*found[:3], found.cluster)]


@pytest.mark.parametrize("name", ["GCN", "ChebNet"])
@given(graphs())
def test_a_model_is_its_layers_with_relu_between(fused, name, graph):
    model = fused.ready(getattr(fused.module, name)(3, 4, 3, 2, 0.5, input_dropout=0.5)).eval()
    x = wanted = graph.features(3)
    for i, layer in enumerate(model.convs):
        wanted = expected(layer, wanted.relu() if i else wanted, *graph[1:])
    same_function(fused(model, x, *graph[1:]), wanted, [x, graph.weight, *model.parameters()])
    assert wanted.shape == (graph.n, 2)


@pytest.mark.parametrize("layout", [None, torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
def test_input_dropout(adapter, layout):
    options = {"variant": "self_loop", "weight_initializer": torch.nn.init.eye_}
    model = adapter.ready(adapter.module.GCN(20, 20, 1, input_dropout=0.75, **options))
    x = (torch.rand(200, 20) < 0.5).double()
    out = adapter(model, x if layout is None else x.to_sparse(layout=layout), path(1))
    assert set(out[x == 1].tolist()) == {0, 4}
    assert not out[x == 0].any()
    assert out[x == 1].mean().item() == pytest.approx(1, abs=0.15)


@given(graphs(), st.sampled_from(["max", "mean", "sum"]))
def test_coarsening_against_dense_matrices(adapter, graph, pool):
    x = graph.features(2)
    pooled, edges, weight, cluster = coarsen(adapter, x, *graph[1:], pool=pool)
    member = (cluster[:, None] == torch.arange(len(pooled))).double()
    a = reference.adjacency(*graph[1:], num_nodes=graph.n)
    merged = (member.T @ a @ member) * (1 - torch.eye(len(pooled)))
    close(reference.adjacency(edges, weight, num_nodes=len(pooled)), merged)
    assert edges.size(1) == merged.count_nonzero()

    linked, groups = (
        (a + a.T > 0).fill_diagonal_(False),
        [column.nonzero()[:, 0] for column in member.T],
    )
    assert all(len(g) == 1 or (len(g) == 2 and linked[g[0], g[1]]) for g in groups)
    alone = [int(g) for g in groups if len(g) == 1]
    assert not linked[alone][:, alone].any()  # the matching is maximal
    if groups:
        reduce = {"max": torch.amax, "mean": torch.mean, "sum": torch.sum}[pool]
        wanted = torch.stack([reduce(x[g], 0) for g in groups])
        same_function(pooled + weight.sum(), wanted + merged.sum(), [x, graph.weight])


@given(graphs(weighted=True))
def test_the_matching_takes_heavy_edges_first(adapter, graph):
    a = reference.adjacency(*graph[1:], num_nodes=graph.n).detach()
    left, first = (a + a.T).fill_diagonal_(0), torch.arange(graph.n)
    while left.any():
        pair = sorted(divmod(int(left.argmax()), graph.n))
        first[pair[1]], left[pair], left[:, pair] = pair[0], 0, 0
    cluster = coarsen(adapter, graph.features(1), *graph[1:])[3]
    assert torch.equal(cluster, first.unique(return_inverse=True)[1])


@pytest.mark.parametrize(
    ("edges", "weight", "most"),
    [
        (undirected(path(20_000)), None, 0.6),
        (path(20_000), torch.arange(1.0, 20_000), 0.6),
        (
            torch.randint(20_000, (2, 100_000), generator=torch.Generator().manual_seed(0)),
            None,
            0.56,
        ),
        (star(19_999), None, 19_999 / 20_000),
    ],
    ids=["ties", "rising weights", "random", "star"],
)
def test_coarsening_roughly_halves_and_repeats(adapter, edges, weight, most):
    first, second = (coarsen(adapter, torch.ones(20_000, 1), edges, weight) for _ in "12")
    assert 10_000 <= len(first[0]) <= most * 20_000
    assert all(map(torch.equal, first, second))


def test_ties_break_alike_anywhere_in_a_batch(adapter):
    edges, x = undirected(path(40)), torch.ones(40, 1)
    alone = coarsen(adapter, x, edges)[3]
    both = coarsen(adapter, x.repeat(2, 1), torch.cat([edges, edges + 40], 1), sizes=[40, 40])[3]
    assert torch.equal(both, torch.cat([alone, alone + alone.max() + 1]))


@given(batches(min_nodes=1), st.sampled_from(["mean", "max", "sum"]), st.integers(0, 3))
def test_a_graphs_class_does_not_depend_on_its_batch(fused, parts, readout, levels):
    model = fused.ready(
        fused.module.GraphClassifier(2, 5, 3, 4, pool_levels=levels, readout=readout)
    )
    whole, sizes = joined(parts)
    x = whole.features(2)
    alone = torch.cat([fused(model, h, *part[1:]) for part, h in zip(parts, x.split(sizes))])
    same_function(fused(model, x, *whole[1:], sizes), alone, list(model.parameters()))
    assert alone.shape == (len(parts), 4)


@pytest.mark.parametrize("readout", ["mean", "max", "sum"])
@given(graphs(min_nodes=1))
def test_the_classifier_step_by_step(adapter, readout, graph):
    model, x = (
        adapter.ready(adapter.module.GraphClassifier(2, 5, 2, 3, readout=readout)),
        graph.features(2),
    )
    hidden = expected(model.convs[0], x, *graph[1:]).relu()
    hidden = expected(model.convs[1], *coarsen(adapter, hidden, *graph[1:])[:3]).relu()
    summary = {"max": torch.amax, "mean": torch.mean, "sum": torch.sum}[readout](hidden, 0, True)
    wanted = F.linear(summary, model.lin.weight.cpu(), model.lin.bias.cpu())
    close(adapter(model, x, *graph[1:]), wanted)
    inputs = x.to(adapter.device), adapter.graph(graph.edge_index, graph.n)
    weight = None if graph.weight is None else graph.weight.to(adapter.device)
    close(
        model.predict_proba(*inputs[:: 1 if adapter.name == "pyg" else -1], weight),
        wanted.softmax(1),
    )


LAYERS = {
    "gcn": lambda a, **o: getattr(a.module, "GCNConv" if a.name == "pyg" else "GraphConv")(
        3, 5, variant="sym", **o
    ),
    "cheb": lambda a, **o: a.module.ChebConv(3, 5, 2, variant="laplacian_sym", **o),
    "temporal": lambda a, **o: a.module.TemporalChebConv(3, 5, 2, **{"bias": True} | o),
}


@pytest.mark.parametrize("kind", LAYERS)
class TestOptions:
    def inputs(self, kind):
        x = torch.randn((2, 12, 3, 2) if kind == "temporal" else (12, 3), dtype=torch.float64)
        return x, random_graph().edge_index

    def test_initialisers_see_out_by_in_and_run_again_on_reset(self, adapter, kind):
        pattern = torch.arange(15.0).view(5, 3)
        layer = LAYERS[kind](
            adapter,
            weight_initializer=lambda w: w.copy_(pattern),
            bias_initializer=torch.nn.init.ones_,
        )
        for _ in range(2):
            weights, bias = parameters(layer)
            assert (weights == pattern.T).all()
            assert (bias == 1).all()
            for parameter in layer.parameters():
                parameter.data.zero_()
            layer.reset_parameters()

    def test_an_activation_module_is_applied_and_trained(self, adapter, kind):
        layer, inputs = (
            adapter.ready(LAYERS[kind](adapter, activation=torch.nn.PReLU(), bias=False)),
            self.inputs(kind),
        )
        plain = adapter.ready(LAYERS[kind](adapter, activation=None, bias=False))
        extra = plain.load_state_dict(layer.state_dict(), strict=False).unexpected_keys
        close(adapter(layer, *inputs), F.leaky_relu(adapter(plain, *inputs), 0.25))
        assert len(extra) == 1
        assert parameters(layer)[1] is None

    def test_penalties_and_constraints_work_and_survive_a_checkpoint(self, adapter, kind):
        def build():
            layer, activity = adapter.ready(LAYERS[kind](adapter)), []
            layer.register_forward_hook(lambda _, inputs, out: activity.append(out.square().mean()))
            optimiser = torch.optim.SGD(layer.parameters(), 0.1, momentum=0.9, weight_decay=0.1)
            optimiser.register_step_post_hook(
                lambda *_: [p.data.clamp_(min=0) for p in layer.parameters()]
            )

            def step():
                optimiser.zero_grad()
                (adapter(layer, *inputs).mean() + activity.pop().cpu()).backward()
                optimiser.step()
                assert all((p >= 0).all() for p in layer.parameters())

            return layer, optimiser, step

        inputs = self.inputs(kind)
        first, second = build(), build()
        first[2]()
        for saved, loading in zip(first[:2], second):
            loading.load_state_dict(copy.deepcopy(saved.state_dict()))
        first[2](), second[2]()
        torch.testing.assert_close(first[0].state_dict(), second[0].state_dict())

    def test_parametrised_weights(self, adapter, kind):
        layer, inputs = adapter.ready(LAYERS[kind](adapter)), self.inputs(kind)
        squashed = copy.deepcopy(layer)
        for module, other in zip(list(layer.modules()), squashed.modules()):
            if hasattr(module, "weight"):
                other.weight.data.tanh_()
                parametrize.register_parametrization(module, "weight", torch.nn.Tanh())
        close(adapter(layer, *inputs), adapter(squashed, *inputs))


def test_a_model_resets_every_parameter(adapter):
    model = adapter.module.GraphClassifier(2, 3, 2, 2)
    for parameter in model.parameters():
        parameter.data.fill_(7)
    model.reset_parameters()
    assert not any((p == 7).any() for p in model.parameters())
