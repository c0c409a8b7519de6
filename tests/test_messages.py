"""Doing what an error message says gives the right numbers. The code comes from the message."""

import importlib
import re

import numpy as np
import pytest
import scipy.sparse
import torch
from adapters import Adapter, close, expected, parameters, same_function

import gcn_ext
from gcn_ext import Graph, reference

N = 4
EDGES = torch.tensor([[0, 0, 1, 2, 3, 3], [1, 2, 2, 3, 0, 1]])  # directed, so a transpose shows
WEIGHT = torch.tensor([0.5, 1.5, 2.5, 0.25, 3, 1.25])
A = torch.zeros(N, N).index_put((EDGES[1], EDGES[0]), WEIGHT)
X = torch.tensor([[1.0], [2], [4], [8]])
PYG, DGL = Adapter("pyg"), Adapter("dgl")
REFUSALS = (ValueError, TypeError, IndexError)


def snippets(call, *args, **kwargs):
    """The code in the message with which `call` refuses, after its first sentence."""
    with pytest.raises(REFUSALS) as caught:
        call(*args, **kwargs)
    return re.findall("`(.+?)`", str(caught.value).split(". ", 1)[-1])


def value(code, **names):
    return eval(code, {"torch": torch, "gcn_ext": gcn_ext, "N": N, **names})


def keywords(code, **names):
    return value(f"dict({code})", **names)


def followed(call, name, given, steps=1):
    """`call` of what its message says to pass in place of `given`, which it calls `name`."""
    for _ in range(steps):
        found = snippets(call, given)
        assert found, "the message suggests no code"
        given = value(found[0], **{name: given})
    return call(given)


def gcn(adapter, **options):
    return adapter.gcn(1, 2, torch.float32, **{"variant": "sym"} | options)


def right(actual, layer, x=X, edges=EDGES, weight=None):
    close(actual, expected(layer, x, edges, weight), 1e-5)


@pytest.fixture
def adapter(adapter):
    if adapter.device != "cpu":
        pytest.skip("messages are the same on every device")
    return adapter


def graph_name(adapter):
    return "edge_index" if adapter.name == "pyg" else "graph"


def on_samples(adapter, layer, x, graph):
    if adapter.name == "pyg":
        return layer(x, graph)
    return layer(graph, x.transpose(0, 1)).transpose(0, 1)


@pytest.mark.parametrize("form", [torch.clone, torch.Tensor.numpy, scipy.sparse.csr_matrix])
def test_a_matrix_as_the_graph(adapter, form):
    layer = gcn(adapter)
    out = followed(lambda g: adapter.call(layer, X, g), graph_name(adapter), form(A))
    right(out, layer, weight=WEIGHT)


def test_learned_matrices_as_the_graph_keep_the_gradient_at_their_zeros(adapter):
    layer, x = gcn(adapter, variant="sum", bias=False), torch.stack([X, -X])
    matrices = torch.stack([A, A.T]).requires_grad_()
    out = followed(lambda g: on_samples(adapter, layer, x, g), graph_name(adapter), matrices)
    same_function(out, matrices @ x @ next(layer.parameters()).view(1, 2), [matrices], 1e-5)


@pytest.mark.parametrize("choice", [0, 1], ids=["different edges", "the same edges"])
def test_an_edge_index_for_each_sample(adapter, choice):
    layer, x, name = gcn(adapter), torch.stack([X, -X, X + 1]), graph_name(adapter)
    edges = torch.stack([EDGES, EDGES, EDGES] if choice else [EDGES, EDGES.flip(0), EDGES % 3])
    graph = value(snippets(on_samples, adapter, layer, x, edges)[choice], **{name: edges})
    for out, *sample in zip(on_samples(adapter, layer, x, graph), x, edges):
        right(out, layer, *sample)


@pytest.mark.pyg
@pytest.mark.parametrize(
    ("given", "steps"),
    [
        (EDGES.float(), 1),
        (EDGES.numpy(), 1),
        (EDGES.tolist(), 1),
        (tuple(EDGES), 1),
        (EDGES.T, 1),
        (EDGES.T.numpy(), 1),
        (EDGES.T.tolist(), 2),
    ],
    ids=["floats", "array", "lists", "pair", "rows", "array of rows", "list of rows"],
)
def test_edges_in_another_form(given, steps):
    layer = gcn(PYG)
    right(followed(lambda edges: layer(X, edges), "edge_index", given, steps), layer)


@pytest.mark.pyg
def test_a_matrix_as_nested_lists_keeps_its_fractions():
    layer = gcn(PYG)
    right(followed(lambda g: layer(X, g), "edge_index", A.tolist(), 2), layer, weight=WEIGHT)


@pytest.mark.pyg
@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        (A.to_sparse_bsr((2, 2)), A),
        (A.to_sparse(1), A),
        (A[None].to_sparse(), A[None]),
        (A[:3], A[:3]),
    ],
    ids=["blocks", "hybrid", "batched", "rectangular"],
)
def test_a_matrix_that_pyg_cannot_read(given, wanted):
    layer, x = gcn(PYG, variant="sum"), X[None]
    for _ in range(2):
        try:
            layer(x, given)
        except REFUSALS:
            given = value(snippets(layer, x, given)[0], edge_index=given)
    close(layer(x, given), layer.lin(wanted @ x) + layer.bias, 1e-5)


def test_what_from_matrix_cannot_read():
    for given, wanted in (A.tolist(), A), (A[:3], A[:3]), (A[:2].numpy(), A[:2]):
        close(followed(Graph.from_matrix, "matrix", given).operator("sum") @ X, wanted @ X)
    graph = value(snippets(Graph.from_matrix, EDGES)[0], matrix=EDGES)
    close(graph.operator("sum") @ X, A.sign() @ X)


@pytest.mark.parametrize(("make", "name"), [(Graph, "edge_index"), (Graph.from_dgl, "graph")])
def test_a_matrix_in_another_constructor(make, name):
    close(value(snippets(make, A)[0], **{name: A}).operator("sum") @ X, A @ X)


@pytest.mark.parametrize("function", [gcn_ext.lambda_max, gcn_ext.degree])
@pytest.mark.parametrize("learnable", [False, True])
def test_the_lambda_and_degrees_of_a_matrix(function, learnable):
    found = followed(function, "edge_index", A.clone().requires_grad_(learnable))
    close(found, function(EDGES, WEIGHT), 1e-5)


@pytest.mark.pyg
@pytest.mark.dgl
def test_a_dgl_graph_in_a_pyg_layer():
    layer = gcn(PYG)
    right(followed(lambda g: layer(X, g), "edge_index", DGL.graph(EDGES, N)), layer)


@pytest.mark.parametrize(
    "given",
    [X.numpy(), X.tolist(), X.flatten(), X.double(), X.to_sparse(1)],
    ids=["array", "list", "vector", "float64", "hybrid"],
)
def test_features_in_another_form(adapter, given):
    layer, graph = gcn(adapter), adapter.graph(EDGES, N)
    name = "x" if adapter.name == "pyg" else "feat"
    right(followed(lambda x: adapter.call(layer, x, graph), name, given), layer)


def test_a_layer_of_another_dtype(adapter):
    layer = gcn(adapter)
    code = snippets(adapter, layer, X.double(), EDGES)[1]
    right(adapter(value("layer" + code, layer=layer), X.double(), EDGES), layer)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a second device")
def test_features_on_another_device():
    M = Graph(EDGES, WEIGHT).to("cuda").operator("sum")
    close(followed(M.matmul, "x", X), A @ X)


@pytest.mark.parametrize(
    "given",
    [WEIGHT.numpy(), WEIGHT.tolist(), WEIGHT.to_sparse(), -WEIGHT],
    ids=["array", "list", "sparse", "negative"],
)
def test_weights_in_another_form(adapter, given):
    layer, graph = gcn(adapter), adapter.graph(EDGES, N)
    out = followed(lambda w: adapter.call(layer, X, graph, w), "edge_weight", given)
    right(out, layer, weight=WEIGHT)


@pytest.mark.parametrize("given", [torch.zeros(N), [0] * N, np.zeros(N, int)])
def test_a_batch_in_another_form(given):
    graph = followed(lambda batch: Graph(EDGES, WEIGHT, num_nodes=N, batch=batch), "batch", given)
    close(graph.operator("sum") @ X, A @ X)


def test_a_graph_whose_last_node_has_no_edge(adapter):
    layer, x = gcn(adapter), torch.cat([X, X])
    options = keywords(snippets(adapter.call, layer, x, Graph(EDGES))[0])
    right(adapter.call(layer, x, Graph(EDGES, **options)), layer, x)


def test_an_operator_from_a_graph():
    _, *methods = snippets(gcn_ext.polynomial, graph := Graph(EDGES, WEIGHT), X, [0, 1])
    M, L = (
        reference.matrix(EDGES, WEIGHT, num_nodes=N, variant=v) for v in ("sym", "laplacian_sym")
    )
    for method, wanted in zip(methods, [M, L - torch.eye(N)], strict=True):
        out = gcn_ext.polynomial(value("graph." + method, graph=graph), X, [0, 1])
        close(out, wanted @ X.double(), 1e-6)


def test_examples_of_callables(adapter):
    for code in snippets(gcn, adapter, activation="relu")[1:]:
        layer = gcn(adapter, activation=value(code))
        close(adapter(layer, X, EDGES), expected(layer, X, EDGES).relu(), 1e-5)
    cls = type(layer)
    for name, norm in ("weight", 1), ("bias", 0):
        option = f"{name}_initializer"
        layer = cls(1, 2, **{option: value(snippets(cls, 1, 2, **{option: "ones"})[1])})
        (filled,) = (p for key, p in layer.named_parameters() if key.endswith(name))
        assert filled.norm().item() == pytest.approx(norm)


def test_an_option_that_contradicts_the_variant(adapter):
    option = {"normalize": False} if adapter.name == "pyg" else {"norm": "none"}
    layer = gcn(adapter, **option, **keywords(snippets(gcn, adapter, **option)[0]))
    weights, bias = parameters(layer)
    close(adapter(layer, X, EDGES), A.sign() @ X @ weights[0] + bias, 1e-5)


def test_degrees_without_a_variant(adapter):
    degree = gcn_ext.degree(EDGES)
    code = snippets(adapter, gcn(adapter, variant=None), X, EDGES, degree=degree)[0]
    layer = gcn(adapter, **keywords(code))
    right(adapter(layer, X, EDGES, degree=degree), layer)


def test_a_variant_on_two_sets_of_nodes(adapter):
    graph = Graph.from_matrix(A[:3].to_sparse())
    layer = gcn(adapter, **keywords(snippets(adapter.call, gcn(adapter), X, graph)[0]))
    close(adapter.call(layer, X, graph), expected(layer, X, EDGES, WEIGHT)[:3], 1e-5)


@pytest.mark.pyg
def test_self_loops_on_two_sets_of_nodes():
    inputs = (X[:3], X[:2]), torch.tensor([[0, 1, 1, 2], [0, 0, 1, 1]])
    options = keywords(snippets(gcn_ext.pyg.GCNConv(1, 1), *inputs)[0])
    layer = gcn_ext.pyg.GCNConv(1, 1, weight_initializer=torch.nn.init.ones_, **options)
    close(layer(*inputs), torch.tensor([[1.7071], [3.8284]]), 1e-4)


@pytest.mark.dgl
@pytest.mark.parametrize("weight", [None, WEIGHT], ids=["unweighted", "weighted"])
def test_a_block_without_degrees(weight):
    dgl, layer = importlib.import_module("dgl"), gcn(DGL)
    block = dgl.to_block(part := dgl.in_subgraph(DGL.graph(EDGES, N), [2]), [2])
    nodes, edges = block.srcdata[dgl.NID], part.edata[dgl.EID][block.edata[dgl.EID]]
    inputs = layer, X[nodes], block, None if weight is None else weight[edges]
    names = {"full_edge_index": EDGES, "full_edge_weight": weight, "input_nodes": nodes}
    options = keywords(snippets(DGL.call, *inputs)[0], variant="sym", **names)
    close(DGL.call(*inputs, **options), expected(layer, X, EDGES, weight)[2:3], 1e-5)


@pytest.mark.dgl
def test_nodes_without_in_edges():
    dgl, layer = importlib.import_module("dgl"), gcn(DGL, variant=None)
    graph, builtin = DGL.graph(EDGES[:, :4], N), dgl.nn.GraphConv(1, 2, allow_zero_in_degree=True)
    allow, loops, variant = sorted(snippets(layer, graph, X))
    builtin.load_state_dict(layer.state_dict())
    looped = value(loops, dgl=dgl, graph=graph)
    close(layer(looped, X), builtin(looped, X), 1e-5)
    layer = gcn(DGL, **keywords(variant))
    right(layer(graph, X), layer, edges=EDGES[:, :4])
    layer = gcn(DGL, variant=None, **keywords(allow))
    layer.load_state_dict(builtin.state_dict())
    close(layer(graph, X), builtin(graph, X), 1e-5)


@pytest.mark.dgl
def test_a_matrix_with_nodes_without_in_edges():
    """The first suggestion must do, though DGL's functions do not take a `Graph`."""
    graph = Graph.from_matrix(A.tril())
    code = snippets(gcn(DGL, variant=None), graph, X)[0]
    layer = gcn(DGL, **keywords(code))
    right(layer(graph, X), layer, weight=WEIGHT * (EDGES[0] < EDGES[1]))


@pytest.mark.dgl
def test_several_edge_types():
    dgl, layer = importlib.import_module("dgl"), gcn(DGL)
    graph = dgl.heterograph({("n", "likes", "n"): tuple(EDGES), ("n", "knows", "n"): ([0], [0])})
    one, wrapper = snippets(layer, graph, X)
    right(layer(value(one, graph=graph, etype="likes"), X), layer)
    both = value(wrapper, dgl=dgl)({"likes": layer, "knows": layer})(graph, {"n": X})["n"]
    close(both, expected(layer, X, EDGES) + expected(layer, X, EDGES[:, :0]), 1e-5)


@pytest.mark.dgl
def test_a_weight_beside_the_layers_own():
    graph, layer = DGL.graph(EDGES, N), gcn(DGL, bias=False)
    external, keyword = snippets(layer, graph, X, WEIGHT)
    right(layer(graph, X, **keywords(keyword + "w", w=WEIGHT)), layer, weight=WEIGHT)
    right(gcn(DGL, bias=False, **keywords(external))(graph, X, layer.weight), layer)


def test_pooling_after_one_layer(adapter):
    cls = adapter.module.GraphClassifier
    model = cls(1, 2, 1, 3, **keywords(snippets(cls, 1, 2, 1, 3)[0]))
    hidden = expected(model.convs[0], X, EDGES).relu().mean(0, keepdim=True)
    close(adapter(model, X, EDGES), model.lin(hidden.float()), 1e-5)


def test_a_signal_without_a_batch(adapter):
    layer = adapter.module.TemporalChebConv(1, 2, 2, activation=None)
    graph, x = adapter.graph(EDGES, N), X[..., None]
    (method,) = snippets(adapter.call, layer, x, graph)
    right(adapter.call(layer, getattr(x, method)(0), graph)[0, ..., 0], layer)


def with_lambda(code, weight=WEIGHT):
    return value(code.replace("...", "edges, weight"), edges=EDGES, weight=weight)


def test_coefficients_for_the_exact_lambda():
    top = with_lambda(snippets(gcn_ext.chebyshev_coefficients, torch.exp, 20, "exact")[0])
    L, c = (
        Graph(EDGES, WEIGHT).scaled_laplacian(lambda_max="exact"),
        gcn_ext.chebyshev_coefficients(torch.exp, 20, top),
    )
    wanted = reference.matrix(EDGES, WEIGHT, num_nodes=N, variant="laplacian_sym").matrix_exp()
    close(gcn_ext.polynomial(L, X.double(), c), wanted @ X.double(), 1e-4)


def test_a_second_derivative_of_the_exact_lambda(adapter):
    layer, weight = adapter.cheb(1, 2, 3, variant="laplacian_sym"), WEIGHT.double().requires_grad_()

    def curvature(function, top):
        out = function(layer, X.double(), EDGES, weight, lambda_max=top)
        (slope,) = torch.autograd.grad(out.sum(), weight, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), weight)[0]

    top = with_lambda(snippets(curvature, adapter, "exact")[0], weight)
    close(curvature(adapter, top), curvature(expected, top.item()))


@pytest.mark.pyg
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_what_cannot_be_traced():
    def traced(module, *inputs):
        return torch.jit.trace(module, inputs)(*inputs)

    layer = PYG.cheb(1, 2, 3, torch.float32, variant="laplacian_sym", lambda_max="exact")
    inputs = X, EDGES, WEIGHT, torch.zeros(N, dtype=torch.long)
    top = with_lambda(snippets(traced, layer, *inputs)[0])
    right(traced(layer, *inputs, top), layer, weight=WEIGHT)

    cls = gcn_ext.pyg.GraphClassifier
    model = cls(1, 2, 2, 3, **keywords(snippets(traced, cls(1, 2, 2, 3), X, EDGES)[0]))
    close(traced(model, X, EDGES), model(X, EDGES), 1e-5)

    def product(x, edges, **options):
        return Graph(edges, **options).operator("sum").matmul(x)

    (name,) = snippets(torch.jit.trace, lambda x, edges: product(x, edges), (X, EDGES))
    found = torch.jit.trace(lambda x, edges: product(x, edges, **{name: N}), (X, EDGES))
    close(found(X, EDGES.flip(0)), A.sign().T @ X)


@pytest.mark.pyg
@pytest.mark.skipif(torch.__version__ < "2.11", reason="only eager use is tested on old torch")
def test_what_cannot_be_scripted():
    model = gcn_ext.pyg.GCNConv(1, 2)
    wanted, (revert, export) = model(X, EDGES), snippets(torch.jit.script, model)
    close(value(export)(model, (X, EDGES)).module()(X, EDGES), wanted, 1e-5)
    close(torch.jit.script(value(revert, model=model))(X, EDGES), wanted, 1e-5)


@pytest.mark.pyg
def test_a_shard_without_a_group_or_against_the_flow():
    shard, dist = gcn_ext.distributed.shard, torch.distributed
    start = value(snippets(shard, EDGES, num_local_nodes=N)[0])
    start("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        layer = gcn(PYG, flow="target_to_source")
        wanted = layer(X, EDGES)
        code, *rest = snippets(layer, X, shard(EDGES, num_local_nodes=N))
        for option in rest:
            vars(layer).update(keywords(option))
        close(layer(X, shard(value(code, edge_index=EDGES), num_local_nodes=N)), wanted, 1e-5)
    finally:
        dist.destroy_process_group()
