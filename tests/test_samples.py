"""Weights per sample: each sample equals its own call."""

import itertools
import os
import zlib

import pytest
import torch
from adapters import Adapter, close, same_function
from strategies import LAPLACIANS, VARIANTS, joined, random_graph

import gcn_ext
from gcn_ext import Graph, reference
from gcn_ext.measure import peak_bytes

B = 3  # also the stacks, the time steps and the features, so that a wrong broadcast fits
SHARED = {
    "ChebConv": ((B, 2, 3), {}),
    "ChebIIConv": ((3,), {}),
    "TemporalChebConv": ((B, 4, 3), {"bias": True}),
    "GCN": ((B, 4, 2, 2), {}),
    "ChebNet": ((B, 4, 2, 2), {"K": 2}),
    "ChebNetII": ((B, 4, 2, 2), {"K": 3}),
    "GraphClassifier": ((B, 4, 2, 2), {}),
}
LAYERS = {
    "pyg": SHARED
    | {
        "GCNConv": ((B, 2), {}),
        "SGConv": ((B, 2, 2), {}),
        "SSGConv": ((B, 4, 0.2, 2), {}),
        "APPNP": ((2, 0.2), {}),
        "TAGConv": ((B, 2, 2), {}),
        "GCN2Conv": ((B, 0.2, 0.5, 1), {}),
        "LGConv": ((), {}),
        "ARMAConv": ((B, 2), {"num_stacks": B, "num_layers": 2}),
        "MixHopConv": ((B, 2), {}),
    },
    "dgl": SHARED
    | {
        "GraphConv": ((B, 2), {}),
        "SGConv": ((B, 2, 2), {}),
        "APPNPConv": ((2, 0.2), {}),
        "TAGConv": ((B, 2, 2), {}),
        "GCN2Conv": ((B, 1), {}),
    },
}


def build(adapter, name, **options):
    args, fixed = LAYERS[adapter.name][name]
    layer = getattr(adapter.module, name)(*args, **fixed, **options)
    for parameter in layer.parameters():
        torch.nn.init.uniform_(parameter, -0.5 if parameter.ndim > 1 else 0.2, 1)
    for module in layer.modules():
        if hasattr(module, "set_allow_zero_in_degree"):
            module.set_allow_zero_in_degree(True)
    return adapter.ready(layer)


def every_layer(adapter):
    """Each layer with one variant or none, in turns. The deep profile takes every pair."""
    turn = zlib.crc32(os.environ["PYTEST_CURRENT_TEST"].encode())  # so that tests differ
    for i, name in enumerate(LAYERS[adapter.name]):
        variants = LAPLACIANS if "Cheb" in name else VARIANTS
        if "II" not in name and "Temporal" not in name:
            variants = [None, *variants]
        if os.environ.get("HYPOTHESIS_PROFILE") != "deep":
            variants = [variants[(turn + i) % len(variants)]]
        for variant in variants:
            yield build(adapter, name, variant=variant)


def run(adapter, layer, x, graph, weight=None, **options):
    """Call any layer with the batch first in `x`, `weight` and the result, as PyG has it."""
    name, x = type(layer).__name__, x.to(adapter.device)
    second = adapter.name == "dgl" and x.ndim == 3
    if isinstance(graph, Graph):
        graph = graph.to(adapter.device)
    if weight is not None:
        weight = weight.to(adapter.device)
        weight = weight.T[..., None] if adapter.name == "dgl" and weight.ndim == 2 else weight
    if name == "TemporalChebConv":
        steps = torch.stack([x, x.cos(), -x], -1).view(-1, *x.shape[-2:], B)
        out = adapter.call(layer, steps, graph, weight)
        return out if x.ndim == 3 else out[0]
    h = x.transpose(0, 1) if second else x
    with adapter.context():
        if name == "GCN2Conv":
            inputs = (h, h.cos(), graph) if adapter.name == "pyg" else (graph, h, h.cos())
            out = layer(*inputs, weight)
        elif adapter.name == "dgl" and name == "ChebNetII":
            out = layer(graph, h, weight)
        else:
            out = adapter.call(layer, h, graph, weight, **options)
    if name == "GraphClassifier":
        return out if x.ndim == 3 else out.squeeze(0)
    return out.transpose(0, 1) if second else out


def same_to_second_order(actual, wanted, inputs, second=True):
    inputs = [t for t in inputs if t.requires_grad]
    close(actual, wanted)
    seed, slopes = torch.randn(wanted.shape), []
    for out in actual, wanted:
        loss = (out.cpu() * seed).sin().sum()
        found = torch.autograd.grad(loss, inputs, create_graph=True, allow_unused=True)
        found = [0 * t if g is None else g for g, t in zip(found, inputs)]
        slopes.append(torch.cat([g.flatten().cpu() for g in found]))
    same_function(*slopes, inputs) if second else close(*slopes)


def batch_of(n=7, edges=20, learnable=False, size=B):
    """Features, edges with loops and duplicates, and weights. In one sample, a degree is zero."""
    edge_index = random_graph(n, edges).edge_index
    edge_index[:, -3:] = torch.tensor([[1, 1, 2], [1, 1, 3]])
    weight = (0.2 + torch.rand(size, edges, dtype=torch.float64)) * torch.arange(1, size + 1)[
        :, None
    ]
    weight[-1, edge_index[1] == 0] = 0
    x = torch.randn(size, n, B, dtype=torch.float64, requires_grad=True)
    return x, edge_index, weight.requires_grad_(learnable)


def is_exact(layer):
    return getattr(layer, "lambda_max", None) == "exact"


def test_the_table_holds_every_layer_and_model(adapter):
    assert set(LAYERS[adapter.name]) == set(adapter.module.__all__) - {"coarsen"}


@pytest.mark.parametrize("learnable", [False, True])
def test_every_layer_equals_a_loop_over_the_samples(every_route, learnable):
    adapter, (x, edge_index, weight) = every_route, batch_of(learnable=learnable)
    graph = adapter.graph(edge_index, 7)
    for layer in every_layer(adapter):
        wanted = torch.stack([run(adapter, layer, h, graph, w) for h, w in zip(x, weight)])
        actual, second = run(adapter, layer, x, graph, weight), not (learnable and is_exact(layer))
        same_to_second_order(actual, wanted, [x, weight, *layer.parameters()], second)


@pytest.mark.parametrize("route", ["auto", "framework", "per_edge"])
@pytest.mark.parametrize("learnable", [False, True])
@pytest.mark.parametrize("edges", [20, 40], ids=["sparse", "nearly complete"])
def test_operators_equal_the_reference_of_each_sample(route, learnable, edges, device):
    x, edge_index, weight = batch_of(7, edges, learnable)
    graph, h = Graph(edge_index, weight, num_nodes=7).to(device), x.to(device)
    c = torch.randn(3, B, dtype=torch.float64, requires_grad=True)
    for variant in VARIANTS:
        M = graph.operator(variant)
        A = torch.stack(
            [reference.matrix(edge_index, w, num_nodes=7, variant=variant) for w in weight]
        )
        assert M.shape == (B, 7, 7)
        with gcn_ext.use_kernel(route):
            actual = [M.to_dense(), M @ h, M.T @ h, M @ h[0], M @ h[0, :, 0], M @ h[:, None]]
            actual.append(gcn_ext.polynomial(M, h, c))
        wanted = [A, A @ x, A.mT @ x, A @ x[0], A @ x[0, :, 0], A @ x[:, None]]
        wanted.append(c[0] * x + c[1] * (A @ x) + c[2] * (2 * A @ A @ x - x))
        assert [t.shape for t in actual] == [t.shape for t in wanted]
        pair = (torch.cat([t.flatten() for t in ts]) for ts in (actual, wanted))
        same_to_second_order(*pair, [x, weight, c])


@pytest.mark.parametrize("variant", [None, *LAPLACIANS])
@pytest.mark.parametrize("sizes", [None, [4, 5, 6]], ids=["one graph", "as many graphs as samples"])
def test_each_sample_has_its_own_lambda(adapter, variant, sizes):
    (n, edge_index, _), _ = joined([random_graph(n, 3 * n) for n in sizes or [7]])
    x = torch.randn(B, n, B, dtype=torch.float64, requires_grad=True)
    weight = (0.2 + torch.rand(B, edge_index.size(1), dtype=torch.float64)).requires_grad_()
    layer, graph = build(adapter, "ChebConv", variant=variant), adapter.graph(edge_index, n, sizes)
    options = {}
    if sizes and adapter.name == "pyg":
        options["batch"] = torch.repeat_interleave(torch.tensor(sizes, device=adapter.device))
    several = torch.tensor([2.5, 3, 4], dtype=torch.float64, requires_grad=True)
    for value in None, 3, several[0], "exact", several, several.tolist():
        # Several numbers are those of the graphs if there are several, or else of the samples.
        each = value if not sizes and (value is several or isinstance(value, list)) else [value] * B
        wanted = [
            run(adapter, layer, h, graph, w, lambda_max=own, **options)
            for h, w, own in zip(x, weight, each)
        ]
        actual = run(adapter, layer, x, graph, weight, lambda_max=value, **options)
        same_function(actual, torch.stack(wanted), [x, weight, several])


def test_lambda_max_and_degree_have_a_row_for_each_sample():
    _, edge_index, weight = batch_of(learnable=True)
    for function, variant in itertools.product([gcn_ext.lambda_max, gcn_ext.degree], LAPLACIANS):
        wanted = torch.stack([function(edge_index, w, variant=variant) for w in weight])
        same_function(function(edge_index, weight, variant=variant), wanted, [weight])


def test_lambda_max_of_samples_in_a_batch_goes_back_into_a_layer(adapter):
    (n, edge_index, _), sizes = joined([random_graph(n, 3 * n) for n in (4, 5)])
    x, weight = torch.randn(B, n, B).double(), 0.2 + torch.rand(B, edge_index.size(1)).double()
    batch = torch.repeat_interleave(torch.tensor(sizes))
    graph, layer = (
        Graph(edge_index, weight, batch=batch),
        build(adapter, "ChebConv", variant="laplacian_sym"),
    )
    known = gcn_ext.lambda_max(edge_index, weight, batch=batch)
    wanted = run(adapter, layer, x, graph, lambda_max="exact")
    close(run(adapter, layer, x, graph, lambda_max=known), wanted)


@pytest.mark.parametrize("learnable", [False, True])
def test_a_graph_holds_the_samples_or_takes_them_beside_it(adapter, learnable):
    x, edge_index, weight = batch_of(learnable=learnable)
    own, layer = adapter.graph(edge_index, 7), build(adapter, "ChebConv")
    forms = [(Graph(edge_index, weight), None), (Graph(edge_index), weight)]
    if adapter.name == "dgl":
        forms.append((Graph.from_dgl(own, weight.T[..., None].to(adapter.device)), None))
    for form in forms:
        same_function(
            run(adapter, layer, x, *form), run(adapter, layer, x, own, weight), [x, weight]
        )


def test_batches_of_other_sizes_follow_each_other(fused):
    x, edge_index, weight = batch_of(size=4)
    graph, layer = fused.graph(edge_index, 7), build(fused, "GCN")
    for size in 4, 2, 1, 0, 4:
        weight[0] += 1
        wanted = torch.stack([run(fused, layer, h, graph, w) for h, w in zip(x, weight)])
        close(run(fused, layer, x[:size], graph, weight[:size]), wanted[:size])


@pytest.mark.parametrize("edges", [2**16 - 1001, 2**16 + 1])  # the loops count too
@pytest.mark.parametrize("learnable", [False, True])
def test_large_samples_equal_their_own_calls(fused, edges, learnable):
    x, edge_index, weight = batch_of(1000, edges, learnable, size=2)
    graph, layer = fused.graph(edge_index, 1000), fused.gcn(B, B, variant="sym")
    wanted = torch.stack([run(fused, layer, h, graph, w) for h, w in zip(x, weight)])
    same_to_second_order(run(fused, layer, x, graph, weight), wanted, [x, weight])


@pytest.mark.parametrize(("edges", "learnable"), [(20_000, True), (70_000, False)])
def test_no_tensor_has_features_for_each_edge(fused, edges, learnable, monkeypatch):
    monkeypatch.setattr("gcn_ext.runtime.mode.GPU_FUSES_FROM", 0)
    width, graph = 128, fused.graph(torch.randint(400, (2, edges)), 400)
    x, weight = torch.randn(2, 400, width, requires_grad=True), torch.rand(2, edges)
    layer = fused.gcn(width, width, torch.float32, variant="sym")
    weight.requires_grad_(learnable)
    peak = peak_bytes(
        lambda: run(fused, layer, x, graph, weight).sum().backward(), torch.device(fused.device)
    )
    assert peak < 4 * edges * width  # the messages of just one sample


def test_a_wrong_number_of_samples_is_refused(adapter):
    x, edge_index, weight = batch_of()
    graph = adapter.graph(edge_index, 7)
    for layer in every_layer(adapter):
        with pytest.raises(ValueError, match=r"edge_weight.*\[2\] samples"):
            run(adapter, layer, x, graph, weight[:2])


@pytest.mark.parametrize(("bad", "message"), [(torch.nan, "finite"), (-99, "node 4 a negative")])
def test_a_bad_weight_in_one_sample_is_refused(adapter, bad, message):
    x, edge_index, weight = batch_of()
    weight[1, 4] = bad
    with pytest.raises(ValueError, match=message):
        run(adapter, build(adapter, "GCN"), x, adapter.graph(edge_index, 7), weight)


@pytest.mark.pyg
def test_a_hook_sees_and_changes_the_messages_of_each_sample():
    adapter, (x, edge_index, weight) = Adapter("pyg"), batch_of(learnable=True)
    layer = adapter.gcn(B, 2, variant="sym")
    hook = layer.register_message_forward_hook(lambda _, __, messages: messages.tanh())
    wanted = torch.stack([layer(h, edge_index, w) for h, w in zip(x, weight)])
    same_function(layer(x, edge_index, weight), wanted, [x, weight])
    hook.remove()
    assert not torch.allclose(wanted, layer(x, edge_index, weight))


HEADS = [((4, 16), (4, 1)), ((16,), (16,)), ((4, 16), (4, 16)), ((4, 16), (1, 16))]


def twins(device, norm="both", dtype=torch.float64):
    from dgl.nn import GraphConv

    ours, builtin = gcn_ext.dgl.GraphConv(16, 16, norm), GraphConv(16, 16, norm)
    ours.load_state_dict(builtin.state_dict())
    return ours.to(device, dtype), builtin.to(device, dtype)


@pytest.mark.dgl
@pytest.mark.parametrize("route", ["auto", "framework", "per_edge"])
@pytest.mark.parametrize(("features", "weights"), HEADS, ids=str)
def test_weights_per_head_or_feature_equal_the_builtin(route, features, weights, device):
    graph = Adapter("dgl", device).graph(random_graph().edge_index, 12)
    x = torch.randn(12, *features, dtype=torch.float64, device=device, requires_grad=True)
    for norm, learnable in itertools.product(["both", "right", "left", "none"], [False, True]):
        weight = torch.randn(40, *weights, dtype=x.dtype, device=device, requires_grad=learnable)
        ours, builtin = twins(device, norm)
        with gcn_ext.use_kernel(route):
            actual = ours(graph, x, edge_weight=weight)
        same_function(actual, builtin(graph, x, edge_weight=weight), [x, weight])


@pytest.mark.dgl
@pytest.mark.parametrize(
    ("features", "weights", "learnable"), [(*HEADS[0], True), (*HEADS[1], False)], ids=str
)
def test_weights_per_head_or_feature_make_no_messages(
    features, weights, learnable, device, monkeypatch
):
    monkeypatch.setattr("gcn_ext.runtime.mode.GPU_FUSES_FROM", 0)
    graph = Adapter("dgl", device).graph(random_graph(1000, 90_000).edge_index, 1000)
    x = torch.randn(1000, *features, device=device, requires_grad=True)
    weight = torch.rand(90_000, *weights, device=device, requires_grad=learnable)
    layer, _ = twins(device, dtype=torch.float32)

    def step():
        layer(graph, x, edge_weight=weight).sum().backward()

    step()
    messages, gradient = 90_000 * x[0].nbytes, learnable * weight.nbytes
    assert peak_bytes(step, x.device) < gradient + messages / 2
