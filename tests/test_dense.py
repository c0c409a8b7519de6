"""Dense adjacency matrices: constant or learned, for all samples or for each."""

import copy
import io
import itertools
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from adapters import Adapter, close, same_function
from strategies import LAPLACIANS, VARIANTS
from test_samples import B, build, every_layer, is_exact, run, same_to_second_order

import gcn_ext
from gcn_ext import Graph, reference
from gcn_ext.measure import peak_bytes

N = 12
KINDS = {
    "constant": torch.clone,
    "numpy": lambda A: A.numpy().copy(),
    "frozen": lambda A: torch.nn.Parameter(A, requires_grad=False),
    "learnable": torch.nn.Parameter,
}
each_shape = pytest.mark.parametrize("samples", [(), (B,)], ids=["one", "per sample"])
each_fill = pytest.mark.parametrize("share", [0.8, 0.03], ids=["full", "mostly zeros"])


def drawn(samples, share):
    """Features and a directed matrix, in which node 0 has no in-edge, 1 a loop and 2 none."""
    A = 0.2 + torch.rand(*samples, N, N, dtype=torch.float64)
    kept = torch.rand(A.shape) < share
    kept[..., 0, :] = kept[..., 2, 2] = False
    kept[..., [1, 1, 3, 4], [1, 3, 4, 1]] = True
    return torch.randn(*samples, N, B, dtype=A.dtype, requires_grad=True), A * kept


def listed(A, zeros=False):
    """The edges and weights of one matrix. With `zeros`, those off the diagonal are edges too."""
    dst, src = ((A != 0) | (zeros & ~torch.eye(len(A), dtype=torch.bool))).nonzero().T
    return torch.stack([src, dst]), A[dst, src]


def each(function, *batches):
    """`function` of one matrix, or of each sample's. The matrices come first."""
    if batches[0].ndim == 2:
        return function(*batches)
    return torch.stack([function(*sample) for sample in zip(*batches)])


def textbook(A, variant):
    """The reference matrix, with a gradient at every entry but the loops that are filled in."""

    def one(A):
        edge_index, weight = listed(A, zeros=True)
        if variant not in ("self_loop", "rw", "sym"):
            edge_index, weight = listed(torch.ones_like(A))[0], A.flatten()
        return reference.matrix(edge_index, weight, num_nodes=N, variant=variant)

    return each(one, A)


@each_shape
@each_fill
@pytest.mark.parametrize("kind", ["numpy", "frozen", "learnable"])
def test_operators_equal_the_reference_with_gradients_at_zeros(samples, share, kind, device):
    x, A = drawn(samples, share)
    given = KINDS[kind](A)
    A, graph = torch.as_tensor(given), Graph.from_matrix(given).to(device)
    assert (graph.num_nodes, graph.num_edges) == (N, A.count_nonzero())
    for i, variant in enumerate(VARIANTS):
        M, wanted, h = graph.operator(variant), textbook(A, variant), x.to(device)
        assert M.shape == A.shape
        with gcn_ext.use_kernel(["auto", "framework", "per_edge"][i % 3]):
            actual = torch.cat([M.to_dense(), M @ h, M.T @ h], -1)
            close(M @ h.flatten()[:N], wanted @ x.flatten()[:N])
            close(M @ h.expand(2, B, N, B), wanted @ x.expand(2, B, N, B))
        same_to_second_order(actual, torch.cat([wanted, wanted @ x, wanted.mT @ x], -1), [x, A])


@each_shape
@each_fill
@pytest.mark.parametrize("kind", ["constant", "learnable"])
def test_every_layer_gives_the_edge_lists_result(adapter, samples, share, kind):
    agrees_with_the_edge_list(adapter, every_layer(adapter), samples, share, kind)


@each_shape
@pytest.mark.parametrize(
    ("share", "kind"), [(0.03, "constant"), (0.8, "frozen"), (0.5, "learnable")]
)
def test_every_route_gives_the_edge_lists_result(every_route, samples, share, kind):
    layers = itertools.islice(every_layer(every_route), 0, None, 5)
    agrees_with_the_edge_list(every_route, layers, samples, share, kind)


def agrees_with_the_edge_list(adapter, layers, samples, share, kind):
    x, A = drawn(samples, share)
    graph = Graph.from_matrix(A := KINDS[kind](A))
    if A.requires_grad:
        A.register_hook(lambda gradient: gradient * (A != 0))  # the list has no more
    for layer in layers:

        def one(A, x, layer=layer):
            edge_index, weight = listed(A)
            return run(adapter, layer, x, adapter.graph(edge_index, N), weight)

        same_function(run(adapter, layer, x, graph), each(one, A, x), [x, A, *layer.parameters()])


@each_shape
def test_every_layer_gives_the_zeros_their_gradient(adapter, samples):
    x, A = drawn(samples, 0.5)
    A = (A + torch.eye(N).roll(1, 0)).requires_grad_()
    for layer in every_layer(adapter):
        if type(layer).__name__ == "GraphClassifier":  # its matching would see other edges
            continue
        if adapter.name == "dgl" and "variant" not in repr(layer):  # DGL would count listed zeros
            continue

        def one(A, x, layer=layer):
            edge_index, weight = listed(A, zeros=True)
            return run(adapter, layer, x, adapter.graph(edge_index, N), weight)

        outs = run(adapter, layer, x, Graph.from_matrix(A)), each(one, A, x)
        actual, wanted = (torch.autograd.grad(out.sin().sum(), A)[0] for out in outs)
        links = ~torch.eye(N, dtype=torch.bool)
        close(actual * links, wanted * links, 1e-6 if is_exact(layer) else 1e-9)
        assert actual[(A == 0) & links].any()


def test_a_zero_on_the_diagonal_is_no_loop_but_a_listed_zero_is():
    A, x = torch.tensor([[0.0, 2], [0, 3]], requires_grad=True), torch.tensor([1.0, 10])
    for variant, wanted, slope in ("self_loop", [21, 30], 0), ("sum", [20, 30], 1):
        out = Graph.from_matrix(A).operator(variant) @ x
        assert out.tolist() == wanted
        assert torch.autograd.grad(out.sum(), A)[0].tolist() == [[slope, 10], [1, 10]]
    every_pair = Graph(listed(torch.ones(2, 2))[0], A.flatten())
    assert (every_pair.operator("self_loop") @ x).tolist() == [20, 30]


@each_shape
@each_fill
def test_each_matrix_has_its_own_lambda(samples, share):
    x, constant = drawn(samples, share)
    for A in constant, constant.clone().requires_grad_():
        for variant in LAPLACIANS:
            for value in None, 3.0, "exact":

                def one(A, x, options=(variant, value)):
                    return Graph(*listed(A), num_nodes=N).scaled_laplacian(*options) @ x

                close(Graph.from_matrix(A).scaled_laplacian(variant, value) @ x, each(one, A, x))


@each_shape
@each_fill
@pytest.mark.parametrize("kind", KINDS)
def test_only_parameters_are_followed_and_operators_keep_their_values(samples, share, kind):
    x, A = drawn(samples, share)
    given = KINDS[kind](A.clone())
    graph = Graph.from_matrix(given)
    M, before = graph.operator(), textbook(A, "sym") @ x
    torch.as_tensor(given).data[..., 0, 5] = A[..., 0, 5] = 2
    after = textbook(A, "sym") @ x
    close(M @ x, before)
    close(M @ x.float(), before, 1e-6)
    close(graph.operator() @ x, after if kind in ("frozen", "learnable") else before)
    close(Graph.from_matrix(given).operator() @ x, after)


def test_a_transposed_view_is_another_graph():
    x, A = drawn((), 0.8)
    for matrix in A, A.T, A.numpy().T, A.numpy()[::-1], A != 0, (3 * A).long(), A.half():
        wanted = torch.as_tensor(np.array(matrix)).double() @ x
        close(Graph.from_matrix(matrix).operator("sum") @ x, wanted)


def test_training_grows_the_missing_edges(adapter):
    target, x = torch.eye(5).roll(1, 0).double(), torch.eye(5).double()
    A = torch.nn.Parameter(torch.zeros_like(target), requires_grad=False)
    graph, optimiser = Graph.from_matrix(A), torch.optim.SGD([A], 0.25)
    layer = adapter.gcn(5, 5, variant="sum", bias=False, weight_initializer=torch.nn.init.eye_)
    assert not run(adapter, layer, x, graph).any()
    A.requires_grad_()
    for _ in range(25):
        optimiser.zero_grad()
        (run(adapter, layer, x, graph).cpu() - target).square().sum().backward()
        optimiser.step()
    close(A, target, 1e-6)
    assert graph.num_edges == 5


@each_shape
@each_fill
@pytest.mark.parametrize("kind", KINDS)
def test_a_model_is_saved_and_copied_with_its_matrix(samples, share, kind):
    x, A = drawn(samples, share)
    model = torch.nn.Module()
    model.A = KINDS[kind](A.clone())
    model.graph = Graph.from_matrix(model.A)
    wanted = model.graph.operator() @ x
    torch.save(model, file := io.BytesIO())
    for other in copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False):
        close(other.graph.operator() @ x, wanted)
        torch.as_tensor(other.A).data.mul_(2)
        close(
            other.graph.operator("sum") @ x, (2 if kind in ("frozen", "learnable") else 1) * A @ x
        )
    close(model.graph.operator() @ x, wanted)


def test_a_followed_matrix_changes_dtype_with_its_model():
    x, A = drawn((), 0.8)
    model = torch.nn.ParameterList([A.float()])
    graph = Graph.from_matrix(model[0])
    model.double().load_state_dict({"0": 2 * A})
    close(graph.operator("sum") @ x, 2 * A @ x)


@each_shape
def test_torch_func(adapter, samples):
    (x, A), layer = drawn(samples, 0.5), build(adapter, "ChebConv", variant="laplacian")

    def f(A, x=x):
        return run(adapter, layer, x, Graph.from_matrix(A)).sin().sum()

    (slope,) = torch.autograd.grad(f(leaf := A.clone().requires_grad_()), leaf)
    close(torch.func.grad(f)(A), slope)
    close(torch.func.jvp(f, (A,), (A.cos(),))[1], (slope * A.cos()).sum())
    close(torch.vmap(f)(torch.stack([A, 2 * A])), torch.stack([f(A), f(2 * A)]))
    held = Graph.from_matrix(A)
    slope_in_x = torch.func.grad(lambda h: run(adapter, layer, h, held).sin().sum())(x)
    close(slope_in_x, torch.autograd.grad(f(A), x)[0])


@pytest.mark.skipif(torch.__version__ < "2.11", reason="only eager use is tested on old torch")
@each_shape
@pytest.mark.parametrize("kind", ["constant", "learnable"])
@pytest.mark.parametrize("held", [False, True])
def test_compiled_products_follow_the_matrix(samples, kind, held):
    x, A = drawn(samples, 0.5)
    graph = Graph.from_matrix(A := KINDS[kind](A))

    def f(A, x):
        return (graph if held else Graph.from_matrix(A)).operator().matmul(x)

    torch.compiler.reset()
    compiled = torch.compile(f, backend="aot_eager", fullgraph=True)
    for _ in range(2):
        same_function(compiled(A, x), f(A, x), [A, x], retain=False)
        A.data[..., 0, 5] = 2


@pytest.mark.skipif(torch.__version__ < "2.11", reason="only eager use is tested on old torch")
def test_a_compiled_layer_learns_its_matrix(adapter):
    (x, A), layer = drawn((B,), 0.5), adapter.gcn(B, B, variant="sym")
    x, A = (t.detach().to(adapter.device).requires_grad_() for t in (x, A))
    graph = Graph.from_matrix(A)
    inputs = (x, graph) if adapter.name == "pyg" else (graph, x.transpose(0, 1))
    torch.compiler.reset()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=adapter.name == "pyg")
    same_function(compiled(*inputs), layer(*inputs), [A], retain=False)


@each_shape
@pytest.mark.parametrize("kind", ["constant", "learnable"])
def test_half_precision_sums_in_float32(samples, kind):
    A, x = KINDS[kind](torch.full((*samples, 300, 300), 300.0).half()), torch.ones(300, 2).half()
    with torch.autocast("cpu", torch.bfloat16):
        out = Graph.from_matrix(A).operator() @ x
    assert out.dtype == x.dtype
    assert (out == 1).all()


def dense_products(function):
    """The most entries in the first factor of any dense product that `function` makes."""
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        function()
    products = [e for e in profile.function_events if e.name == "aten::matmul"]
    return max((np.prod(e.input_shapes[0]) for e in products), default=0)


@each_shape
@pytest.mark.parametrize(("share", "dense"), [(0.9, True), (0.02, False)])
def test_the_product_is_dense_only_on_a_nearly_complete_graph(samples, share, dense):
    A, x = torch.rand(*samples, 100, 100) * (torch.rand(100, 100) < share), torch.randn(100, 8)
    edge_index, _ = listed(A.sum(0) if samples else A)
    weight = A[..., edge_index[1], edge_index[0]]
    for graph in Graph.from_matrix(A), Graph(edge_index, weight, num_nodes=100):
        M = graph.operator("sum")
        close(M @ x, A @ x, 1e-5)
        assert dense_products(lambda M=M: M @ x) == dense * A.numel()


def test_a_full_matrix_makes_no_messages(adapter):
    A = torch.rand(150, 150, device=adapter.device, requires_grad=True)
    x, layer = torch.randn(150, 128), adapter.gcn(128, 128, torch.float32, variant="sym")
    graph = Graph.from_matrix(A)
    peak = peak_bytes(lambda: run(adapter, layer, x, graph).sum().backward(), A.device)
    assert peak < 16 * A.nbytes


@pytest.mark.parametrize(
    "shape", [(0, 0), (1, 1), (4, 4), (0, 4, 4), (2, 0, 0), (2, 1, 1)], ids=str
)
@pytest.mark.parametrize("kind", ["constant", "learnable"])
def test_a_matrix_without_edges_is_no_bad_input(shape, kind):
    graph, x = Graph.from_matrix(KINDS[kind](torch.zeros(shape))), torch.randn(*shape[:-1], 2)
    close(graph.operator() @ x, x)
    for variant, value in ("laplacian", None), ("laplacian", "exact"):
        close(graph.scaled_laplacian(variant, value) @ x, -x)


@pytest.mark.parametrize("kind", KINDS)
def test_bad_matrices_are_refused(adapter, kind):
    layer = adapter.gcn(B, 2, variant="sym")

    def refused(A, message, shape=(B, N, B)):
        with pytest.raises(ValueError, match=message):
            run(adapter, layer, torch.ones(shape).double(), Graph.from_matrix(KINDS[kind](A)))

    for shape in (N,), (N, 5), (B, N, 5), (1, B, N, N):
        refused(torch.ones(shape), "square.*" + re.escape(str(list(shape))))
    refused(torch.ones(5, 5), "`num_nodes` is 5")
    refused(torch.ones(2, N, N), r"\[2\] samples.*\[3\]")
    refused(torch.ones(B, N, N), r"\[3\] samples", (N, B))
    for A in torch.zeros(N, N), torch.ones(B, N, N):
        for bad in torch.nan, torch.inf:
            A[..., 4, 7] = bad
            refused(A, r"`matrix` must be finite.*4, 7\]")
        A[..., 4, 7] = -99
        refused(A, "node 4 a negative degree")


def test_a_matrix_that_training_spoils_is_refused():
    graph = Graph.from_matrix(A := torch.nn.Parameter(torch.ones(3, 3)))
    A.data[1, 2] = torch.nan
    with pytest.raises(ValueError, match=r"`matrix` must be finite.*\[1, 2\]"):
        graph.operator()


@pytest.mark.pyg
@each_shape
@pytest.mark.parametrize("kind", ["constant", "learnable"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("GCNConv", {"flow": "target_to_source"}),
        ("GCNConv", {"improved": True}),
        ("GCNConv", {"normalize": False}),
        ("GCNConv", {"aggr": "mean"}),
        ("GCNConv", {"aggr": "min"}),
        ("ChebConv", {"normalization": None}),
        ("ChebConv", {"normalization": "rw", "flow": "target_to_source"}),
    ],
    ids=str,
)
def test_pyg_options_mean_what_they_do_on_the_edge_list(samples, kind, name, options):
    layer, (x, A) = build(Adapter("pyg"), name, **options), drawn(samples, 0.5)
    graph = Graph.from_matrix(A := KINDS[kind](A))
    close(layer(x, graph), each(lambda A, x: layer(x, *listed(A)), A, x))


@each_shape
@pytest.mark.parametrize("kind", ["constant", "learnable"])
def test_given_degrees_and_dropped_entries(adapter, samples, kind):
    x, A = drawn(samples, 0.5)
    graph, degree = Graph.from_matrix(A := KINDS[kind](A)), 20 + torch.rand(N).to(adapter.device)
    layer = adapter.gcn(B, 2, variant="sym")
    wanted = each(lambda A, x: adapter(layer, x, *listed(A), degree=degree), A, x)
    close(run(adapter, layer, x, graph, degree=degree), wanted)

    name, option = ("APPNP", "dropout") if adapter.name == "pyg" else ("APPNPConv", "edge_drop")
    whole = run(adapter, build(adapter, name), x, graph)
    close(run(adapter, build(adapter, name, **{option: 1e-12}), x, graph), whole)
    close(run(adapter, build(adapter, name, **{option: 1.0}), x, graph), 0.2 * x)


def test_the_traffic_example_learns_its_adjacency(adapter, tmp_path, monkeypatch, capsys):
    examples = Path(__file__).parent.parent / "examples"
    flags = f"--learn-adjacency --epochs 1 --framework {adapter.name} --device {adapter.device}"
    monkeypatch.setattr("sys.argv", ["traffic_forecast.py", *flags.split()])
    monkeypatch.delenv("GCN_EXT_DATA", raising=False)
    monkeypatch.syspath_prepend(examples)
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(examples / "traffic_forecast.py"), run_name="__main__")
    output = capsys.readouterr().out
    error = dict(re.findall(r"^([a-z ]+?) +\S+ +(\d\.\d+)$", output, re.M))
    assert error["with the graph"] != error["learned graph"]
    assert float(error["learned graph"]) < float(error["last value"])
    assert int(re.search(r"grew (\d+) edges", output)[1]) > 0
