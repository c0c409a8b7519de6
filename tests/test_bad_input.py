"""Bad input gets an error that names the argument, and the next good call still works."""

import math

import pytest
import torch
from adapters import Adapter, close
from hypothesis import given, settings
from hypothesis import strategies as st
from strategies import PATH, random_graph
from test_drop_in import Case

import gcn_ext
from gcn_ext import reference

PROMISED = (ValueError, IndexError, TypeError)
JUNK = ["nonsense", object(), [[1, 2], [3]], {}, 1j]


def poke(tensor, value):
    """A copy with one random entry replaced."""
    tensor = tensor.clone()
    tensor.view(-1)[torch.randint(tensor.numel(), ())] = value
    return tensor


# For each argument, ways to spoil a good value.
SPOILERS = {
    "x": [
        *[lambda x, junk=junk: junk for junk in [*JUNK, None]],
        lambda x: x.to(torch.float8_e5m2),
        lambda x: x.cpu().numpy(),
        lambda x: x.flatten(),
        lambda x: x.sum(),
        lambda x: x.to(torch.complex64),
        lambda x: x[None].to_sparse(),
        lambda x: (x, x, x),
    ],
    "width": [lambda x: x.narrow(2 if x.dim() == 4 else 1, 0, 1), lambda x: x.float()],
    "edges": [
        *[lambda e, junk=junk: junk for junk in [*JUNK, None]],
        lambda e: poke(e, -1),
        lambda e: poke(e, 12),
        lambda e: poke(e, 2**32 + 1),
        lambda e: e.T,
        lambda e: e[0],
        lambda e: e[None],
        lambda e: e.float(),
        lambda e: e.bool(),
        lambda e: e.tolist(),
        lambda e: e.cpu().numpy(),
        lambda e: torch.eye(12),
    ],
    "weight": [
        *[lambda w, junk=junk: junk for junk in [*JUNK, 1.0]],
        lambda w: poke(w, math.nan),
        lambda w: poke(w, math.inf),
        lambda w: poke(w, -math.inf).requires_grad_(),
        lambda w: w[1:],
        lambda w: w[None, None],
        lambda w: w[None, 1:],
        lambda w: w.sum(),
        lambda w: w[:, None].expand(-1, 7),
        lambda w: w.to(torch.complex64),
        lambda w: w.to("meta"),
        lambda w: w.to_sparse(),
    ],
}
NAMES = {
    "x": "`(x|feat)`",
    "width": "`(x|feat)`",
    "edges": "`(edge_index|graph)`",
    "weight": "`edge_weight`",
}
spoilers = st.sampled_from([(name, spoil) for name, ways in SPOILERS.items() for spoil in ways])
ENTRIES = {
    "gcn": lambda a: a.gcn(3, 2),
    "variant": lambda a: a.gcn(3, 2, variant="sum"),
    "cheb": lambda a: a.cheb(3, 2, 3),
    "exact": lambda a: a.cheb(3, 2, 1, variant="laplacian", lambda_max="exact"),
    "temporal": lambda a: a.ready(a.module.TemporalChebConv(3, 2, 2)),
    "GCN": lambda a: a.ready(a.module.GCN(3, 4, 2)),
    "ChebNet": lambda a: a.ready(a.module.ChebNet(3, 4, 2)),
    "GraphClassifier": lambda a: a.ready(a.module.GraphClassifier(3, 4, 2, 2)),
    "coarsen": None,
}


@pytest.mark.parametrize("entry", ENTRIES)
@settings(max_examples=100)
@given(spoilers)
def test_malformed_arguments(fused, entry, spoiler):
    (name, spoil), graph = spoiler, random_graph()
    x = torch.randn((2, 12, 3, 4) if entry == "temporal" else (12, 3)).double().to(fused.device)
    good = {
        "x": x,
        "edges": fused.graph(graph.edge_index, 12),
        "weight": graph.weight.to(fused.device),
    }
    if entry == "coarsen":
        if name == "width":
            return
        run = lambda **a: fused.call(fused.module.coarsen, *a.values())[1]  # noqa: E731
    else:
        layer = ENTRIES[entry](fused)
        run = lambda **a: fused.call(layer, *a.values())  # noqa: E731
    key = "x" if name == "width" else name
    bad = spoil(graph.edge_index.to(fused.device) if name == "edges" else good[key])
    wanted = run(**good)
    with pytest.raises(PROMISED, match=NAMES[name]):
        run(**good | {key: bad})
    close(run(**good), wanted)


@pytest.mark.parametrize("function", [gcn_ext.lambda_max, gcn_ext.degree])
@settings(max_examples=100)
@given(spoilers.filter(lambda s: s[0] in ("edges", "weight")))
def test_malformed_arguments_to_the_functions(function, spoiler):
    (name, spoil), graph = spoiler, random_graph()
    good = {"edges": graph.edge_index, "weight": graph.weight}
    with pytest.raises(PROMISED, match=NAMES[name]):
        function(*(good | {name: spoil(good[name])}).values(), num_nodes=12)


@pytest.mark.parametrize("node", [-1, 12, 2**32])
def test_an_id_that_goes_bad_in_place(fused, node):
    graph, layer, x = (
        fused.graph(random_graph().edge_index, 12),
        fused.gcn(2, 2),
        torch.randn(12, 2).double(),
    )
    fused.call(layer, x.to(fused.device), graph)
    (graph if fused.name == "pyg" else graph.edges())[0][5] = node
    with pytest.raises(IndexError, match=f"node {node}, but there are 12"):
        fused.call(layer, x.to(fused.device), graph)


@pytest.mark.parametrize(("value", "message"), [(math.nan, "finite"), (-99, "negative degree")])
def test_a_learnable_weight_that_goes_bad(fused, value, message):
    n, edges, weight = random_graph()
    layer, x = fused.gcn(2, 2, variant="sym"), torch.randn(n, 2, device=fused.device).double()
    graph, weight = fused.graph(edges, n), weight.to(fused.device).requires_grad_()
    fused.call(layer, x, graph, weight)
    weight.data[0] = value
    with pytest.raises(ValueError, match=message):
        fused.call(layer, x, graph, weight)


BAD_LAMBDAS = [
    0,
    -1.0,
    math.nan,
    math.inf,
    True,
    "max",
    [],
    [2, -1],
    [[2, 2]],
    torch.ones(2, 2),
    *JUNK,
]


@pytest.mark.parametrize("value", BAD_LAMBDAS, ids=lambda v: type(v).__name__)
def test_bad_lambda_in_the_constructor(adapter, value):
    with pytest.raises(ValueError, match="`lambda_max`"):
        adapter.cheb(2, 2, 2, lambda_max=value)


@pytest.mark.parametrize(
    "value",
    [
        *BAD_LAMBDAS,
        [2, 2],
        [0.0],
        1e-50,
        torch.tensor(0),
        torch.tensor(-1.0),
        torch.tensor([math.nan], requires_grad=True),
    ],
    ids=lambda v: type(v).__name__,
)
def test_bad_lambda_in_forward(fused, value):
    with pytest.raises(ValueError, match="`lambda_max`"):
        fused(fused.cheb(2, 2, 2, torch.float32), torch.randn(3, 2), PATH, lambda_max=value)


def test_too_few_lambdas_and_a_default_that_is_not_positive(adapter):
    layer, x = adapter.cheb(2, 2, 2, variant="laplacian"), torch.randn(5, 2).double()
    with pytest.raises(ValueError, match="`lambda_max` has 2 entries"):
        adapter(layer, x, PATH, sizes=[3, 1, 1], lambda_max=[2, 2])
    with pytest.raises(ValueError, match="`lambda_max` must be positive"):
        adapter(layer, x, PATH, -torch.ones(4))


@pytest.mark.pyg
@pytest.mark.parametrize(
    "batch",
    [
        [0, 0, 0],
        torch.zeros(3),
        torch.zeros(2).long(),
        torch.tensor([0, 0, 1]),
        -torch.ones(3).long(),
    ],
)
def test_bad_batch(batch):
    for call in (
        gcn_ext.pyg.ChebConv(2, 2, 2, None),
        gcn_ext.pyg.GraphClassifier(2, 2, 2, 2),
        gcn_ext.pyg.coarsen,
        lambda x, edges, batch: gcn_ext.lambda_max(edges, num_nodes=3, batch=batch),
    ):
        with pytest.raises(PROMISED, match="`batch`"):
            call(torch.randn(3, 2), PATH, batch=batch)


@pytest.mark.parametrize(
    "degree", [[1, 2, 3], torch.ones(2), torch.tensor([1, math.nan, 1]), -torch.ones(3)]
)
def test_bad_degree(adapter, degree):
    x = torch.randn(3, 2).double()
    with pytest.raises(PROMISED, match="`degree`"):
        adapter(adapter.gcn(2, 2, variant="sym"), x, PATH, degree=degree)
    with pytest.raises(ValueError, match="needs a `variant`"):
        adapter(adapter.gcn(2, 2), x, PATH, degree=torch.ones(3))


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda a: a.gcn(2, 2, variant="gcn"), "variant"),
        (lambda a: a.gcn(2, 2, variant=["sym"]), "variant"),
        (lambda a: a.gcn(2.5, 2), "in_"),
        (lambda a: a.gcn(2, 0), "out_"),
        (lambda a: a.gcn(2, 2, activation="relu"), "activation"),
        (lambda a: a.gcn(2, 2, activation=torch.nn.ReLU), "activation"),
        (lambda a: a.gcn(2, 2, weight_initializer="glorot"), "weight_initializer"),
        (lambda a: a.cheb(2, 2, 0), "[kK]"),
        (lambda a: a.cheb(2, 2, 2.0), "[kK]"),
        (lambda a: a.cheb(2, 2, 2, variant="sym"), "variant"),
        (lambda a: a.module.TemporalChebConv(2, 2, 0), "K"),
        (lambda a: a.module.TemporalChebConv(2, 2, 2, variant=None), "variant"),
        (lambda a: a.module.GCN(2, 2, 0), "num_layers"),
        (lambda a: a.module.GCN(2, 2, 2, dropout=2), "dropout"),
        (lambda a: a.module.ChebNet(2, 2, 2, input_dropout=-1), "input_dropout"),
        (lambda a: a.module.GraphClassifier(2, 2, 2, 2, readout="add"), "readout"),
        (lambda a: a.module.GraphClassifier(2, 2, 1, 2), "pool_levels"),
        (lambda a: gcn_ext.use_kernel("fast").__enter__(), "name"),
        (lambda a: gcn_ext.convert("model"), "model"),
        (lambda a: gcn_ext.convert(a.gcn(2, 2), variant="gcn"), "variant"),
        (lambda a: gcn_ext.convert(a.gcn(2, 2), lambda_max=0), "lambda_max"),
        (lambda a: gcn_ext.compare(a.gcn(2, 2)), "model"),
        (lambda a: gcn_ext.lambda_max(PATH, variant="sym"), "variant"),
        (lambda a: gcn_ext.degree(PATH, num_nodes=-1), "num_nodes"),
        (lambda a: reference.matrix(PATH, num_nodes=3, variant="gcn"), "variant"),
    ],
)
def test_bad_options(adapter, make, name):
    with pytest.raises(PROMISED, match=f"`{name}"):
        make(adapter)


@pytest.mark.pyg
@pytest.mark.parametrize("entry", [name for name in ENTRIES if ENTRIES[name]])
def test_pyg_refuses_integer_features(entry):
    x = torch.ones((2, 3, 3, 4) if entry == "temporal" else (3, 3), dtype=torch.long)
    with pytest.raises(TypeError, match="`x` must be a floating-point"):
        ENTRIES[entry](Adapter("pyg"))(x, PATH)


@pytest.mark.parametrize(
    "entry", [name for name in ENTRIES if name != "temporal" and ENTRIES[name]]
)
def test_weights_for_a_batch_of_samples_need_such_features(adapter, entry):
    weight = torch.ones(1, 4) if adapter.name == "pyg" else torch.ones(4, 2, 1, 1, 3)
    with pytest.raises(ValueError, match="`edge_weight`"):
        adapter(ENTRIES[entry](adapter), torch.ones(3, 3).double(), PATH, weight)


def test_a_dense_matrix_is_shown_its_conversion(adapter):
    with pytest.raises(PROMISED, match=r"Graph\.from_matrix"):
        adapter.call(adapter.gcn(2, 2), torch.ones(3, 2).double().to(adapter.device), torch.eye(3))


def everything(adapter):
    """Layers and models, each with its features and each form of one graph."""
    modules = [make(adapter) for make in ENTRIES.values() if make]
    ours = adapter.module
    modules += [ours.ChebIIConv(3), ours.ChebNetII(3, 4, 2), ours.GCN(3, 4, 3, input_dropout=0.5)]
    modules += [Case(f"{adapter.name}.{name}", width=3).layer() for name in ("SGConv", "TAGConv")]
    edges = random_graph().edge_index.to(adapter.device)
    for module in modules:
        shape = (2, 12, 3, 4) if "Temporal" in type(module).__name__ else (12, 3)
        x = torch.randn(shape, device=adapter.device).double()
        for graph in edges, adapter.graph(edges, 12), gcn_ext.Graph(edges):
            yield adapter.ready(module), x, graph


def call(adapter, module, x, graph):
    return module(x, graph) if adapter.name == "pyg" else module(graph, x)


def test_a_graph_paired_with_its_weights_is_told_to_unpack(adapter):
    for module, x, graph in everything(adapter):
        for weight in None, torch.ones(40), torch.ones(40).long(), torch.ones(2, 40):
            with pytest.raises(TypeError, match=r"pair of a graph and its weights.*Unpack"):
                call(adapter, module, x, (graph, weight))


def test_the_other_frameworks_order_of_arguments_is_named(adapter):
    for module, x, graph in everything(adapter):
        for swapped in graph, (graph, None), [graph, graph]:
            with pytest.raises(PROMISED, match="order of the arguments") as caught:
                call(adapter, module, swapped, x)
            assert "float()" not in str(caught.value)


@pytest.mark.parametrize("x", [torch.ones(3, 2), torch.eye(3), torch.eye(3).to_sparse()])
def test_the_order_is_named_where_either_argument_could_be_a_matrix(adapter, x):
    matrix, width = torch.eye(3).to_sparse(), x.size(1)
    calls = [(adapter.gcn(width, 2, torch.float32), PATH)]
    if not x.is_sparse:
        calls += [(calls[0][0], matrix), (adapter.module.ChebNetII(width, 4, 2), matrix)]
    for module, graph in calls:
        with pytest.raises(PROMISED, match="order of the arguments"):
            call(adapter, module.cpu(), graph, x)


@pytest.mark.parametrize("name", ["GCN", "ChebNet", "ChebNetII", "GraphClassifier"])
def test_a_keyword_that_neither_a_model_nor_its_layers_take(adapter, name):
    pyg_options = {"act": "elu", "act_first": True, "act_kwargs": {}, "jk": "cat"}
    if adapter.name == "pyg" or "Cheb" in name:  # DGL's `GraphConv` has a `norm` of its own
        pyg_options |= {"norm": "batch_norm", "norm_kwargs": {}}
    for option, value in (pyg_options | {"varient": "rw"}).items():
        fix = r"PyG's own `GCN`.*`gcn_ext\.convert`" if option in pyg_options else "spelling"
        with pytest.raises(TypeError, match=f"`{name}` nor its layers take `{option}`.*{fix}"):
            getattr(adapter.module, name)(3, 4, 2, 2, **{option: value})


def test_sizes_past_a_limit_are_refused_before_anything_is_allocated():
    huge = torch.zeros(2, 1, dtype=torch.long).expand(2, 2**31)
    with pytest.raises(ValueError, match="32-bit"):
        gcn_ext.degree(huge)
    with pytest.raises(ValueError, match="dense reference"):
        reference.matrix(PATH, num_nodes=10**6)


@pytest.mark.pyg
def test_a_layer_refuses_too_many_edges():
    with pytest.raises(ValueError, match="32-bit"):
        gcn_ext.pyg.GCNConv(1, 1)(torch.ones(1, 1), torch.zeros(2, 1).long().expand(2, 2**31))
