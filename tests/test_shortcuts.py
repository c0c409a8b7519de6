"""No fast path changes where a NaN or an infinity ends up, and no size makes a call run away."""

import itertools
import math
from unittest import mock

import pytest
import torch
from adapters import close, expected, parameters, same_function
from hypothesis import given
from hypothesis import strategies as st
from strategies import PATH, graphs, random_graph
from test_cache import allocations
from test_device import N, build, call, cases, drawn
from test_numbers import bag_of_words
from test_read_backs import Tally

import gcn_ext
from gcn_ext import Graph
from gcn_ext.operator import bound, small

GRAPHS = {
    "all pairs": torch.tensor(list(itertools.permutations(range(1, 20), 2))).T,
    "repeated": torch.tensor([[1, 2, 3], [2, 3, 1]]).repeat(1, 300),
    "sparse": torch.tensor([[1, 2, 3], [2, 3, 1]]),
}
each_graph = pytest.mark.parametrize("edges", GRAPHS.values(), ids=list(GRAPHS))
each_value = pytest.mark.parametrize("value", [torch.nan, torch.inf])


def spoiled(t):
    """The nodes at which `t` of [..., N, F] is not finite."""
    return (~t.isfinite()).movedim(-2, 0).flatten(1).any(1).nonzero().flatten().tolist()


@each_graph
@each_value
@pytest.mark.parametrize("shortcut", [False, True])
def test_39_a_bad_feature_stays_on_its_isolated_node(every_route, edges, value, shortcut, request):
    if not shortcut:
        request.getfixturevalue("no_shortcut")
    layer, x = every_route.gcn(4, 4, variant="sym"), torch.randn(20, 4).double()
    wanted = every_route(layer, x, edges)
    x[0, 1] = value
    out = every_route(layer, x, edges)
    assert spoiled(out) == [0]
    close(out[1:], wanted[1:])


@each_graph
@each_value
@pytest.mark.parametrize("route", ["auto", "framework", "per_edge"])
@pytest.mark.parametrize("weights", ["none", "learnable", "per sample"])
def test_39_bad_features_and_gradients_reach_only_neighbours(edges, value, route, weights):
    shape = (2, edges.size(1)) if weights == "per sample" else (edges.size(1),)
    weight = None if weights == "none" else (1 + torch.rand(shape)).requires_grad_()
    M = Graph(edges, weight, num_nodes=20).operator("sum")
    for node, (ours, (src, dst)) in itertools.product([0, 1], [(M, edges), (M.T, edges.flip(0))]):
        good, bad = torch.ones(2, 20, 3, requires_grad=True), torch.ones(2, 20, 3)
        bad[1, node, 2] = value
        with gcn_ext.use_kernel(route):
            assert spoiled(ours @ bad) == dst[src == node].unique().tolist()
            slopes = torch.autograd.grad(
                ours @ good, [good, *[weight] * (node == 0 and weight is not None)], bad
            )
        assert spoiled(slopes[0]) == src[dst == node].unique().tolist()
        assert slopes[-1].isfinite().all() or node


@each_value
@pytest.mark.parametrize("k", [0, 3])
def test_40_zero_features_do_not_hide_a_bad_weight(adapter, value, k):
    x, graph = bag_of_words(), random_graph(611, 2000)
    x[:, 7] = 0
    layer = adapter.cheb(433, 24, k, x.dtype) if k else adapter.gcn(433, 24, x.dtype)
    assert adapter(layer, x, graph.edge_index).isfinite().all()
    weight = next(p for p in layer.parameters() if p.ndim == 2)
    (weight.T if weight.size(0) == 433 else weight).data[5, 7] = value
    assert not parameters(layer)[0].isfinite().all()
    assert adapter(layer, x, graph.edge_index)[:, 5].isnan().all()


@pytest.mark.pyg
@pytest.mark.parametrize("lambda_max", [None, "exact", torch.tensor(3.0)], ids=str)
def test_50_a_layer_takes_large_graph_ids_in_little_memory(lambda_max):
    layer, x = gcn_ext.pyg.ChebConv(2, 2, 3, None), torch.randn(5, 2)
    edges = torch.cat([PATH, PATH[:, :2] + 3], 1)
    batch = torch.tensor([0, 0, 0, 1, 1])
    wanted = layer(x, edges, None, batch, lambda_max)
    with allocations() as used:
        close(layer(x, edges, None, batch * 10**8, lambda_max), wanted, 1e-6)
    assert used["largest"] < 10_000


@pytest.mark.pyg
def test_50_a_result_for_each_of_countless_empty_graphs_is_refused():
    batch, model = torch.tensor([0, 0, 0, 10**7]), gcn_ext.pyg.GraphClassifier(1, 1, 2, 1)
    for count in (
        lambda batch: gcn_ext.lambda_max(PATH, batch=batch),
        lambda batch: model(torch.ones(4, 1), PATH, batch=batch),
    ):
        with pytest.raises(
            ValueError, match=r"`batch`.*65,536.*unique\(return_inverse=True\)\[1\]"
        ):
            count(batch)
        assert len(count(batch.unique(return_inverse=True)[1])) == 2


def test_50_too_many_terms_to_interpolate_are_refused(adapter):
    for make in (
        adapter.module.ChebIIConv,
        lambda K: adapter.module.ChebNetII(1, 1, 1, K=K),
        lambda K: gcn_ext.chebyshev_coefficients(torch.exp, K),
    ):
        with pytest.raises(ValueError, match="`K` must be at most 4,096"):
            make(100_000)


def both_ways(forward, sources):
    """The result and each gradient, with the shortcut and without, and whether it was taken."""

    def step():
        out = forward()
        return out, *torch.autograd.grad(out.sin().sum(), sources)

    with mock.patch.object(small, "read_graph", return_value=None):
        wanted = step()
    with mock.patch.object(bound, "prepare", wraps=bound.prepare) as general:
        found = step()
    return zip(found, wanted), not general.called


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@given(graphs(zeros=True), st.integers(0, 3), st.booleans(), st.integers(1, 4))
def test_the_shortcut_for_small_graphs_gives_the_general_ways_bits(
    adapter, dtype, graph, k, has_variant, width
):
    options = {"variant": "laplacian_rw" if k else "sym"} if has_variant else {}
    if adapter.name == "dgl" and not k:
        options["allow_zero_in_degree"] = True
    layer = (
        adapter.cheb(2, width, k, dtype, **options)
        if k
        else adapter.gcn(2, width, dtype, **options)
    )
    x = graph.features(2).to(dtype)
    weight = None if graph.weight is None else graph.weight.detach().to(dtype)
    with mock.patch("gcn_ext.operator.routes._DENSE_FROM", math.inf):
        pairs, is_taken = both_ways(
            lambda: adapter(layer, x, graph.edge_index, weight), [x, *layer.parameters()]
        )
    assert is_taken == (graph.edge_index.numel() > 0)
    for pair in pairs:
        close(*pair, 0 if adapter.device == "cpu" else 1e-4)


@pytest.mark.skipif(torch.__version__ < "2.3", reason="no float16 autocast on the CPU")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(("k", "width"), [(0, 2), (0, 5), (3, 2), (3, 5)])
def test_the_shortcut_gives_the_general_ways_bits_in_half_precision(
    adapter, dtype, autocast, k, width
):
    own, (n, edges, weight) = torch.float32 if autocast else dtype, random_graph()
    layer = adapter.cheb(3, width, k, own) if k else adapter.gcn(3, width, own, variant="sym")
    x, weight = torch.randn(n, 3, dtype=own, requires_grad=True), weight.to(own) if k else None

    def forward():
        with torch.autocast(adapter.device, dtype, enabled=autocast):
            return adapter(layer, x, edges, weight)

    pairs, is_taken = both_ways(forward, [x, *layer.parameters()])
    assert is_taken
    for ours, other in pairs:
        assert ours.dtype == own
        close(ours, other, 0 if adapter.device == "cpu" else 2e-2)


@cases("cpu", "auto", ["TemporalChebConv", "GraphClassifier"])
@pytest.mark.parametrize("kernel", ["auto", "gpu"])
def test_every_layer_takes_the_shortcut_on_a_tiny_graph(adapter, name, kernel):
    (layer, x), (edges, weight) = build(adapter, name), drawn()
    graph, sources = adapter.graph(edges, N), [x, *layer.parameters()]
    if kernel == "gpu" and not getattr(layer, "_allow_zero_in_degree", True):
        weight = None  # with weights, such a layer would wait twice there
    with gcn_ext.use_kernel(kernel):
        pairs, is_taken = both_ways(lambda: call(adapter, layer, x, graph, weight), sources)
    assert is_taken
    for pair in pairs:
        close(*pair, 0 if kernel == "auto" else 1e-4)


@pytest.mark.parametrize("edges", [40, 5000])
def test_a_small_graph_serves_narrow_and_wide_features_in_any_order(adapter, edges):
    """Only few entries on narrow features are multiplied unsorted."""
    (n, ids, weight), first = random_graph(edges // 3, edges), {}
    graph = adapter.graph(ids, n)
    for width in 2, 900, 2, 900:
        torch.manual_seed(width)
        layer = adapter.gcn(width, width, variant="rw")
        x = torch.randn(width, n).double().T.requires_grad_()  # which is not contiguous
        out = adapter.call(layer, x.to(adapter.device), graph, weight.to(adapter.device))
        same_function(out, expected(layer, x, ids, weight), [x])
        close(out, first.setdefault(width, out), 0 if adapter.device == "cpu" else 1e-9)


@pytest.mark.parametrize("variant", ["laplacian_sym", "laplacian_rw"])
def test_at_a_lambda_of_two_the_loops_are_not_set_apart(variant, no_shortcut):
    edges = torch.tensor([[0, 0, 0, 1, 2], [0, 0, 1, 1, 1]])  # node 3 has no edges
    with mock.patch("gcn_ext.graph.numpy_edges.NumpyEdges.zero_loops", side_effect=AssertionError):
        found = Graph(edges, num_nodes=4).scaled_laplacian(variant).to_dense()
    wanted = Graph(edges, num_nodes=4).operator(variant).to_dense() - torch.eye(4)
    close(found, wanted, 1e-6)


@pytest.mark.pyg
@pytest.mark.parametrize("weight", [None, torch.tensor([1.0, 2, 3, 4])], ids=str)
@pytest.mark.parametrize("last", [0, 2], ids=["no loops", "a loop"])
def test_a_hook_sees_the_same_messages_at_a_lambda_of_two(last, weight):
    layer, seen = gcn_ext.pyg.ChebConv(2, 2, 2, variant="laplacian_sym"), []
    layer.register_message_forward_hook(lambda _, __, messages: seen.append(messages))
    x, edges = torch.randn(4, 2), torch.tensor([[0, 1, 1, 2], [1, 0, 2, last]])
    for lambda_max in 2.0, torch.tensor([2.0]):
        layer(x, edges, weight, lambda_max=lambda_max)
    close(*seen, 1e-6)


@pytest.mark.parametrize("widths", [(500, 200), (200, 500)])
def test_large_weights_on_few_nodes_are_not_copied(adapter, widths):
    layer, (_, ids, weight) = adapter.cheb(*widths, 3, variant="laplacian"), random_graph()
    x = torch.randn(12, widths[0]).double().requires_grad_()
    with Tally() as tally:
        out = adapter(layer, x, ids, weight)
    assert max(t.numel() for t in tally.made) < math.prod(widths)
    same_function(out, expected(layer, x, ids, weight), [x, *layer.parameters()])


@pytest.mark.pyg
def test_a_tiny_products_memory_is_torchs_and_its_input_is_checked():
    out = gcn_ext.pyg.LGConv()(torch.ones(3, 2), PATH)
    assert not out.untyped_storage().resize_(0).nbytes()  # as reversible networks do
    layer = gcn_ext.pyg.GCNConv(2, 2)
    layer.lin.register_forward_hook(lambda _, __, h: h[:1])
    with pytest.raises(RuntimeError):
        layer(torch.ones(3, 2), PATH)


@pytest.mark.pyg
def test_weights_with_equal_bytes_in_two_dtypes_are_told_apart():
    layer, x = gcn_ext.pyg.LGConv(normalize=False), torch.ones(3, 8)
    weight = torch.ones(PATH.size(1), dtype=torch.float16)
    for view in weight, weight.view(torch.bfloat16):
        close(layer(x, PATH, view), layer(x, PATH) * view[0].item(), 0)


@pytest.mark.pyg
def test_ids_that_wrap_several_tensors_are_not_summed_into_one_buffer():
    from torch.testing._internal.two_tensor import TwoTensor

    layer, (_, edges, weight), x = gcn_ext.pyg.LGConv(), random_graph(), torch.randn(12, 3).double()
    close(layer(x, TwoTensor(edges, edges.clone()), weight).a, layer(x, edges, weight))


def test_a_polynomial_on_the_shortcut_has_vectorised_and_second_derivatives(adapter):
    layer, (n, edges, weight) = adapter.module.ChebIIConv(4).double(), random_graph()
    layer.weight.data.uniform_(0.5, 1.5)
    x = torch.randn(n, 2).double().requires_grad_()
    layer.to(adapter.device)

    def forward(x):
        return adapter(layer, x, edges, weight)

    options = {"check_batched_grad": True, "nondet_tol": 1e-12}
    assert torch.autograd.gradcheck(forward, x, **options)
    assert torch.autograd.gradgradcheck(forward, x, **options)


def test_a_vectorised_jacobian_after_a_training_step(adapter):
    """By then, the shortcut keeps only what its kernel needs."""
    layer, (_, edges, _) = adapter.gcn(3, 2, variant="rw"), random_graph(110, 5000)
    x, graph = torch.randn(110, 3).double().to(adapter.device), adapter.graph(edges, 110)
    adapter.call(layer, x, graph).sum().backward()
    jacobian = torch.autograd.functional.jacobian
    found = jacobian(lambda x: adapter.call(layer, x, graph), x, vectorize=True)
    close(found, jacobian(lambda x: expected(layer, x, edges), x.cpu()))


@pytest.mark.parametrize("k", [0, 3])
@pytest.mark.parametrize("width", [2, 5])
def test_a_tiny_graph_with_batched_features(adapter, k, width):
    layer = (
        adapter.cheb(3, width, k, variant="laplacian_rw")
        if k
        else adapter.gcn(3, width, variant="rw")
    )
    (n, edges, weight), x = random_graph(), torch.randn(4, 12, 3).double().requires_grad_()
    graph, order = adapter.graph(edges, n), (0, int(adapter.name == "dgl"))

    def run():
        given = x.transpose(*order).to(adapter.device)
        return adapter.call(layer, given, graph, weight.to(adapter.device)).transpose(*order).cpu()

    with torch.inference_mode():  # what this call keeps must serve the training step below
        run()
    same_function(run(), expected(layer, x, edges, weight), [x, *layer.parameters()])
