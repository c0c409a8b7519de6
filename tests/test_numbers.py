"""Extreme but legal numbers, and sizes at which other code takes over."""

import gc
import importlib
from unittest import mock

import pytest
import torch
from adapters import close, expected, parameters, same_function
from strategies import LAPLACIANS, VARIANTS, random_graph, star, undirected
from torch.utils.checkpoint import checkpoint

import gcn_ext
from gcn_ext import measure
from gcn_ext.graph import cache
from gcn_ext.kernels import buffers
from gcn_ext.kernels.dense import large
from gcn_ext.kernels.dense import linear as dense
from gcn_ext.operator import bound
from gcn_ext.runtime.mode import find_mode

HALVES = [torch.float16, torch.bfloat16]


@pytest.fixture(autouse=True)
def two_threads():
    """The kernels split large inputs between threads, which the other files' workers lack."""
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def linear(x, weight, bias=None):
    return bound.linear(x, weight, bias, find_mode(x.device))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("width", [1, 2])
@pytest.mark.parametrize(("variant", "hub"), [("rw", 1), ("sum", 100_000), ("sym", 223.6)])
def test_a_hub_in_half_precision(every_route, dtype, width, variant, hub):
    """The hub's degree is past float16's range, and its sum past what either type can count to."""
    layer = every_route.gcn(
        2, width, dtype, variant=variant, bias=False, weight_initializer=lambda w: w.fill_(2**-5)
    )
    x = torch.ones(100_001, 2, dtype=dtype, requires_grad=True)
    out = every_route(layer, x, star(100_000))
    assert out.dtype == dtype
    assert out[0, 0].item() == pytest.approx(hub / 16, rel=1e-2)
    if variant == "rw":  # the hub is half of each leaf's mean
        (out[1:] * 2**-4).sum(dtype=torch.float32).backward()
        assert x.grad[0, 0].item() == pytest.approx(width * 50_000 * 2**-9, rel=1e-2)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("width", [2, 3, 4])
@pytest.mark.parametrize("how", ["cast", "autocast", "autocast on half features"])
def test_half_precision_chebyshev(every_route, dtype, width, how):
    if how != "cast" and torch.__version__ < "2.3" and dtype == torch.float16:
        pytest.skip("this torch has no float16 autocast on the CPU")
    layer = every_route.cheb(
        3, width, 6, dtype if how == "cast" else torch.float32, variant="laplacian_sym"
    )
    graph = random_graph()
    x = torch.randn(12, 3, dtype=torch.float32 if how == "autocast" else dtype, requires_grad=True)
    edges, weight = undirected(graph.edge_index), graph.weight.repeat(2).requires_grad_()
    with torch.autocast(every_route.device, dtype, enabled=how != "cast"):
        out = every_route(layer, x, edges, weight)
    assert out.dtype == x.dtype
    same_function(out, expected(layer, x, edges, weight), [x, weight, *layer.parameters()], 4e-2)


@pytest.mark.skipif(torch.__version__ < "2.3", reason="no float16 autocast on the CPU")
@pytest.mark.parametrize("k", [0, 2])
@pytest.mark.parametrize("width", [1, 2])
def test_float16_autocast_does_not_overflow_on_sums(every_route, k, width):
    options = {"variant": "laplacian", "weight_initializer": lambda w: w.fill_(2**-10)}
    if k:
        layer = every_route.cheb(1, width, k, torch.float32, lambda_max=2, **options)
    else:
        layer = every_route.gcn(1, width, torch.float32, **options)
    x, edges = torch.tensor([[100.0], [0]]), torch.tensor([[0], [1]]).repeat(1, 1000)
    if k and every_route.route == "hooked":
        pytest.skip("hooks get the built-in's order, whose own linear layers take the sums")
    with torch.autocast(every_route.device, torch.float16):
        close(every_route(layer, x, edges), expected(layer, x, edges), 1e-2)


@pytest.mark.parametrize("width", [2, 5])
@pytest.mark.parametrize("own", [torch.float32, torch.float16])
def test_float16_tensors_under_bfloat16_autocast(adapter, own, width):
    layer, edges = adapter.cheb(3, width, 3, own, variant="laplacian_rw"), random_graph().edge_index
    x = torch.randn(12, 3).half()
    with torch.autocast(adapter.device, torch.bfloat16):
        out = adapter(layer, x, edges)
    assert out.dtype == torch.float16
    close(out, expected(layer, x, edges), 4e-2)


def test_autocast_leaves_sums_and_later_calls_in_float32(every_route):
    graph, layer = (
        random_graph(),
        every_route.gcn(
            1, 1, torch.float32, variant="sym", bias=False, weight_initializer=torch.nn.init.ones_
        ),
    )
    x, inputs = (
        torch.randn(12, 1),
        (every_route.graph(graph.edge_index, 12), graph.weight.to(every_route.device)),
    )
    with torch.autocast(every_route.device, torch.bfloat16):
        every_route.call(layer, x.to(every_route.device), *inputs)
    close(
        every_route.call(layer, x.to(every_route.device), *inputs),
        expected(layer, x, *graph[1:]),
        1e-6,
    )


@pytest.mark.parametrize("scale", [1e-30, 1e30, "mixed"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_weights_from_1e_minus_30_to_1e30(fused, variant, scale):
    graph = random_graph()
    scale = 10 ** torch.linspace(-30, 30, 40).double() if scale == "mixed" else scale
    edges, weight = (
        undirected(graph.edge_index),
        (graph.weight * scale).float().repeat(2).requires_grad_(),
    )
    layers, x = (
        [fused.gcn(2, 2, torch.float32, variant=variant)],
        torch.randn(12, 2, requires_grad=True),
    )
    if variant in LAPLACIANS:
        layers += [
            fused.cheb(2, 2, 3, torch.float32, variant=variant, lambda_max=v)
            for v in (None, "exact")
        ]
    for layer in layers:
        out = fused(layer, x, edges, weight)
        same_function(out, expected(layer, x, edges, weight), [x], 2e-4)
        assert torch.autograd.grad(out.sum(), weight)[0].isfinite().all()


@pytest.mark.parametrize("variant", ["laplacian_rw", "laplacian_sym"])
def test_the_weights_gradient_scales_inversely_with_tiny_weights(fused, variant):
    graph, layer, x = (
        random_graph(),
        fused.gcn(2, 2, torch.float32, variant=variant),
        torch.randn(12, 2),
    )
    found = []
    for scale in 1, 1e-30:
        weight = (graph.weight * scale).float().requires_grad_()
        found.append(
            torch.autograd.grad(fused(layer, x, graph.edge_index, weight).sum(), weight)[0] * scale
        )
    close(*found, 1e-5)


@pytest.mark.parametrize("width", [2, 3, 4])
@pytest.mark.parametrize("variant", LAPLACIANS)
def test_fifty_terms(fused, variant, width):
    layer = fused.cheb(3, width, 50, torch.float32, variant=variant, lambda_max="exact")
    edges, x = undirected(random_graph(60, 150).edge_index), torch.randn(60, 3, requires_grad=True)
    same_function(fused(layer, x, edges), expected(layer, x, edges), [x, *layer.parameters()], 2e-4)


def test_equal_inputs_give_equal_bits_on_the_cpu(fused):
    fused = fused._replace(device="cpu")
    graph, layer = (
        random_graph(9000, 70_000),
        fused.cheb(64, 64, 3, torch.float32, variant="laplacian_sym"),
    )
    x, weight, runs = torch.randn(9000, 64, requires_grad=True), graph.weight.requires_grad_(), []
    edges = fused.graph(graph.edge_index, 9000)
    for cold in True, False, True:
        if cold:
            gcn_ext.clear_cache()
        out = fused.call(layer, x, edges, weight)
        runs.append(
            [out, *torch.autograd.grad(out.square().sum(), [x, weight, *layer.parameters()])]
        )
    assert all(all(map(torch.equal, runs[0], run)) for run in runs)
    with torch.no_grad():
        assert torch.equal(fused.call(layer, x, edges, weight), runs[0][0])


@pytest.mark.parametrize("width", [(5, 3), (3, 3), (3, 5)])
@pytest.mark.parametrize("k", [None, 1, 3])
def test_a_bias_may_be_wider_than_the_weights(adapter, k, width):
    if k is None:
        layer = adapter.gcn(*width, variant="sym")
    else:
        layer = adapter.cheb(*width, k, variant="laplacian_sym")
    graph = random_graph()
    x = graph.features(width[0])
    wanted = expected(layer, x, *graph[1:]).detach()
    for name, parameter in layer.named_parameters():
        if "bias" not in name:
            parameter.data = parameter.data.float()
    out = adapter(layer, x.float(), *graph[1:])
    assert out.dtype == torch.float32
    close(out, wanted, 1e-5)


@pytest.mark.parametrize("nodes", [7, 128, 1200])
@pytest.mark.parametrize("width", [(5, 3), (3, 3), (3, 5)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("onednn", [False, True])
@pytest.mark.usefixtures("no_shortcut")
def test_the_means_for_large_inputs(adapter, nodes, width, dtype, onednn):
    """Both kinds of large dense product, and results made in pieces, with thresholds lowered."""
    graph, layer = (
        random_graph(nodes, 4 * nodes),
        adapter.cheb(*width, 3, dtype, variant="laplacian_rw"),
    )
    x = torch.randn(nodes, width[0], dtype=dtype, requires_grad=True)
    sources, tolerance = [x, *layer.parameters()], 1e-5 if dtype == torch.float32 else 1e-9

    def slope(out):
        return torch.autograd.grad(out.sin().sum(), x, create_graph=True)[0]

    with (
        mock.patch.object(dense, "LARGE_FROM", 1),
        mock.patch.object(large, "HAS_FAST_ONEDNN", onednn),
        mock.patch.multiple(buffers, LARGE=1, _PIECE=70 if nodes < 1000 else 2**14),
    ):
        out, wanted = adapter(layer, x, *graph[1:]), expected(layer, x, *graph[1:])
        same_function(out, wanted, sources, tolerance)
        same_function(slope(out), slope(wanted), sources, tolerance)
        with torch.inference_mode(), torch.enable_grad():
            close(adapter(layer, x, *graph[1:]), wanted, tolerance)


def test_a_really_large_input_equals_the_per_edge_route(adapter):
    graph, layer = (
        random_graph(70_000, 100_000),
        adapter.gcn(128, 128, torch.float32, variant="sym"),
    )
    x = torch.randn(70_000, 128, requires_grad=True)
    wanted = adapter._replace(route="per_edge")(layer, x, *graph[1:])
    same_function(adapter(layer, x, *graph[1:]), wanted, [x, *layer.parameters()], 1e-4)


@pytest.mark.parametrize(
    ("sizes", "width", "transformed"),
    [
        ((200, 10), (32, 16), 10),
        ((200, 10), (16, 32), 10),
        ((20, 12), (1433, 16), 20),  # too few surplus sources to repay such wide messages
        ((10, 200), (32, 16), 10),
        ((10, 200), (16, 16), 200),  # transforming first would put float16's sums out of range
    ],
)
def test_the_side_on_which_a_block_propagates(fused, sizes, width, transformed):
    src, dst = (torch.arange(200, device=fused.device) % size for size in sizes)
    layer = fused.gcn(*width, variant="sum")
    x, x_dst = (torch.randn(n, width[0], dtype=torch.float64, device=fused.device) for n in sizes)
    weight = torch.rand(200, dtype=torch.float64, device=fused.device, requires_grad=True)
    graph = torch.stack([src, dst])
    if fused.name == "dgl":
        graph = importlib.import_module("dgl").create_block((src, dst), *sizes)
    with mock.patch.object(dense.F, "linear", wraps=dense.F.linear) as linear:
        out = fused.call(layer, (x.requires_grad_(), x_dst), graph, weight)
    assert [len(call.args[0]) for call in linear.call_args_list] == [transformed]

    matrix = weight.new_zeros(sizes[::-1]).index_put((dst, src), weight, accumulate=True)
    weights, bias = parameters(layer)
    wanted = (matrix @ x).cpu() @ weights[0] + bias
    same_function(out, wanted, [x, weight, *layer.parameters()])


@pytest.mark.parametrize("width", [(5, 2), (4, 4), (3, 20), (20, 17), (4, 1), (1, 4)])
@pytest.mark.parametrize("kind", ["gcn", "cheb", "temporal", "sparse features"])
@pytest.mark.parametrize("means", ["small", "large", "oneDNN"])
def test_gradients_are_laid_out_like_their_parameters(adapter, width, kind, means, monkeypatch):
    monkeypatch.setattr(dense, "COPY_FROM", 1)
    monkeypatch.setattr(dense, "LARGE_FROM", 2**60 if means == "small" else 1)
    monkeypatch.setattr(large, "HAS_FAST_ONEDNN", means == "oneDNN")
    x = torch.randn((2, 300, width[0], 3) if kind == "temporal" else (300, width[0]))
    if kind == "temporal":
        layer = adapter.ready(adapter.module.TemporalChebConv(*width, 3, lambda_max=2), x.dtype)
    else:
        layer = adapter.cheb(*width, 3, x.dtype) if kind == "cheb" else adapter.gcn(*width, x.dtype)
    x = x.to_sparse() if kind == "sparse features" else x
    out = adapter(layer, x, random_graph(300, 400).edge_index)
    loss, weights = out.square().sum(), list(layer.parameters())
    loss.backward(retain_graph=True)
    assert all(w.grad.stride() == w.stride() for w in weights)  # or DistributedDataParallel warns
    for create_graph in False, True:
        grads = torch.autograd.grad(loss, weights, retain_graph=True, create_graph=create_graph)
        for grad, weight in zip(grads, weights):
            close(grad.view(-1), weight.grad.view(-1), 1e-5)


def test_half_precision_chebyshev_weight_gradients_use_the_whole_range(adapter):
    layer, x = adapter.cheb(2, 2, 3, torch.float16), torch.ones(2, 2, dtype=torch.float16)
    out = adapter(layer, x, torch.tensor([[0, 1], [1, 0]]))  # every T_k x is ±x
    out.backward(torch.full_like(out, 20_000))
    assert all((p.grad.abs() == 40_000).all() for p in layer.parameters())


@pytest.mark.parametrize("onednn", [False, True])
def test_few_rows_make_no_copies_of_a_large_weight(onednn, monkeypatch):
    monkeypatch.setattr(large, "HAS_FAST_ONEDNN", onednn)
    x, weight = torch.randn(256, 1024), torch.randn(1024, 1024, requires_grad=True)

    def step():
        torch.autograd.grad(linear(x, weight, None).sum(), weight)

    assert weight.nbytes <= measure.peak_bytes(step, x.device) < 2 * weight.nbytes


def test_garbage_from_an_earlier_step_does_not_lower_the_peak():
    def step():
        gc.collect()  # as Python may at any time
        cycle = [torch.ones(1000)]
        cycle.append(cycle)

    assert [measure.peak_bytes(step, torch.device("cpu")) for _ in range(3)] == [4000] * 3


def test_mini_batches_of_about_one_size_share_a_weight_gradient_kernel(monkeypatch):
    monkeypatch.setattr(large, "HAS_FAST_ONEDNN", True)
    with mock.patch.object(large, "conv2d_weight", wraps=large.conv2d_weight) as kernel:
        for rows in range(1030, 1130, 9):
            x, grad = torch.randn(rows, 5), torch.randn(rows, 3)
            close(large._weight_gradient(x, grad, torch.empty(3, 5)), grad.T @ x, 1e-5)
    assert len({call.args[0].shape for call in kernel.call_args_list}) == 1


@pytest.mark.parametrize("learnable", [False, True])
def test_the_fused_route_builds_no_edges_by_features_tensor(fused, learnable, monkeypatch):
    monkeypatch.setattr("gcn_ext.runtime.mode.GPU_FUSES_FROM", 0)
    graph, device = random_graph(400, 60_000), torch.device(fused.device)
    layer = fused.cheb(256, 256, 3, torch.float32, variant="laplacian_sym")
    x, edges = (
        torch.randn(400, 256, device=device, requires_grad=True),
        fused.graph(graph.edge_index, 400),
    )
    weight = graph.weight.float().to(device).requires_grad_(learnable)
    torch.nn.Linear(2, 2, device=device)(x[:, :2]).sum().backward()  # a GPU's workspaces
    peak = measure.peak_bytes(lambda: fused.call(layer, x, edges, weight).sum().backward(), device)
    assert x.nbytes < peak < 60_000 * 256 * 4 / 4


def test_temporal_memory_is_linear_on_100_000_nodes(adapter):
    layer, peaks = adapter.ready(adapter.module.TemporalChebConv(2, 2, 3), torch.float32), []
    for n in 10_000, 100_000:
        x = torch.randn(2, n, 2, 3, device=adapter.device)
        graph = adapter.graph(
            undirected(torch.stack([torch.arange(1, n), torch.arange(n - 1) // 3])), n
        )
        step = lambda: adapter.call(layer, x, graph).sum().backward()  # noqa: B023, E731
        step()
        peaks.append(measure.peak_bytes(step, x.device))
    assert peaks[1] < 15 * peaks[0]


@pytest.mark.parametrize("weights", ["none", "constant", "learnable"])
@pytest.mark.parametrize("chebyshev", [False, True])
def test_a_warm_call_on_the_gpus_backend_reads_back_one_flag(adapter, weights, chebyshev):
    adapter, graph = adapter._replace(route="framework"), random_graph()
    layer = adapter.cheb(2, 2, 3) if chebyshev else adapter.gcn(2, 2)
    x, edges = graph.features(2).to(adapter.device), adapter.graph(graph.edge_index, 12)
    weight = (
        None
        if weights == "none"
        else graph.weight.to(adapter.device).requires_grad_(weights == "learnable")
    )
    adapter.call(layer, x, edges, weight).sum().backward()
    if weights == "learnable":
        weight.data += 0.1
    with torch.autograd.profiler.profile() as profile:
        adapter.call(layer, x, edges, weight).sum().backward()
    called = [event.name for event in profile.function_events]
    # On a card, `equal` reads its own answer with the other operator.
    reads = [called.count(name) for name in ("aten::_local_scalar_dense", "aten::equal")]
    assert (sum if adapter.device == "cpu" else max)(reads) == 1
    assert not {"aten::nonzero", "aten::sort", "aten::_unique2"} & set(called)


def bag_of_words(dtype=torch.float32):
    """Large enough to be searched for its non-zeros, and of a size that eight does not divide."""
    x = (torch.rand(611, 433) < 0.01).to(dtype) * torch.randn(611, 433, dtype=dtype)
    x[-1, -1] = 3
    return x


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("k", [0, 3])
def test_features_that_are_mostly_zeros(adapter, dtype, k):
    adapter, x, graph = adapter._replace(device="cpu"), bag_of_words(dtype), random_graph(611, 2000)
    layer = (
        adapter.cheb(433, 24, k, dtype, variant="laplacian_sym")
        if k
        else adapter.gcn(433, 24, dtype, variant="sym")
    )
    with torch.inference_mode(), torch.autograd.profiler.profile() as profile:
        first = [adapter(layer, x, *graph[1:]) for _ in range(3)]
    assert "aten::linear" not in [event.name for event in profile.function_events]
    assert all(torch.equal(out, adapter(layer, x, *graph[1:])) for out in first)
    for change in lambda: x.numpy().put(5, 7), lambda: x.data[1::2].fill_(1), x.requires_grad_:
        change()
        out, wanted = adapter(layer, x, *graph[1:]), expected(layer, x, *graph[1:])
        same_function(out, wanted, [x, *layer.parameters()], 1e-5)


def test_input_dropout_on_features_that_are_mostly_zeros():
    x, dropout = bag_of_words(), gcn_ext.Dropout(0.75)
    for out in dropout(x), dropout(x), dropout(x):
        kept = out != 0
        close(out[kept], 4 * x[kept], 1e-6)
        assert kept.sum() / x.count_nonzero() == pytest.approx(0.25, abs=0.03)


@pytest.mark.parametrize("reentrant", [False, True])
def test_input_dropout_draws_alike_in_both_runs_of_a_checkpoint(reentrant):
    x, scale = bag_of_words(), torch.ones(433, requires_grad=True)
    out = checkpoint(lambda s: gcn_ext.Dropout(0.5)(x * s), scale, use_reentrant=reentrant)
    out.sum().backward()
    close(scale.grad, out.sum(0), 1e-5)
    (slope,) = torch.autograd.grad(gcn_ext.Dropout(0.5)(x.requires_grad_()).sum(), x)
    assert slope[x == 0].mean().item() == pytest.approx(1, abs=0.02)


def test_slices_of_mostly_zero_features_are_not_all_kept():
    x, weight = bag_of_words().repeat(2, 1), torch.randn(24, 433)
    gcn_ext.clear_cache()
    for start in [*range(20), *range(20)]:
        rows = x[start : start + 700]
        close(linear(rows, weight), rows @ weight.T, 1e-5)
    assert len(cache._entries) == 1


@pytest.mark.pyg
def test_tensors_whose_numbers_are_not_in_their_memory():
    layer, graph = gcn_ext.pyg.GCNConv(433, 24, variant="sum"), random_graph(611, 2000)
    edges, x = graph.edge_index, bag_of_words()
    for like, call in (x, lambda t: layer(t, edges)), (graph.weight, lambda t: layer(x, edges, t)):
        leaf = like.clone().requires_grad_()
        (zeros,) = torch.autograd.grad(leaf.sgn().sum(), leaf)
        assert not call(zeros).any()
    z = torch.tensor([1 + 2j])
    outs = [layer(x, edges[:, :1], weight) for weight in (z.imag, z.conj().imag)]
    close(outs[0], -outs[1])
    for freed in graph.weight.half(), edges:
        freed.untyped_storage().resize_(0)
        with pytest.raises(ValueError, match="storage has been freed"):
            layer(x, edges, None if freed is edges else freed)


@pytest.mark.parametrize("shape", [(256,), (1, 256), (1,)])
def test_a_large_product_owns_its_storage_and_takes_any_bias(shape):
    x, weight, bias = torch.randn(3001, 128), torch.randn(256, 128), torch.randn(shape)
    out = linear(x, weight, bias)
    close(out, x @ weight.T + bias, 1e-5)
    assert out.untyped_storage().nbytes() == out.nbytes


@pytest.mark.pyg
@pytest.mark.parametrize("shared", [False, True])
def test_initial_features_get_a_gradient_of_zero_when_alpha_is_zero(shared):
    layer, x = gcn_ext.pyg.GCN2Conv(4, 0.0, shared_weights=shared), torch.randn(12, 4)
    x_0 = x.clone().requires_grad_()
    layer(x, x_0, random_graph().edge_index).sum().backward()
    assert not x_0.grad.any()
    assert all(parameter.grad is not None for parameter in layer.parameters())


@pytest.mark.parametrize(
    "sizes", [(2708, 1433, 16), (9001, 64, 64), (401, 621, 400), (300, 232, 831)]
)
def test_a_large_product_is_right_and_repeats_its_bits(sizes):
    rows, inputs, outputs = sizes
    x, weight, bias = torch.randn(rows, inputs), torch.randn(outputs, inputs), torch.randn(outputs)
    first, second = (linear(x, weight, bias) for _ in range(2))
    close(first, x @ weight.T + bias, 1e-5)
    assert torch.equal(first, second)


@pytest.mark.pyg
@pytest.mark.parametrize("width", [8, 16])
@pytest.mark.usefixtures("no_shortcut")
def test_a_large_layer_keeps_no_propagated_features_for_its_backward_pass(width):
    """With 8 features they are constant, and with 16 they need a gradient."""
    layer, edges = gcn_ext.pyg.GCNConv(width, 16).double(), random_graph().edge_index
    x, saved = torch.randn(12, width).double().requires_grad_(width == 16), []
    with gcn_ext.use_kernel("per_edge"):
        wanted, weights = layer(x, edges), list(layer.parameters())
    with mock.patch("gcn_ext.kernels.buffers.LARGE", 1):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            out = layer(x, edges)
        later = layer(x, edges)
    assert [t.data_ptr() for t in saved if len(t) == len(x)] == [x.data_ptr()]
    same_function(out, wanted, [x, *weights])
    slopes = [torch.autograd.grad(y.sin().sum(), weights, create_graph=True) for y in (out, wanted)]
    for pair in zip(*slopes):
        same_function(*pair, weights)
    x.detach().mul_(2)
    with pytest.raises(RuntimeError, match="inplace operation"):  # as in the built-in
        later.sum().backward()


@pytest.mark.parametrize("learnable", [False, True])
@pytest.mark.usefixtures("no_shortcut")
def test_a_large_input_may_be_written_to_where_the_builtin_allows_it(adapter, learnable):
    own = adapter.gcn(4, 4, **{"variant": "sym"} if adapter.name == "pyg" else {})
    edges = torch.stack([torch.arange(12), torch.arange(12).roll(1)])
    for layer in own, adapter.ready(adapter.module.SGConv(4, 4)):
        grads = []
        for size in 1, 2**40:
            h = torch.ones(12, 4, device=adapter.device).double().requires_grad_(learnable) * 2
            with mock.patch("gcn_ext.kernels.buffers.LARGE", size):
                h += adapter.call(layer, h, adapter.graph(edges, 12))
            grads.append(torch.autograd.grad(h.sin().sum(), next(layer.parameters()))[0])
        close(*grads)
