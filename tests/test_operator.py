"""`Operator` is the dense reference's matrix, on every route and in every later mode."""

import copy
import pickle

import numpy as np
import pytest
import torch
from adapters import Adapter, close, same_function
from hypothesis import given
from hypothesis import strategies as st
from strategies import LAPLACIANS, PATH, VARIANTS, Drawn, batches, graphs, joined, random_graph
from torch import func
from torch.utils import checkpoint

import gcn_ext
from gcn_ext import Graph, reference

routes = pytest.mark.parametrize("route", ["auto", "framework", "per_edge"])
learnables = pytest.mark.parametrize("learnable", [False, True], ids=["constant", "learnable"])
recent = pytest.mark.skipif(
    torch.__version__ < "2.11", reason="only eager use is tested on old torch"
)
SIZES = st.sampled_from([None, 40, 4095, 4096])  # for `padded`
# The dimensions of x before and after its nodes.
SHAPES = st.sampled_from([((), ()), ((), (3,)), ((2,), (3,)), ((2, 1), (1,)), ((), (0,))])
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}


def padded(graph, edges):
    """`graph` beside 100 more nodes, with so many edges in all.

    That is sparse enough not to be multiplied densely. NumPy prepares it below 4,096 edges.
    """
    if edges is None:
        return graph
    more = edges - graph.edge_index.size(1)
    src, step = torch.randint(100, (more,)), torch.randint(1, 100, (more,))
    rest = Drawn(100, torch.stack([src, (src + step) % 100]), 0.5 + torch.rand(more).double())
    whole, _ = joined([graph, rest])
    if graph.weight is None:
        return whole
    return whole._replace(weight=whole.weight.detach().requires_grad_(graph.weight.requires_grad))


def matrix(graph, variant="sym"):
    return reference.matrix(*graph[1:], num_nodes=graph.n, variant=variant)


def scaled(graph, variant="laplacian_sym", lambda_max=None):
    """L̃, as the term T₁ of the reference's filter."""
    eye = torch.eye(graph.n, dtype=torch.float64)
    options = {"edge_weight": graph.weight, "variant": variant, "lambda_max": lambda_max}
    return reference.chebyshev(eye, graph.edge_index, [0 * eye, eye], **options)


def held(graph, device="cpu", **options):
    weight = None if graph.weight is None else graph.weight.to(device)
    return Graph(graph.edge_index.to(device), weight, num_nodes=graph.n, **options)


def same_to_second_order(actual, wanted, inputs):
    same_function(actual, wanted, inputs)
    inputs = [t for t in inputs if t is not None and t.requires_grad]
    slopes = []
    for out in actual, wanted:
        loss = out.sin().sum().cpu() + sum(t.square().sum() for t in inputs)
        parts = torch.autograd.grad(loss, inputs, create_graph=True)
        slopes.append(torch.cat([part.flatten() for part in parts]))
    same_function(*slopes, inputs, 1e-8)


@routes
@given(SIZES, graphs(zeros=True), st.sampled_from(VARIANTS), SHAPES, st.booleans())
def test_a_product_is_the_dense_one(device, route, edges, graph, variant, shape, transposed):
    graph = padded(graph, edges)
    M, dense = held(graph, device).operator(variant), matrix(graph, variant)
    M, dense = (M.T, dense.T) if transposed else (M.T.T, dense)
    x = torch.randn(*shape[0], graph.n, *shape[1], dtype=torch.float64, requires_grad=True)
    with gcn_ext.use_kernel(route):
        out = M @ x.to(device)
        close(M.matmul(x.to(device)), out)
        same_to_second_order(out, dense @ x, [x, graph.weight])
    assert M.shape == dense.shape
    close(M.to_dense(torch.float64), dense)


@routes
@given(
    batches(min_nodes=1),
    SIZES,
    st.sampled_from(LAPLACIANS),
    st.sampled_from([None, "exact", 3, 2.5, np.float32(1.5), list, np.array, torch.tensor]),
    st.booleans(),
)
def test_each_graph_of_a_batch_is_scaled_by_its_own_lambda(
    device, route, parts, edges, variant, form, transposed
):
    parts = [padded(parts[0], edges), *parts[1:]]
    each = [1.5 + i if callable(form) else form for i in range(len(parts))]
    graph, sizes = joined(parts)
    batch = torch.repeat_interleave(torch.tensor(sizes, device=device))
    L = held(graph, device, batch=batch).scaled_laplacian(
        variant, form(each) if callable(form) else form
    )
    dense = torch.block_diag(*[scaled(part, variant, value) for part, value in zip(parts, each)])
    L, dense = (L.T, dense.T) if transposed else (L, dense)
    x = graph.features(2)
    with gcn_ext.use_kernel(route):
        out = L @ x.to(device)
        if isinstance(form, str):
            same_function(out, dense.detach() @ x, [x], 2e-4)
        else:
            same_to_second_order(out, dense @ x, [x, *[part.weight for part in parts]])
    close(L.to_dense(), dense, 2e-4)


@routes
@pytest.mark.parametrize("variant", LAPLACIANS)
def test_lambda_has_a_gradient_whether_it_is_given_or_exact(route, variant):
    graph, value = random_graph(), torch.tensor(2.5, dtype=torch.float64, requires_grad=True)
    x, weight = graph.features(2), graph.weight.requires_grad_()
    with gcn_ext.use_kernel(route):
        out = held(graph).scaled_laplacian(variant, value) @ x
        same_to_second_order(out, scaled(graph, variant, value) @ x, [x, weight, value])
        out = held(graph).scaled_laplacian(variant, "exact") @ x
        same_function(out, scaled(graph, variant, "exact") @ x, [x, weight], 1e-4)


@routes
@pytest.mark.parametrize("edges", [None, 50, 4096])
@pytest.mark.parametrize("weights", [None, torch.int64, torch.float16, torch.float64])
def test_one_operator_answers_in_the_dtype_of_each_x(device, route, edges, weights):
    graph = padded(random_graph(6), edges)
    graph = graph._replace(weight=weights and (3 * graph.weight).to(weights))
    M, dense = held(graph, device).operator(), matrix(graph)
    assert M.to_dense().dtype == (torch.float64 if weights == torch.float64 else torch.float32)
    for dtype in torch.bfloat16, torch.float32, torch.float64, torch.float16:
        x = torch.randn(graph.n, 2).to(dtype).requires_grad_()
        with gcn_ext.use_kernel(route):
            out = M @ x.to(device)
        assert out.dtype == dtype
        same_function(out, dense @ x.double(), [x], TOLERANCES[dtype])


@routes
def test_sparse_and_strided_features(route):
    graph = padded(random_graph(), 200)
    M, dense, x = held(graph).operator(), matrix(graph), graph.features(4).detach().relu()
    for other in x.to_sparse(), x.to_sparse_csr(), x.T.contiguous().T, x[:1].expand_as(x), x[:, 1]:
        with gcn_ext.use_kernel(route):
            close(M @ other, dense @ other.to_dense())


@routes
@pytest.mark.parametrize("edges", [None, 200])
def test_results_may_be_written_over(route, edges):
    graph = padded(random_graph(4), edges)
    M, dense, x = held(graph).operator(), matrix(graph), graph.features(2)
    with gcn_ext.use_kernel(route):
        for _ in range(2):
            same_function((M @ x).relu_(), (dense @ x).relu(), [x])
            M.to_dense().zero_()


def selectively(function, x):
    def contexts():
        return checkpoint.create_selective_checkpoint_contexts(lambda *_, **__: True)

    return checkpoint.checkpoint(function, x, use_reentrant=False, context_fn=contexts)


def inside(context):
    def run(function, *args):
        with context():
            return function(*args)

    return run


# Each returns `function(x)`, which is linear.
MODES = {
    "eager": lambda function, x: function(x),
    "no_grad": inside(torch.no_grad),
    "inference": inside(torch.inference_mode),
    "autocast": inside(lambda: torch.autocast("cpu")),
    "default device": inside(lambda: torch.device("meta")),
    "vmap": lambda function, x: func.vmap(function, 1, 1)(x),
    "jvp": lambda function, x: func.jvp(function, (x,), (x,))[1],
    "jacrev": lambda function, x: torch.tensordot(func.jacrev(function)(x), x),
    "checkpoint": lambda function, x: checkpoint.checkpoint(function, x, use_reentrant=False),
    "selective": selectively,
}


@recent
@learnables
@pytest.mark.parametrize(
    ("edges", "dtype"), [(None, torch.float32), (50, torch.float64), (4096, torch.float32)]
)
@pytest.mark.parametrize("first", MODES)
def test_a_held_operator_works_in_one_mode_after_another(first, edges, dtype, learnable):
    graph = padded(random_graph(6), edges)
    x = torch.randn(graph.n, 2, dtype=dtype, requires_grad=True)
    inputs = [x, graph.weight.requires_grad_()] if learnable else [x]
    M = held(graph).scaled_laplacian("laplacian").T
    wanted = scaled(graph, "laplacian").T @ x.double()
    slopes = torch.autograd.grad(wanted.sin().sum(), inputs)
    for name in first, "eager", "selective", "inference", "vmap", "autocast":
        close(out := MODES[name](M.matmul, x), wanted, 1e-5)
        assert out.dtype == dtype
        if name not in ("no_grad", "inference"):
            for pair in zip(torch.autograd.grad(out.sin().sum(), inputs), slopes):
                close(*pair, 1e-5)


@routes
@learnables
@pytest.mark.parametrize("edges", [None, 50, 4096])
@pytest.mark.parametrize("mode", ["no_grad", "inference", "autocast", "default device"])
def test_the_mode_in_which_it_was_made_does_not_stick(route, mode, edges, learnable):
    drawn = padded(random_graph(6), edges)
    x, weight = drawn.features(2), drawn.weight.requires_grad_(learnable)
    graph = MODES[mode](held, drawn)
    M = MODES[mode](graph.operator, "sym")
    with gcn_ext.use_kernel(route):
        same_function(M @ x, matrix(drawn) @ x, [x])
        same_function(graph.operator() @ x, matrix(drawn) @ x, [x, weight])


@routes
@pytest.mark.parametrize("frozen", [False, True])
def test_an_operator_keeps_the_values_that_it_was_made_with(route, frozen):
    graph = padded(random_graph(), 200)
    before, value = graph.weight.clone(), torch.tensor(3.0)
    weight = torch.nn.Parameter(graph.weight, requires_grad=not frozen)
    L = held(graph._replace(weight=weight)).scaled_laplacian("laplacian_sym", value)
    for dtype in torch.float64, torch.float32, torch.float64:
        with torch.no_grad():
            weight.add_(1), value.add_(1)
        x = graph.features(2).to(dtype)
        wanted = scaled(graph._replace(weight=before), lambda_max=3.0) @ x.double()
        with gcn_ext.use_kernel(route):
            same_function(L @ x, wanted, [x], 1e-5)


def learnable(form, graph):
    """A parameter, and a function that makes an operator from it."""
    _, edges, weight = graph
    if form == "λ":
        value = torch.nn.Parameter(torch.tensor(3.0).double())
        return value, lambda: Graph(edges).scaled_laplacian(lambda_max=value)
    if form in ("dense", "sparse"):
        A = matrix(graph, "sum")
        A = torch.nn.Parameter(A if form == "dense" else A.to_sparse())
        return A, Graph.from_matrix(A).operator
    if form == "dgl samples":
        w = torch.nn.Parameter(torch.stack([weight, weight.exp()], 1).unsqueeze(-1))
        return w, Graph.from_dgl(Adapter("dgl").graph(edges, 12), w).operator
    w = torch.nn.Parameter(torch.stack([weight, weight.exp()]) if form == "samples" else weight)
    return w, lambda: Graph(edges, w).operator()


def through_data(parameter):
    """As a fused optimiser does, it leaves the version as it was."""
    values = parameter.data
    (values._values() if values.is_sparse else values).mul_(1.5)


STEPS = {
    "SGD": lambda p: torch.optim.SGD([p], 1e-3).step(),
    "fused": lambda p: torch.optim.Adam([p], 1e-3, fused=True).step(),
    "data": through_data,
}


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(
    "form",
    ["list", "samples", "dense", "sparse", "λ", pytest.param("dgl samples", marks=pytest.mark.dgl)],
)
def test_44_an_operator_that_is_held_across_a_step_raises_in_its_backward_pass(form, step):
    if step == "fused" and (form == "sparse" or torch.__version__ < "2.4"):
        pytest.skip("torch has no such optimiser")
    graph = random_graph()
    (parameter, make), x = learnable(form, graph), graph.features(2)
    M = make()
    for _ in range(3):  # gradients may add up, as long as nothing changes
        (M @ x).square().sum().backward(retain_graph=form == "sparse")
    STEPS[step](parameter)
    for stale in M, M.T:
        with pytest.raises(RuntimeError, match=r"changed in place.*`operator\(\)`.*each step"):
            (stale @ x).square().sum().backward(retain_graph=form == "sparse")
    for _ in range(2):  # as the message says
        parameter.grad = None
        (make() @ x).square().sum().backward()
        STEPS[step](parameter)


class Own(torch.nn.Module):
    """A user's layer, which holds an operator or a graph, or makes both at every call."""

    def __init__(self, holds, graph, learnable):
        super().__init__()
        self.weight = torch.nn.Parameter(graph.weight) if learnable else graph.weight
        self.graph = None if holds == "nothing" else held(graph._replace(weight=self.weight))
        self.pair = self.operators(self.graph) if holds == "operator" else None

    def operators(self, graph):
        return graph.operator("rw"), graph.scaled_laplacian("laplacian")

    def forward(self, x, edge_index):
        graph = self.graph or Graph(edge_index, self.weight, num_nodes=x.size(0))
        M, L = self.pair or self.operators(graph)
        return L.T.matmul(M.matmul(x).sin())

    def dense(self, x, edge_index):
        graph = Drawn(len(x), edge_index, self.weight)
        return scaled(graph, "laplacian").T @ (matrix(graph, "rw") @ x).sin()


holders = pytest.mark.parametrize("holds", ["operator", "graph", "nothing"])


@recent
@holders
@learnables
def test_compile_whole(holds, learnable):
    torch.compiler.reset()
    graph = random_graph(20)
    layer, edges = Own(holds, graph, learnable), graph.edge_index
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    for call in compiled, compiled, layer, compiled:
        x = graph.features(2)
        same_function(call(x, edges), layer.dense(x, edges), [x, layer.weight], retain=False)
        if holds == "nothing":
            edges.data[0, :9] = torch.randint(20, (9,))
        if holds == "nothing" or (holds == "graph" and learnable):
            layer.weight.data[:9] += 1


@recent
@pytest.mark.parametrize("holds", ["operator", "graph"])
def test_compiled_code_tells_one_held_graph_from_another(holds):
    torch.compiler.reset()
    compiled = torch.compile(lambda f, x: f(x, None), backend="eager", fullgraph=True)
    for graph in random_graph(20), random_graph(20), padded(random_graph(), 4096):
        layer, x = Own(holds, graph, False), graph.features(2)
        same_function(compiled(layer, x), layer.dense(x, graph.edge_index), [x])


@recent
@holders
@learnables
@pytest.mark.parametrize("strict", [False, True])
def test_export_has_standard_operators_and_leaves_the_layer_usable(holds, learnable, strict):
    graph = random_graph(20)
    layer, edges, x = Own(holds, graph, learnable), graph.edge_index, graph.features(2).detach()
    program = torch.export.export(layer, (x.cos(), edges), strict=strict)
    assert "ops.gcn_ext" not in program.graph_module.code
    edges = random_graph(20).edge_index if holds == "nothing" else edges
    close(program.module()(x, edges), layer.dense(x, edges))
    same_function(layer(x.requires_grad_(), edges), layer.dense(x, edges), [x, layer.weight])


@recent
def test_transforms_reach_the_weights_of_a_graph_made_inside_them():
    n, edges, weight = random_graph()
    x, stack = torch.randn(n, 2).double(), torch.stack([weight, weight.exp()])

    def ours(weight):
        return Graph(edges, weight).operator() @ x

    def dense(weight):
        return matrix(Drawn(n, edges, weight)) @ x

    close(func.vmap(ours)(stack), torch.stack([dense(w) for w in stack]))
    for transform in func.jacrev, func.jacfwd:
        close(transform(ours)(weight), torch.autograd.functional.jacobian(dense, weight))


@holders
@learnables
@pytest.mark.parametrize("route", ["auto", "framework"])
@pytest.mark.parametrize("how", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_a_used_layer_can_be_copied_whatever_it_holds(holds, learnable, route, how):
    graph = random_graph(20)
    layer, edges, x = Own(holds, graph, learnable), graph.edge_index, graph.features(2)
    if holds == "operator" and learnable:
        with torch.no_grad():  # torch copies no tensor that has a history
            layer.pair = layer.operators(layer.graph)
    with gcn_ext.use_kernel(route):
        layer(x, edges).sum().backward()
        same_function(how(layer)(x, edges), layer.dense(x, edges), [x])


@recent
@pytest.mark.parametrize("mode", ["vmap", "jvp", "jacrev"])
@pytest.mark.parametrize("weighted", [False, True])
def test_51_nothing_that_a_transform_made_is_kept(mode, weighted):
    graph = random_graph()
    graph, x = graph if weighted else graph._replace(weight=None), graph.features(2).detach()
    fresh = held(graph._replace(edge_index=graph.edge_index.clone())).operator()
    for M in copy.deepcopy(fresh), pickle.loads(pickle.dumps(fresh)), fresh:
        MODES[mode](M.matmul, x)
        close(copy.deepcopy(M) @ x, matrix(graph) @ x)
        close(pickle.loads(pickle.dumps(M)) @ x, matrix(graph) @ x)


@pytest.mark.parametrize("edges", [None, 4096])
@pytest.mark.parametrize("variant", ["sum", "sym"])
def test_41_sending_a_graph_to_another_process_leaves_the_senders_as_it_was(edges, variant):
    from multiprocessing.reduction import ForkingPickler

    drawn = padded(random_graph(30, 60), edges)
    graph, x = held(drawn), drawn.features(2)
    M = graph.operator(variant)
    sent = [pickle.loads(ForkingPickler.dumps(value)) for value in (graph, M)]  # as a queue does
    litter = [torch.full_like(drawn.weight, torch.nan) for _ in range(200)]  # in what was freed
    for each in M, graph.operator(variant), sent[0].operator(variant), sent[1]:
        same_function(each @ x, matrix(drawn, variant) @ x, [x])
    assert litter


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda g: g.operator("gcn"), ValueError, "`variant`.*'sym'.*'gcn'"),
        (lambda g: g.operator(None), ValueError, "`variant`.*None"),
        (lambda g: g.scaled_laplacian("sym"), ValueError, "`variant`.*'laplacian_sym'"),
        (lambda g: g.scaled_laplacian(2.0), ValueError, "`variant`.*2.0"),
        (lambda g: g.scaled_laplacian(lambda_max=0), ValueError, "`lambda_max`.*positive"),
        (lambda g: g.scaled_laplacian(lambda_max="max"), ValueError, "`lambda_max`.*'exact'"),
        (lambda g: g.scaled_laplacian(lambda_max=[2, 2]), ValueError, "2 entries.*1 graph"),
        (lambda g: g.scaled_laplacian(lambda_max=-torch.ones(1)), ValueError, "positive"),
        (lambda g: g.operator() @ torch.ones(4, 2), ValueError, "4 nodes.*`num_nodes` is 3"),
        (lambda g: g.operator().T @ torch.ones(2), ValueError, "2 nodes.*`num_nodes` is 3"),
        (lambda g: g.operator() @ torch.ones(3, 2, 2), ValueError, "`num_nodes` is 3"),
        (lambda g: g.operator() @ torch.ones(()), ValueError, r"`x`.*shape \[\]"),
        (lambda g: g.operator() @ torch.ones(3).long(), TypeError, r"`x`.*\[3\].*int64.*float"),
        (lambda g: g.operator() @ np.ones((3, 2)), TypeError, "`x`.*ndarray.*as_tensor"),
        (lambda g: g.operator() @ g.operator(), TypeError, "`x`.*Operator"),
        (lambda g: g.operator() @ torch.ones(3, device="meta"), ValueError, "`x` is on meta"),
        (lambda g: g.operator().to_dense(torch.int64), TypeError, "`dtype`.*int64"),
        (lambda g: Graph(PATH, torch.tensor([-2, -2, 1, 1])).operator(), ValueError, "node 0"),
    ],
)
def test_bad_input_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call(Graph(PATH))


class Weighted(torch.nn.Module):
    def __init__(self, graph):
        super().__init__()
        self.graph = Graph(graph.edge_index, num_nodes=graph.n)
        self.weight = torch.nn.Parameter(graph.weight.detach().clone())

    def forward(self, x):
        L = self.graph.scaled_laplacian(lambda_max=2.0, edge_weight=self.weight)
        return self.graph.operator("rw", edge_weight=self.weight).matmul(L.matmul(x))


@pytest.mark.parametrize("how", ["functional_call", "assign", "parametrisation", "compile"])
def test_weights_given_to_an_operator_follow_a_modules_own(how):
    graph = random_graph()
    module, x, other = Weighted(graph), graph.features(2), graph.weight.detach().exp()
    module(x)
    if how == "functional_call":
        out = torch.func.functional_call(module, {"weight": other.requires_grad_()}, x)
        assert torch.autograd.grad(out.sum(), other)[0].any()
    elif how == "parametrisation":
        torch.nn.utils.parametrize.register_parametrization(module, "weight", torch.nn.Softplus())
        out, other = module(x), module.weight
    else:
        module.load_state_dict({"weight": other}, assign=True)
        out = (
            torch.compile(module, backend="eager", fullgraph=True)(x)
            if how == "compile"
            else module(x)
        )
    M, L = (
        reference.matrix(graph.edge_index, other, num_nodes=graph.n, variant=variant)
        for variant in ("rw", "laplacian_sym")
    )
    close(out, M @ (L @ x - x))


def test_an_operator_keeps_the_weights_that_it_was_given():
    n, edges, weight = random_graph()
    graph, x = Graph(edges, num_nodes=n), torch.ones(n).double()
    for given_weight in weight.detach().clone(), torch.nn.Parameter(weight.detach().clone()):
        M = graph.operator("sum", edge_weight=given_weight)
        wanted = reference.adjacency(edges, weight, num_nodes=n) @ x
        with torch.no_grad():
            given_weight.zero_()
        close(M @ x, wanted)
    with pytest.raises(RuntimeError, match="changed in place"):
        (M @ x).sum().backward()
    close(graph.operator("sum") @ x, edges[1].bincount(minlength=n).double())
    with pytest.raises(ValueError, match="holds its own weights"):
        Graph(edges, weight).operator(edge_weight=weight)
    with pytest.raises(ValueError, match="one number per edge"):
        graph.operator(edge_weight=weight[1:])
