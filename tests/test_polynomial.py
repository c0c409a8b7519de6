"""Polynomial filters against eigendecompositions, which reach the answer by another way."""

import functools
import runpy
import sys
from pathlib import Path

import pytest
import torch
from adapters import close, same_function
from hypothesis import given
from hypothesis import strategies as st
from numpy.polynomial import chebyshev
from scipy import special
from strategies import LAPLACIANS, PATH, graphs, random_graph, undirected

import gcn_ext
from gcn_ext import Graph, chebyshev_coefficients, measure, polynomial, reference

BASES = {
    "monomial": lambda k, t: t**k,
    "chebyshev": special.eval_chebyt,
    **{
        ("jacobi", a, b): lambda k, t, a=a, b=b: special.eval_jacobi(k, a, b, t)
        for a, b in [(0, 0), (1.5, -0.5), (-0.5, -0.5), (-0.25, 0.25)]
    },
}


def symmetric(n=12):
    """An undirected weighted graph: its `edge_index` and weights."""
    _, edges, weight = random_graph(n, 2 * n)
    return undirected(edges), weight.repeat(2)


def laplacian(edges, weight, variant="laplacian_sym"):
    return reference.matrix(edges, weight, num_nodes=int(edges.max()) + 1, variant=variant)


def chebyshev_nodes(K):
    """As fractions of λ, lowest first."""
    return torch.from_numpy(chebyshev.chebpts1(K) + 1) / 2


@pytest.mark.parametrize("basis", BASES, ids=str)
@pytest.mark.parametrize("route", ["auto", "framework", "per_edge"])
def test_a_polynomial_scales_each_eigenvector(basis, route, device):
    edges, weight = symmetric()
    values, U = torch.linalg.eigh(laplacian(edges, weight) - torch.eye(12))
    L = Graph(edges, weight).to(device).scaled_laplacian()
    for shape, form in [((12,), (1,)), ((12, 3), (2,)), ((12, 3), (7, 3)), ((2, 12, 3), (6, 3))]:
        x, c = (torch.randn(s, dtype=torch.float64, requires_grad=True) for s in (shape, form))
        gains = torch.stack([BASES[basis](k, values) for k in range(len(c))], 1) @ c
        wanted = U @ (gains.view(12, *[-1][: x.dim() - 1]) * (U.T @ x))
        with gcn_ext.use_kernel(route):
            same_function(polynomial(L, x.to(device), c.to(device), basis), wanted, [x, c])
            same_function(polynomial(L, x.to(device), c.tolist(), basis), wanted, [x])


@given(graphs(zeros=True), st.sampled_from(list(BASES)), st.integers(1, 5), st.booleans())
def test_any_graph_and_its_transpose_to_second_order(graph, basis, K, transposed):
    x, c = graph.features(2), torch.randn(K, dtype=torch.float64, requires_grad=True)
    M = Graph(*graph[1:], num_nodes=graph.n).operator("rw")
    dense = reference.matrix(*graph[1:], num_nodes=graph.n, variant="rw")
    M, dense = (M.T, dense.T) if transposed else (M, dense)
    # A directed graph may have no eigenbasis, so each P_k is expanded in powers.
    points = torch.linspace(-1, 1, K, dtype=torch.float64)
    values = torch.stack([BASES[basis](k, points) for k in range(K)], 1)
    powers = torch.linalg.solve(torch.vander(points, increasing=True), values) @ c
    wanted = sum(p * dense.matrix_power(k) @ x for k, p in enumerate(powers))
    out, inputs = polynomial(M, x, c, basis), [x, c, graph.weight]
    same_function(out, wanted, inputs)
    slopes = [torch.autograd.grad(y.sin().sum(), [x, c], create_graph=True) for y in (out, wanted)]
    for pair in zip(*slopes):
        same_function(*pair, inputs)


def test_weights_per_sample_sparse_features_and_half_precision():
    (edges, weight), x = symmetric(), torch.randn(2, 12, 3).double().relu()
    weights, c = torch.stack([weight, weight.exp()]), torch.randn(30).double().requires_grad_()
    each = [Graph(edges, w).scaled_laplacian() for w in weights]
    wanted = torch.stack([polynomial(L, h, c) for L, h in zip(each, x)])
    same_function(polynomial(Graph(edges, weights).scaled_laplacian(), x, c), wanted, [c])
    same_function(polynomial(each[0], x[0].to_sparse_csr(), c), wanted[0], [c])
    for dtype in torch.half, torch.bfloat16:
        out = polynomial(each[0], x[0].to(dtype), c)
        assert out.dtype == dtype
        same_function(out, wanted[0], [c], 2 * torch.finfo(dtype).eps)


def test_a_result_is_a_new_tensor_that_may_be_changed_in_place():
    L, x = Graph(PATH).scaled_laplacian(), torch.randn(3, 2, requires_grad=True)
    before = x.detach().clone()
    for c in [1.0], [1.0, 0.0]:
        out = polynomial(L, x, c).relu_()
        close(x, before)
        close(torch.autograd.grad(out.sum(), x)[0], before.relu().sign())


@pytest.mark.parametrize("variant", LAPLACIANS)
def test_the_heat_kernel(variant):
    (edges, weight), x = symmetric(), torch.randn(12, 2).double()
    times = torch.tensor([0.3, 1.0], dtype=torch.float64, requires_grad=True)
    top = gcn_ext.lambda_max(edges, weight, variant=variant)
    L = Graph(edges, weight).scaled_laplacian(variant, top)
    c = chebyshev_coefficients(lambda t: torch.exp(-t[:, None] * times), 30, top)
    dense = laplacian(edges, weight, variant)
    wanted = torch.stack([torch.matrix_exp(-t * dense) @ h for t, h in zip(times, x.T)], 1)
    same_function(polynomial(L, x, c), wanted, [times])


@pytest.mark.parametrize("K", [1, 2, 9])
def test_coefficients_interpolate_at_the_chebyshev_nodes(K):
    wanted = chebyshev.chebinterpolate(lambda t: abs(t - 0.3), K - 1)
    close(chebyshev_coefficients(lambda t: (t - 1.3).abs(), K), torch.from_numpy(wanted))


def test_bad_input():
    L, x = Graph(PATH).scaled_laplacian(), torch.ones(3, 2)
    rectangular = Graph.from_matrix(x.T.to_sparse()).operator("sum")
    for message, call in [
        ("`M`", lambda: polynomial(L.to_dense(), x, [1])),
        ("`M`", lambda: polynomial(rectangular, x, [1])),
        ("num_nodes", lambda: polynomial(L, x[:2], [1])),
        ("`coefficients`", lambda: polynomial(L, x, [])),
        ("`coefficients`", lambda: polynomial(L, x, 1.0)),
        ("`coefficients`", lambda: polynomial(L, x, torch.ones(4, 3))),
        ("`basis`", lambda: polynomial(L, x, [1], "jacobi")),
        ("`basis`", lambda: polynomial(L, x, [1], ("jacobi", -1, 0))),
        ("`K`", lambda: chebyshev_coefficients(torch.exp, 0)),
        ("`lambda_max`", lambda: chebyshev_coefficients(torch.exp, 3, "exact")),
        ("`g`", lambda: chebyshev_coefficients(torch.ones(3), 3)),
        ("`g`", lambda: chebyshev_coefficients(torch.sum, 3)),
        ("`g`", lambda: chebyshev_coefficients(lambda t: (t - 1).log(), 3)),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()


def learned(adapter, K=6, **options):
    layer = adapter.ready(adapter.module.ChebIIConv(K, **options))
    layer.weight.data = torch.rand_like(layer.weight)
    layer.weight.data[K // 2] = -1  # which the ReLU makes 0
    return layer


def gain(layer, frequencies):
    """The polynomial through the layer's values, by Lagrange's formula."""
    nodes = chebyshev_nodes(len(layer.weight))
    own = torch.eye(len(nodes), dtype=torch.bool)
    factors = (frequencies[:, None, None] - nodes) / (nodes[:, None] - nodes)
    return factors.masked_fill(own, 1).prod(-1) @ layer.weight.relu().cpu()


@pytest.mark.parametrize("variant", LAPLACIANS)
@pytest.mark.parametrize("lambda_max", [None, 30.0, "exact"])
def test_chebiiconv_takes_its_values_at_the_nodes(every_route, variant, lambda_max):
    layer = learned(every_route, variant=variant, lambda_max=lambda_max)
    (edges, weight), x = symmetric(), torch.randn(12, 3).double().requires_grad_()
    dense = laplacian(edges, weight, variant)
    values, U = (part.real for part in torch.linalg.eig(dense))
    default = 2 * dense.diagonal().max() if variant == "laplacian" else 2
    top = {None: default, "exact": values.max()}.get(lambda_max, lambda_max)
    wanted = U @ (gain(layer, values / top)[:, None] * torch.linalg.solve(U, x))
    tolerance = 1e-3 if lambda_max == "exact" else 1e-9
    same_function(every_route(layer, x, edges, weight), wanted, [x, layer.weight], tolerance)


def test_chebiiconv_starts_as_the_identity_and_gives_each_graph_its_own_lambda(adapter):
    layer, x = learned(adapter, variant="laplacian"), torch.randn(6, 2).double()
    both = adapter(layer, x, torch.cat([PATH, PATH + 3], 1), sizes=[3, 3], lambda_max=[3, 5])
    alone = [adapter(layer, h, PATH, lambda_max=top) for h, top in zip(x.chunk(2), (3, 5))]
    close(both, torch.cat(alone))
    assert list(layer.state_dict()) == ["weight"]
    layer.reset_parameters()
    for fresh in layer, adapter.ready(adapter.module.ChebIIConv(1)):
        close(adapter(fresh, x[:3], PATH), x[:3])
    for name, value in {"K": 0, "variant": "sym", "lambda_max": 0}.items():
        with pytest.raises(ValueError, match=f"`{name}`"):
            adapter.module.ChebIIConv(**{"K": 3, name: value})


def test_chebnetii_is_linear_layers_and_then_the_filter(adapter):
    rates = {"input_dropout": 0.2, "dropout": 0.4, "filter_dropout": 0.6}
    model = adapter.ready(adapter.module.ChebNetII(4, 5, 3, 2, **rates))
    assert model.filter.weight.shape == (11,)
    model.filter.weight.data.uniform_()
    (edges, weight), x = symmetric(), torch.randn(12, 4).double()
    values, U = torch.linalg.eigh(laplacian(edges, weight))
    for training in True, False:
        h, _ = x.to(adapter.device), torch.manual_seed(1)
        for i, lin in enumerate(model.lins):
            h = lin(torch.dropout(h.relu() if i else h, 0.4 if i else 0.2, training))
        h = torch.dropout(h, 0.6, training).cpu()
        wanted = U @ (gain(model.filter, values / 2)[:, None] * (U.T @ h))
        for features in [x] if training else [x, x.to_sparse_csr(), x.to_sparse_coo()]:
            torch.manual_seed(1)
            with adapter.context():
                graph, inputs = adapter.graph(edges, 12), features.to(adapter.device)
                inputs = (inputs, graph) if adapter.name == "pyg" else (graph, inputs)
                out = model.train(training)(*inputs, weight.to(adapter.device))
            same_function(out, wanted, list(model.parameters()))


def test_a_response_is_what_the_layer_does_to_an_eigenvector(adapter):
    edges, weight = symmetric()
    values, U = torch.linalg.eigh(laplacian(edges, weight))
    options = {"variant": "laplacian_sym", "lambda_max": 2.5}
    temporal = adapter.ready(adapter.module.TemporalChebConv(3, 2, 4, activation=None, **options))
    x = torch.randn(12, 3).double()
    for layer in learned(adapter, **options), adapter.cheb(3, 2, 4, **options), temporal:
        gains = layer.response(values / 2.5).cpu()
        assert not gains.requires_grad
        close(layer.response((values / 2.5).tolist()), gains)
        if layer is temporal:
            out = adapter(layer, x[None, ..., None], edges, weight)[0, ..., 0]
        else:
            out = adapter(layer, x, edges, weight) - adapter(layer, 0 * x, edges, weight)
        close(
            U.T @ out,
            torch.einsum("ni,n->ni" if gains.dim() == 1 else "ni,nio->no", U.T @ x, gains),
        )
        with pytest.raises(ValueError, match="`frequencies`"):
            layer.response([torch.nan])


@pytest.mark.pyg
@pytest.mark.skipif(torch.__version__ < "2.11", reason="only eager use is tested on old torch")
def test_chebnetii_compiles_and_exports():
    model = gcn_ext.pyg.ChebNetII(3, 4, 2, 2, K=3).double()
    model.filter.weight.data.uniform_()
    first, other = (
        (g.features(3).detach(), *g[1:]) for g in (random_graph(), random_graph(17, 60))
    )
    out = torch.compile(model, backend="aot_eager", fullgraph=True)(*first)
    same_function(out, model(*first), list(model.parameters()), retain=False)
    nodes, edges = torch.export.Dim("nodes"), torch.export.Dim("edges")
    program = torch.export.export(model, first, dynamic_shapes=({0: nodes}, {1: edges}, {0: edges}))
    close(program.module()(*other), model(*other))


def test_memory_in_training_does_not_grow_with_K(fused):
    edges, weight = (t.to(fused.device) for t in symmetric(500))
    x = torch.randn(500, 32, device=fused.device, requires_grad=True)
    graph, L = fused.graph(edges, 500), Graph(edges, weight).scaled_laplacian()

    def step(K, basis):
        if basis is None:
            layer = fused.ready(fused.module.ChebIIConv(K), x.dtype)
            out = fused.call(layer, x, graph, weight)
        else:
            out = polynomial(L, x, x.new_ones(K, 32, requires_grad=True), basis)
        out.square().sum().backward()

    for basis in None, ("jacobi", 1, 0.5):
        step(3, basis)  # prepares the graph
        short, long = (
            measure.peak_bytes(functools.partial(step, K, basis), x.device) for K in (5, 25)
        )
        assert x.nbytes < long < short + x.nbytes


@pytest.mark.parametrize("layer", ["appnp", "chebnet2"])
def test_the_example(adapter, layer, tmp_path, monkeypatch, capsys):
    examples, plot = Path(__file__).parent.parent / "examples", tmp_path / "filter.png"
    flags = f"--framework {adapter.name} --device {adapter.device} --layer {layer} --epochs 30"
    flags += " --dataset karate"
    plotted = ["--plot", str(plot)] * (layer == "chebnet2")
    monkeypatch.syspath_prepend(examples)
    monkeypatch.setattr(sys, "argv", ["node_classification.py", *flags.split(), *plotted])
    runpy.run_path(str(examples / "node_classification.py"), run_name="__main__")
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    scores = {row[0]: float(row[1]) for row in rows[3:] if row[0] != "Saved"}
    if layer == "appnp":
        assert scores["sym"] == scores["built-in"] > 80
    else:
        assert list(scores) == ["laplacian_sym"]
        assert plot.stat().st_size > 10_000
