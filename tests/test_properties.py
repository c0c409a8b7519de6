"""Every variant, adapter, backend and route against the dense reference."""

from unittest import mock

import pytest
import torch
from adapters import all_same_function, close, expected, parameters, same_function
from hypothesis import given
from hypothesis import strategies as st
from strategies import LAPLACIANS, VARIANTS, batches, graphs, joined, random_graph, undirected

import gcn_ext
from gcn_ext import reference
from gcn_ext.core import conventions

TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4}  # each has its own CPU kernel
widths = st.tuples(st.integers(1, 4), st.integers(1, 4))
lambdas = st.sampled_from([None, 1.7, "exact"])
layouts = st.sampled_from([torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])


def constant(graph):
    return graph._replace(weight=None if graph.weight is None else graph.weight.detach())


def hold_to_the_reference(routes, layer, x, graph, tolerance):
    inputs, sources = (x, *graph[1:]), [x, graph.weight, *layer.parameters()]
    outs = []
    for route in routes:  # the last may add hooks, which stay
        gcn_ext.clear_cache()
        outs.append(route(route.ready(layer, x.dtype), *inputs))
    all_same_function(outs, expected(layer, *inputs), sources, tolerance)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("dtype", TOLERANCES)
@given(graphs(zeros=True), widths)
def test_gcn(routes, variant, dtype, graph, width):
    layer, x = routes[0].gcn(*width, dtype, variant=variant), graph.features(width[0]).to(dtype)
    hold_to_the_reference(routes, layer, x, graph, TOLERANCES[dtype])


@pytest.mark.parametrize("variant", LAPLACIANS)
@pytest.mark.parametrize("dtype", TOLERANCES)
@given(graphs(), widths, st.integers(1, 5), lambdas)
def test_chebyshev(routes, variant, dtype, graph, width, k, lambda_max):
    if lambda_max == "exact":  # a radius that several eigenvalues share has no gradient
        graph = constant(graph)
    layer = routes[0].cheb(*width, k, dtype, variant=variant, lambda_max=lambda_max)
    tolerance = 1e-4 if lambda_max == "exact" else TOLERANCES[dtype]
    hold_to_the_reference(routes, layer, graph.features(width[0]).to(dtype), graph, tolerance)


@given(graphs(), st.sampled_from(LAPLACIANS), widths, st.integers(1, 4), lambdas)
def test_temporal(every_route, graph, variant, width, k, lambda_max):
    graph = constant(graph) if lambda_max == "exact" else graph
    options = {"variant": variant, "lambda_max": lambda_max, "bias": True}
    options["bias_initializer"] = torch.nn.init.normal_
    layer = every_route.ready(every_route.module.TemporalChebConv(*width, k, **options))
    x = torch.randn(2, graph.n, width[0], 3, dtype=torch.float64, requires_grad=True)
    out = every_route(layer, x, graph.edge_index, graph.weight)
    wanted = expected(layer, x.permute(0, 3, 1, 2), graph.edge_index, graph.weight)
    assert out.is_contiguous()
    same_function(
        out, wanted.permute(0, 2, 3, 1).relu(), [x, graph.weight, *layer.parameters()], 1e-4
    )


@pytest.mark.parametrize("powers", [(0, 1), (0.25, 0.75), (1, 1), (0.5, 0)])
@pytest.mark.parametrize("laplacian", [False, True])
def test_a_new_variant_is_one_new_row(fused, powers, laplacian):
    graph, layer = random_graph(), fused.gcn(2, 2)
    a = reference.matrix(*graph[1:], num_nodes=graph.n, variant="self_loop")
    m = a.sum(1, True) ** -powers[0] * a * a.sum(1) ** -powers[1]
    row = {"new": conventions.Convention(*powers, fill=1, loops="sum", laplacian=laplacian)}
    x, layer.variant, (weights, bias) = graph.features(2), "new", parameters(layer)
    with mock.patch.dict(conventions.VARIANTS, row):
        out = fused(layer, x, *graph[1:])
    close(out, (torch.eye(graph.n) - m if laplacian else m) @ x @ weights[0] + bias)


def test_sizes_may_be_integer_tensors(adapter):
    two, graph = torch.tensor(2), random_graph()
    for name, options in ("GCN", {}), ("ChebNet", {"K": two}), ("GraphClassifier", {}):
        model = adapter.ready(getattr(adapter.module, name)(two, two, two, two + 1, **options))
        assert adapter(model, graph.features(2), graph.edge_index).size(1) == 3


def test_temporal_defaults(adapter):
    layer = adapter.module.TemporalChebConv(2, 5, 3)
    assert (layer.variant, layer.lambda_max, layer.bias) == ("laplacian_sym", "exact", None)
    assert layer.weight.shape == (3, 2, 5)


@given(graphs(), layouts, st.sampled_from([0, 1, 3]), widths)
def test_sparse_features(fused, graph, layout, k, width):
    layer = fused.cheb(*width, k, variant="laplacian_rw") if k else fused.gcn(*width, variant="rw")
    x = graph.features(width[0]).detach().relu()
    out = fused(layer, x.to_sparse(layout=layout), graph.edge_index, graph.weight)
    wanted = expected(layer, x, graph.edge_index, graph.weight)
    same_function(out, wanted, [graph.weight, *layer.parameters()])


def test_gradient_in_the_values_of_sparse_features(adapter):
    graph, layer = random_graph(), adapter.gcn(3, 2, variant="sym")
    places, values = (
        torch.randint(3, (2, 7)),
        torch.randn(7, dtype=torch.float64, requires_grad=True),
    )
    x = torch.sparse_coo_tensor(places, values, (graph.n, 3))
    dense = values.new_zeros(graph.n, 3).index_put(tuple(places), values, accumulate=True)
    same_function(
        adapter(layer, x, graph.edge_index), expected(layer, dense, graph.edge_index), [values]
    )


@given(graphs(), st.sampled_from(VARIANTS), st.booleans())
def test_relabelling_permutes_the_output(fused, graph, variant, chebyshev):
    chebyshev &= variant in LAPLACIANS
    layer = fused.cheb(2, 3, 3, variant=variant) if chebyshev else fused.gcn(2, 3, variant=variant)
    x, label = graph.features(2), torch.randperm(graph.n)
    renamed = fused(layer, x[label.argsort()], label[graph.edge_index], graph.weight)
    close(renamed[label], fused(layer, x, graph.edge_index, graph.weight))


@given(
    batches(),
    st.sampled_from([None, *LAPLACIANS]),
    st.sampled_from([None, "exact", "list", "tensor"]),
)
def test_a_batch_equals_its_graphs(every_route, parts, variant, form):
    layer, (whole, sizes) = every_route.cheb(2, 3, 3, variant=variant), joined(parts)
    numbers = [1.5 + i for i in range(len(parts))]
    together = {"list": numbers, "tensor": torch.tensor(numbers)}.get(form, form)
    alone = numbers if form in ("list", "tensor") else [form] * len(parts)
    x = whole.features(2)
    out = every_route(layer, x, whole.edge_index, whole.weight, sizes, lambda_max=together)
    for part, rows, found, value in zip(parts, x.split(sizes), out.split(sizes), alone):
        close(found, every_route(layer, rows, part.edge_index, part.weight, lambda_max=value), 1e-4)


@given(
    graphs(min_nodes=1, weighted=True),
    st.sampled_from(["laplacian", "laplacian_sym"]),
    st.integers(1, 8),
)
def test_the_recurrence_equals_the_spectral_filter(fused, graph, variant, k):
    edges, weight = undirected(graph.edge_index), graph.weight.detach().repeat(2)
    values, basis = torch.linalg.eigh(
        reference.matrix(edges, weight, num_nodes=graph.n, variant=variant)
    )
    top = values.max().item() + 0.1
    angles = (2 * values / top - 1).clamp(-1, 1).acos()
    for width in (3, 2), (2, 3), (2, 2):  # each takes its own order of products
        layer, x = fused.cheb(*width, k, variant=variant, lambda_max=top), graph.features(width[0])
        weights, bias = parameters(layer)
        terms = [basis * (i * angles).cos() @ basis.T @ x @ w for i, w in enumerate(weights)]
        close(fused(layer, x, edges, weight), sum(terms) + bias, 1e-7)


@pytest.mark.parametrize("width", [(3, 2), (2, 3)])
@pytest.mark.parametrize("variant", ["sum", "sym", "laplacian_rw", "laplacian"])
def test_second_order(every_route, variant, width):
    chebyshev, graph = variant in LAPLACIANS, random_graph(6, 15)
    layer = (
        every_route.cheb(*width, 3, variant=variant)
        if chebyshev
        else every_route.gcn(*width, variant=variant)
    )
    x, weight = graph.features(width[0]), graph.weight.requires_grad_()
    sources = [x, weight, *layer.parameters()]

    def slopes(out):
        found = torch.autograd.grad(out.sin().sum(), sources, create_graph=True)
        return torch.cat([g.flatten().cpu() for g in found])

    inputs = x, graph.edge_index, weight
    same_function(slopes(every_route(layer, *inputs)), slopes(expected(layer, *inputs)), sources)


@pytest.mark.parametrize("lambda_max", [[1.5], [1.5, 2.5]])
def test_gradient_in_lambda(every_route, lambda_max):
    parts = [random_graph(5, 12) for _ in lambda_max]
    (whole, sizes), layer = joined(parts), every_route.cheb(2, 2, 3, variant="laplacian_sym")
    x, value = whole.features(2), torch.tensor(lambda_max, dtype=torch.float64, requires_grad=True)
    out = every_route(layer, x, whole.edge_index, whole.weight, sizes, lambda_max=value)
    wanted = [expected(layer, h, *p[1:], v) for p, h, v in zip(parts, x.split(sizes), value)]
    same_function(out, torch.cat(wanted), [value])


@given(graphs(min_nodes=1), st.sampled_from(VARIANTS))
def test_seeds_with_every_neighbour_get_the_full_result(every_route, graph, variant):
    layer, x = every_route.gcn(2, 3, variant=variant), graph.features(2)
    degree = gcn_ext.degree(graph.edge_index, graph.weight, num_nodes=graph.n, variant=variant)
    seeds = (graph.n + 1) // 2
    kept = graph.edge_index[1] < seeds
    weight = None if graph.weight is None else graph.weight[kept]
    out = every_route(layer, x, graph.edge_index[:, kept], weight, degree=degree)
    wanted = expected(layer, x, graph.edge_index, graph.weight)
    same_function(out[:seeds], wanted[:seeds], [x, graph.weight])


@pytest.mark.parametrize(
    ("variant", "row_sum"), [("sum", 6), ("self_loop", 7), ("rw", 1), ("laplacian", 0)]
)
def test_sampled_neighbours_are_scaled_to_the_full_degree(adapter, variant, row_sum):
    edges, weight = torch.tensor([[1, 2, 3], [0, 0, 0]]), torch.tensor([1.0, 2, 3])
    layer = adapter.gcn(1, 1, variant=variant, bias=False, weight_initializer=torch.nn.init.ones_)
    degree = gcn_ext.degree(edges, weight, variant=variant)
    out = adapter(layer, torch.ones(4, 1).double(), edges[:, :2], weight[:2], degree=degree)
    assert out[0].item() == pytest.approx(row_sum)


@given(graphs(), st.sampled_from(VARIANTS))
def test_arguments_are_not_modified(every_route, graph, variant):
    chebyshev = variant in LAPLACIANS
    layer = (
        every_route.cheb(2, 2, 4, variant=variant)
        if chebyshev
        else every_route.gcn(2, 2, variant=variant)
    )
    arguments = [t for t in (graph.features(2), graph.edge_index, graph.weight) if t is not None]
    seed = torch.randn(graph.n, 2, dtype=torch.float64)
    before = [t.detach().clone() for t in (*arguments, seed)]
    every_route(layer, *arguments).relu_().backward(seed)  # the output is the caller's to change
    assert all(map(torch.equal, before, (*arguments, seed)))


@given(graphs(zeros=True), st.sampled_from(VARIANTS), widths)
def test_tiny_graphs_on_their_own_routes(adapter, graph, variant, width):
    layer, x = adapter.gcn(*width, variant=variant), graph.features(width[0])
    inputs, sources = (x, *graph[1:]), [x, graph.weight, *layer.parameters()]
    same_function(adapter(layer, *inputs), expected(layer, *inputs), sources)
