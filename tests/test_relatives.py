"""GCN's twelve relatives, beside their built-ins and beside dense formulas."""

import copy
import importlib
import inspect
import pickle
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from adapters import Adapter, close, same_function
from hypothesis import given, settings
from hypothesis import strategies as st
from strategies import PATH, VARIANTS, graphs, random_graph
from torch import nn
from torch.nn.utils import prune

import gcn_ext
from gcn_ext import reference
from gcn_ext.operator import bound

BOTH, STEPS, RATES = [True, False], [2, 3, 1, 0], [0.25, 0.0, 1.0]
SIZED = {"bias": BOTH}
PASSING = {"flow": ["source_to_target", "target_to_source"], "aggr": ["add", "sum", "mean", "max"]}
LOOPED = {"add_self_loops": BOTH, "cached": [False, True], **PASSING}
# The values to try for each option. The first is the one for tests that try only one.
OPTIONS = {
    "pyg.SGConv": {"K": STEPS, **SIZED, **LOOPED},
    "pyg.SSGConv": {"alpha": RATES, "K": STEPS, **SIZED, **LOOPED},
    "pyg.APPNP": {"K": STEPS, "alpha": RATES, "normalize": BOTH, **LOOPED},
    "pyg.TAGConv": {"K": STEPS, "normalize": BOTH, **SIZED, **PASSING},
    "pyg.GCN2Conv": {
        "alpha": RATES,
        "theta": [0.5, 2],
        "layer": [2, 1],
        "shared_weights": BOTH,
        "normalize": BOTH,
        **LOOPED,
        "aggr": ["add", "mean"],  # the built-in's backward pass fails after "max"
    },
    "pyg.LGConv": {"normalize": BOTH, **PASSING},
    "pyg.ARMAConv": {
        "num_stacks": [2, 1],
        "num_layers": [3, 2, 1],
        "shared_weights": [False, True],
        "act": [torch.tanh, None, nn.ReLU()],
        "dropout": [0.0, 0.5],
        **SIZED,
        **PASSING,
    },
    "pyg.MixHopConv": {
        "powers": [[0, 1, 2], [3], [2, 0], [1, 1], [0]],
        "add_self_loops": BOTH,
        **SIZED,
        **PASSING,
    },
    "dgl.SGConv": {
        "k": STEPS,
        "cached": [False, True],
        "norm": [None, torch.tanh],
        "allow_zero_in_degree": [True],
        **SIZED,
    },
    "dgl.APPNPConv": {"k": STEPS, "alpha": RATES},
    "dgl.TAGConv": {"k": STEPS, "activation": [None, torch.tanh], **SIZED},
    "dgl.GCN2Conv": {
        "layer": [2, 1],
        "alpha": RATES,
        "lambda_": [1, 0.5],
        "project_initial_features": BOTH,
        "allow_zero_in_degree": [True],
        "activation": [None, torch.tanh],
        **SIZED,
    },
}
MATRIX_OPTIONS = "add_self_loops", "normalize", *PASSING  # a variant stands in for these
WIDTHS = [(5, 2), (2, 5), (3, 3)]
ROUTES = "auto", "framework", "per_edge"
few = settings(max_examples=settings().max_examples // 3)
recent = pytest.mark.skipif(
    torch.__version__ < "2.11", reason="only eager use is tested on old torch"
)


class Kind(NamedTuple):
    framework: str
    name: str

    @property
    def options(self):
        return OPTIONS[".".join(self)]

    @property
    def ours(self):
        return getattr(Adapter(self.framework).module, self.name)

    @property
    def builtin(self):
        home = {"pyg": "torch_geometric.nn", "dgl": "dgl.nn"}[self.framework]
        return getattr(importlib.import_module(home), self.name)

    def make(self, cls, widths=(5, 2), **options):
        count = {"APPNP": 0, "APPNPConv": 0, "LGConv": 0, "GCN2Conv": 1}.get(self.name, 2)
        torch.manual_seed(1)
        return cls(*widths[:count], **{k: v[0] for k, v in self.options.items()} | options)

    def pair(self, widths=(5, 2), **options):
        """Our layer and the built-in, with the same parameters, none of them zero."""
        ours, theirs = (self.make(cls, widths, **options) for cls in (self.ours, self.builtin))
        ours.load_state_dict(shaken(theirs).state_dict())
        return ours, theirs

    def arguments(self, x, graph, weight=None):
        """What `forward` takes. `graph` is an `edge_index`, or any form that the layer takes."""
        features = (x, x.to_dense().cos()) if self.name == "GCN2Conv" else (x,)
        if self.framework == "pyg":
            return *features, graph, weight
        if torch.is_tensor(graph):
            graph = Adapter("dgl", x.device).graph(graph, len(x))
        return graph, *features, weight

    def __call__(self, layer, *inputs):
        torch.manual_seed(2)  # for dropout
        return layer(*self.arguments(*inputs))


def kinds(*names):
    """Run a test for each layer whose full name holds one of `names`, or for all twelve."""
    chosen = [key for key in OPTIONS if not names or any(name in key for name in names)]
    marked = [
        pytest.param(Kind(*key.split(".")), marks=getattr(pytest.mark, key[:3]), id=key)
        for key in chosen
    ]
    return pytest.mark.parametrize("kind", marked)


WITH_LINEAR = kinds("SGConv", "TAGConv", "MixHopConv")


@pytest.fixture(autouse=True)
def float64():
    """DGL's `APPNPConv` works in the default dtype alone."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def shaken(layer):
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    return layer


def agree(kind, ours, theirs, x, graph, weight=None, their_graph=None):
    """Equal values, and equal gradients for the inputs and for each layer's own parameters."""
    found = []
    for layer, edges in (ours, graph), (theirs, graph if their_graph is None else their_graph):
        out = kind(layer, x, *edges) if isinstance(edges, tuple) else kind(layer, x, edges, weight)
        leaves = [t for t in (x, weight, *layer.parameters()) if t is not None and t.requires_grad]
        slopes = torch.autograd.grad(out.sin().sum(), leaves, allow_unused=True)
        found.append([out, *(0 * t if g is None else g for t, g in zip(leaves, slopes))])
    for pair in zip(*found, strict=True):
        close(*pair, 1e-7)


def formula(kind, layer, options, M, x):
    """The paper's formula on a dense M, read from the layer's checkpoint."""
    p, o = dict(layer.named_parameters()), {k: v[0] for k, v in kind.options.items()} | options
    K, alpha = o.get("K", o.get("k")), o.get("alpha")
    last = o.get("activation") or o.get("act") or (lambda h: h)
    hops = [torch.linalg.matrix_power(M, k) @ x for k in range(4)]
    bias = next((value for name, value in p.items() if name.endswith("bias")), 0)
    W = {name: value.T for name, value in p.items() if name.endswith(".weight")}
    match kind.name:
        case "SGConv":
            return (o.get("norm") or last)(hops[K]) @ next(iter(W.values())) + bias
        case "SSGConv":
            mean = sum(hop / K for hop in hops[1 : K + 1])
            return (alpha * x + (1 - alpha) * mean) @ W["lin.weight"] + bias
        case "APPNP" | "APPNPConv":
            restarts = sum(alpha * (1 - alpha) ** k * hops[k] for k in range(K))
            return restarts + (1 - alpha) ** K * hops[K]
        case "TAGConv":
            return last(torch.cat(hops[: K + 1], -1) @ torch.cat(list(W.values())) + bias)
        case "GCN2Conv":
            beta = torch.tensor(o.get("theta", o.get("lambda_")) / o["layer"]).log1p()
            near, first = (
                (1 - beta) * torch.eye(x.size(-1)) + beta * p.get(name, p["weight1"])
                for name in ("weight1", "weight2")
            )
            return last((1 - alpha) * hops[1] @ near + alpha * x.cos() @ first + bias)
        case "LGConv":
            return hops[1]
        case "MixHopConv":
            return torch.cat([hops[k] @ W[f"lins.{k}.weight"] for k in o["powers"]], -1) + bias
    h = x = x.unsqueeze(-3)
    for t in range(o["num_layers"]):
        own = 0 if o["shared_weights"] else t
        weight = p["weight"][max(own - 1, 0)] if t else p["init_weight"]
        h = last(M @ h @ weight + x @ p["root_weight"][own] + (bias[own] if o["bias"] else 0))
    return h.mean(-3)


def dense(kind, layer, x, edge_index, weight=None, /, **options):
    M = reference.matrix(edge_index, weight, num_nodes=x.size(-2), variant=layer.variant)
    return formula(kind, layer, options, M, x)


def drawn_options(data, kind, without=()):
    chosen = {k: st.sampled_from(v) for k, v in kind.options.items() if k not in without}
    return data.draw(st.fixed_dictionaries(chosen))


@kinds()
@given(graph=graphs(min_nodes=1), widths=st.sampled_from(WIDTHS), data=st.data())
def test_each_is_its_built_in(kind, graph, widths, data):
    options = drawn_options(data, kind)
    ours, theirs = (kind.make(cls, widths, **options) for cls in (kind.ours, kind.builtin))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    ours.load_state_dict(shaken(theirs).state_dict())
    x, (n, edges, weight) = graph.features(widths[0]), graph
    loops = edges[0, edges[0] == edges[1]]
    if weight is not None and (len(loops.unique()) < len(loops) or options.get("aggr") == "max"):
        weight = weight.detach()  # PyG gives a gradient to loops that it discards, and splits ties
    forms = ["edges", "Graph"]
    if kind.framework == "pyg" and (options["flow"], options["aggr"]) == (
        "source_to_target",
        "add",
    ):
        forms = [torch.sparse_csr, torch.sparse_coo, torch.sparse_csc, *forms]
    form = data.draw(st.sampled_from(forms))
    if form == "edges":
        agree(kind, ours, theirs, x, edges.int() if n % 2 and kind[0] == "dgl" else edges, weight)
    elif form == "Graph":
        agree(kind, ours, theirs, x, (gcn_ext.Graph(edges, weight, num_nodes=n),), weight, edges)
    else:
        A = reference.adjacency(edges, weight, num_nodes=n).detach()
        # The built-in `ARMAConv` takes no torch.sparse graph.
        usual = (edges, weight) if kind.name == "ARMAConv" else (A.to_sparse_csr(),)
        agree(kind, ours, theirs, x, (A.to_sparse(layout=form),), None, usual)


@kinds()
@few
@given(graph=graphs(zeros=True), widths=st.sampled_from(WIDTHS), data=st.data())
def test_each_is_its_formula(kind, device, graph, widths, data):
    options = drawn_options(data, kind, without=[*MATRIX_OPTIONS, "dropout"])
    variant = data.draw(st.sampled_from(VARIANTS))
    layer = shaken(kind.make(kind.ours, widths, variant=variant, **options))
    inputs = graph.features(widths[0]), *graph[1:]
    moved = {name: value.to(device) for name, value in layer.named_parameters()}
    arguments = kind.arguments(*(t if t is None else t.to(device) for t in inputs))
    wanted = dense(kind, layer, *inputs, **options)
    for route in ROUTES:
        with gcn_ext.use_kernel(route):
            out = torch.func.functional_call(layer, moved, arguments)
        same_function(out, wanted, [inputs[0], graph.weight, *layer.parameters()])


@kinds()
def test_every_variant_on_a_batch_with_weights_per_sample(kind):
    graph, x = random_graph(), torch.randn(2, 12, 5, requires_grad=True)
    weight = torch.stack([graph.weight, graph.weight.flip(0)]).requires_grad_()
    for variant in VARIANTS:
        layer = shaken(kind.make(kind.ours, variant=variant))
        if kind.framework == "pyg":
            out = kind(layer, x, graph.edge_index, weight)
        else:
            out = kind(layer, x.transpose(0, 1), graph.edge_index, weight.T[..., None])
            out = out.transpose(0, 1)
        wanted = torch.stack([dense(kind, layer, h, graph[1], w) for h, w in zip(x, weight)])
        same_function(out, wanted, [x, weight, *layer.parameters()])


@kinds()
def test_the_constructor_is_the_built_ins_and_forward_is_ours(kind, monkeypatch):
    for method, more in ("__init__", {"variant"}), ("forward", set()):
        ours, theirs = (
            [(p.name, p.default) for p in inspect.signature(f).parameters.values()]
            for f in (getattr(kind.ours, method), getattr(kind.builtin, method))
        )
        assert [pair for pair in ours if pair[0] not in more] == theirs
        assert more <= dict(ours).keys()
    layer = kind.make(kind.ours, variant="rw")
    assert isinstance(layer, kind.builtin)
    assert "variant='rw'" in repr(layer)
    monkeypatch.delattr(kind.builtin, "forward")
    assert len(kind(kind.make(kind.ours), torch.ones(3, 5), PATH)) == 3


@kinds()
def test_second_order_gradients_and_transforms(kind):
    layer, graph = shaken(kind.make(kind.ours, variant="sym")), random_graph()
    x, weight = graph.features(5), graph.weight.clone().requires_grad_()

    def slope(call, weight):
        out = call(layer, x, graph.edge_index, weight)
        return torch.autograd.grad(out.sin().sum(), x, create_graph=True)[0]

    for w in weight, graph.weight:
        wanted = slope(lambda *inputs: dense(kind, *inputs), w)
        same_function(slope(kind, w), wanted, [x, w, *layer.parameters()])
    edges = Adapter(kind.framework).graph(graph.edge_index, 12)
    close(torch.func.grad(lambda x: kind(layer, x, edges, graph.weight).sin().sum())(x), wanted)


@kinds("pyg")
@pytest.mark.parametrize("hook", ["message", "aggregate", "propagate"])
def test_hooks_see_and_change_what_they_do_in_the_built_in(kind, hook):
    graph, layers = random_graph(), kind.pair()
    edges, shapes = graph.edge_index[:, graph.edge_index[0] != graph.edge_index[1]], {}

    def bend(layer, _, out):
        shapes.setdefault(layer, []).append(out.shape)
        return out.tanh().clone()  # the built-in `GCN2Conv` writes to it

    for layer in layers:
        getattr(layer, f"register_{hook}_forward_hook")(bend)
    agree(kind, *layers, graph.features(5), edges)
    assert shapes[layers[0]] == shapes[layers[1]]


@kinds("pyg")
def test_an_explainers_mask_acts_as_in_the_built_in(kind):
    from torch_geometric.explain.algorithm.utils import clear_masks, set_masks

    graph, layers = random_graph(), kind.pair()
    edges = graph.edge_index[:, graph.edge_index[0] != graph.edge_index[1]]
    x, mask = graph.features(5), torch.randn(edges.size(1), requires_grad=True)
    plain = kind(layers[0], x, edges)
    for layer in layers:
        set_masks(layer, mask, edges)
    masked, wanted = (kind(layer, x, edges) for layer in layers)
    same_function(masked, wanted, [x, mask])
    assert not torch.allclose(masked, plain)
    clear_masks(layers[0])
    close(kind(layers[0], x, edges), plain)


@kinds("pyg.SGConv", "SSGConv", "pyg.TAGConv", "ARMAConv", "MixHopConv")
@pytest.mark.parametrize("converted", BOTH)
def test_lazy_sizes(kind, converted):
    theirs = kind.make(kind.builtin, (-1, 2))
    ours = kind.make(kind.builtin if converted else kind.ours, (-1, 2))
    graph = random_graph()
    for layer in gcn_ext.convert(ours), theirs:
        if kind.name in ("TAGConv", "MixHopConv") and layer is theirs:
            torch.manual_seed(2)
            for lin in layer.lins:  # the built-in sizes only its first
                lin(graph.weight.new_ones(5))
        kind(layer, torch.ones(12, 5), graph.edge_index)
    agree(kind, ours, theirs, graph.features(5), graph.edge_index)


@WITH_LINEAR
@pytest.mark.parametrize("change", ["prune", "parametrize", "hook", "replace"])
def test_an_altered_linear_layer_is_called(kind, change):
    graph, layers = random_graph(), kind.pair()
    for layer in layers:
        name = next(name for name in ("lins.0", "lin", "fc") if hasattr(layer, name.split(".")[0]))
        lin = layer.get_submodule(name)
        if change == "prune":
            prune.l1_unstructured(lin, "weight", 0.5)
        elif change == "parametrize":
            nn.utils.parametrize.register_parametrization(lin, "weight", nn.Tanh())
        elif change == "hook":
            lin.register_forward_hook(lambda *call: call[-1].tanh())
        else:
            parent, _, child = name.rpartition(".")
            setattr(layer.get_submodule(parent), child, nn.Sequential(lin, nn.Tanh()))
    agree(kind, *layers, graph.features(5), *graph[1:])


@kinds("pyg.TAGConv", "MixHopConv")
def test_convert_leaves_a_layer_with_hooks_that_the_built_in_skips(kind):
    layer, seen = kind.make(kind.builtin), []
    layer.lins[1].register_forward_hook(lambda *_: seen.append(type(layer)))
    with pytest.warns(UserWarning, match="hooks"):
        kind(gcn_ext.convert(layer), torch.ones(3, 5), PATH)
    kind(gcn_ext.convert(layer, force=True), torch.ones(3, 5), PATH)
    assert seen == [kind.ours]


@recent
@kinds("pyg")
def test_an_exported_layer_takes_another_graph(kind):
    layer = kind.pair()[0].eval()
    example, other = (
        kind.arguments(g.features(5).detach(), *g[1:])
        for g in (random_graph(), random_graph(17, 60))
    )
    nodes, edges = torch.export.Dim("nodes"), torch.export.Dim("edges")
    shapes = *[{0: nodes}] * (len(example) - 2), {1: edges}, {0: edges}
    layer(*example)  # a warm cache must not be baked in
    program = torch.export.export(layer, example, dynamic_shapes=shapes)
    close(program.module()(*other), layer(*other))


@recent
@kinds()
def test_compile(kind):
    torch.compiler.reset()
    (ours, theirs), graph = kind.pair(), random_graph()
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=kind.framework == "pyg")
    agree(kind, compiled, theirs, graph.features(5), *graph[1:])


@kinds()
def test_half_precision_and_sparse_features(kind):
    layer, graph = kind.pair()[0], random_graph()
    x = graph.features(5).detach().relu()
    wanted = kind(layer, x, *graph[1:])
    for layout in torch.sparse_coo, torch.sparse_csr:
        out = kind(layer, x.to_sparse(layout=layout), *graph[1:])
        same_function(out, wanted, list(layer.parameters())) if wanted.requires_grad else close(
            out, wanted
        )
    for dtype, autocast in (torch.half, False), (torch.bfloat16, False), (torch.float32, True):
        narrow, h = copy.deepcopy(layer).to(dtype), x.to(dtype).requires_grad_()
        with torch.autocast("cpu", enabled=autocast):
            out = kind(narrow, h, *graph[1:])
        assert out.dtype == dtype
        close(out, wanted, 0.05)
        assert torch.autograd.grad(out.sum(), h)[0].isfinite().all()


@kinds()
def test_bad_input(kind):
    layer, x, ones = kind.make(kind.ours), torch.ones(3, 5), torch.ones(4)
    cases = [
        ((x, PATH, ones[:3]), "edge_weight"),
        ((x, PATH, ones * torch.nan), "edge_weight"),
        ((x, PATH, -2 * ones), "negative degree"),
        ((x, gcn_ext.Graph(PATH, num_nodes=4)), "num_nodes"),
    ]
    if list(layer.parameters()):
        cases += [((x[:, :4], PATH), "`(x|feat)`"), ((x.float(), PATH), "float32")]
    if kind.framework == "pyg":
        cases += [((x, PATH + 1), "edge_index"), ((x, torch.eye(3)), "Graph.from_matrix")]
    for inputs, message in cases:
        with pytest.raises((ValueError, IndexError, TypeError), match=message):
            kind(layer, *inputs)


BAD_OPTIONS = {
    "variant": ["symmetric"],
    "K": [-1, 1.5],
    "k": [-1, 1.5],
    "alpha": [torch.nan],
    "powers": [[], [-1, 1]],
    "num_stacks": [0],
    "num_layers": [0],
    "theta": [None],
    "layer": [0],
}


@kinds()
def test_bad_options_are_named(kind):
    missed = []
    for name in "variant", *BAD_OPTIONS.keys() & kind.options.keys():
        for value in BAD_OPTIONS[name]:
            with pytest.raises(Exception) as caught:
                kind(kind.make(kind.ours, **{name: value}), torch.ones(3, 5), PATH)
                raise AssertionError("accepted")
            if caught.type not in (ValueError, TypeError) or f"`{name}" not in str(caught.value):
                missed.append((name, value, caught.value))
    assert not missed


@kinds("pyg")
def test_a_variant_refuses_options_that_contradict_it(kind):
    for name, value in {"aggr": "max", "normalize": False, "add_self_loops": False}.items():
        if name in kind.options:
            with pytest.raises(ValueError, match=f"`{name}=.*contradicts"):
                kind.make(kind.ours, variant="sym", **{name: value})


@kinds("GCN2Conv")
def test_initial_features_that_do_not_fit(kind):
    layer, x = kind.make(kind.ours), torch.ones(3, 5)
    for x_0 in x[:2], x[:, :4], x.float(), None:
        arguments = [
            x_0 if torch.is_tensor(t) and t is not x and t.shape == x.shape else t
            for t in kind.arguments(x, PATH)
        ]
        with pytest.raises((ValueError, TypeError), match=r"`(x|feat)_0`"):
            layer(*arguments)


@kinds()
def test_convert_and_revert(kind):
    (ours, theirs), graph = kind.pair(), random_graph()
    inputs, layer = (graph.features(5), *graph[1:]), copy.deepcopy(theirs)
    assert type(gcn_ext.convert(layer)) is kind.ours
    agree(kind, pickle.loads(pickle.dumps(layer)), theirs, *inputs)
    for reverted in gcn_ext.revert(layer), gcn_ext.revert(ours):
        assert b"gcn_ext" not in pickle.dumps(reverted)
        agree(kind, reverted, theirs, *inputs)
    gcn_ext.convert(layer, variant="rw")
    close(kind(layer, *inputs), dense(kind, layer, *inputs))
    with pytest.raises(ValueError, match="variant"):
        gcn_ext.revert(layer)


@kinds("pyg.GCN2Conv", "dgl.APPNPConv")
def test_compare(kind):
    graph = random_graph()
    report = gcn_ext.compare(kind.pair()[1], *kind.arguments(graph.features(5), *graph[1:]))
    assert report.layers == ("",)
    assert max(report.max_abs_diff, report.max_grad_diff) < 1e-9


@kinds("SGConv", "pyg.APPNP", "pyg.GCN2Conv")
def test_cached_keeps_nothing_stale(kind):
    layer, first, second = kind.pair(cached=True)[1], random_graph(), random_graph()
    kind(layer, first.features(5), *first[1:])
    if "SGConv" in kind.name:
        with pytest.warns(UserWarning, match="`cached=True` keeps propagated features"):
            assert type(gcn_ext.convert(layer)) is kind.builtin
    gcn_ext.convert(layer, force="SGConv" in kind.name)
    assert type(layer) is kind.ours
    for change in lambda same: same, gcn_ext.revert:
        for graph in second, first:
            agree(kind, change(layer), kind.pair()[1], graph.features(5), *graph[1:])


@kinds("APPNP")
@few
@given(graph=graphs(min_nodes=1, loops=False), loops=st.booleans())
def test_edge_dropout_draws_what_the_built_in_draws(kind, graph, loops):
    x, (n, edges, weight) = graph.features(5), graph
    if loops:
        edges = torch.cat([torch.arange(0, n, 2).expand(2, -1), edges], 1)
        weight = None if weight is None else torch.rand(edges.size(1)).add(0.5).requires_grad_()
    # From its second step on, PyG's drops from weights that it has dropped already (case 38).
    layers = kind.pair(
        **{"dropout": 0.4, "K": 1} if kind.framework == "pyg" else {"edge_drop": 0.4}
    )
    for route in ROUTES:
        with gcn_ext.use_kernel(route):
            agree(kind, *layers, x, edges, weight)
    agree(kind, *(layer.eval() for layer in layers), x, edges, weight)


@kinds("pyg.APPNP")
@pytest.mark.parametrize("variant", [None, "sym"])
def test_38_each_step_drops_from_the_whole_matrix(kind, variant):
    layer, x = kind.ours(10, 0.1, dropout=0.5, variant=variant), torch.ones(3, 1)
    one_step, h = kind.builtin(1, 0.0, dropout=0.5), x
    out = kind(layer, x, PATH)
    torch.manual_seed(2)
    for _ in range(10):
        h = 0.9 * one_step(h, PATH) + 0.1 * x
    close(out, h)
    assert max(layer(x, PATH).max() for _ in range(100)) < 2**11
    with pytest.warns(UserWarning, match="dropout=0.5"):
        assert type(gcn_ext.convert(one_step)) is kind.builtin
    with pytest.raises(ValueError, match=r"dropout=0\.5"):
        gcn_ext.revert(gcn_ext.convert(one_step, force=True))


@kinds("pyg.APPNP")
def test_edge_dropout_on_a_sparse_matrix(kind):
    graph = random_graph()
    A = reference.adjacency(*graph[1:], num_nodes=12)
    for matrix in A.to_sparse_csr(), A.to_sparse():
        theirs, ours = kind.pair(K=2, alpha=0.0, dropout=0.4)
        x = graph.features(5)
        wanted = theirs.eval()(x, matrix)
        close(ours.eval()(x, matrix), wanted)
        ours.train().K = theirs.K = 1
        M = theirs(torch.eye(12).double(), matrix)
        draws = torch.stack([ours(torch.eye(12).double(), matrix) for _ in range(40)])
        close(draws, (draws != 0) * M / 0.6)
        assert (draws != 0).sum() / (40 * M.count_nonzero()) == pytest.approx(0.6, abs=0.05)


@kinds("SSGConv", "APPNP", "GCN2Conv")
@pytest.mark.parametrize("shape", [(), (5,), (12, 1)], ids=["one", "per feature", "per node"])
def test_a_learnable_alpha(kind, shape):
    graph = random_graph()
    theirs = kind.make(kind.builtin, alpha=nn.Parameter(torch.rand(shape)))
    agree(kind, gcn_ext.convert(copy.deepcopy(theirs)), theirs, graph.features(5), *graph[1:])


@kinds("LGConv")
def test_lgconv_from_users_to_items(kind):
    (_, edges, weight), users = random_graph(), torch.randn(12, 5, requires_grad=True)
    edges[1] %= 7
    pair = users, torch.randn(8, 5)
    same_function(*(layer(pair, edges, weight) for layer in kind.pair(normalize=False)), [users])


@kinds("dgl.SGConv")
def test_sgconvs_norm_sees_the_propagated_features(kind):
    graph = random_graph()
    ours, theirs = (kind.make(cls, norm=nn.BatchNorm1d(5)) for cls in (kind.ours, kind.builtin))
    agree(kind, ours, theirs, graph.features(5), *graph[1:])
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@kinds("dgl")
def test_weights_need_not_be_positive(kind):
    layer, x = kind.pair()[0], torch.randn(3, 5, requires_grad=True)
    edges = torch.cat([PATH, torch.tensor([[0, 2], [2, 0]])], 1)
    for values in [3.0, 2, 4, 3, -1, 0], [1.0, 1, 0, 0, 0, 0]:
        weight = torch.tensor(values, requires_grad=True)
        A = reference.adjacency(edges, weight, num_nodes=3)
        into, out_of = (d.where(d > 0, torch.inf).rsqrt() for d in (A.sum(1), A.sum(0)))
        wanted = formula(kind, layer, {}, into[:, None] * A * out_of, x)
        same_function(kind(layer, x, edges, weight), wanted, [x, weight])


@kinds("dgl.SGConv", "dgl.GCN2Conv")
def test_nodes_without_in_edges_are_refused_as_in_dgl(kind):
    import dgl

    x, layer = torch.ones(4, 5), kind.make(kind.ours, allow_zero_in_degree=False)
    with pytest.raises(dgl.DGLError, match="without in-edges"):
        kind(layer, x, PATH)
    layer.set_allow_zero_in_degree(True)
    close(kind(layer, x, PATH), kind(kind.make(kind.builtin), x, PATH))


@pytest.mark.pyg
def test_pygs_lightgcn_as_it_is():
    from torch_geometric.nn import LightGCN

    theirs, (_, edges, weight) = LightGCN(12, 4, 3), random_graph()
    ours = gcn_ext.convert(copy.deepcopy(theirs))
    assert {type(conv) for conv in ours.convs} == {gcn_ext.pyg.LGConv}
    for model in ours, theirs:
        positive, negative = model(edges, edge_weight=weight).chunk(2)
        model.recommendation_loss(positive, negative, edges.unique()).backward()
    close(ours.embedding.weight.grad, theirs.embedding.weight.grad)
    assert torch.equal(ours.recommend(edges, k=3), theirs.recommend(edges, k=3))
    matrix = reference.adjacency(edges, weight, num_nodes=12).to_sparse_csr()
    close(ours.get_embedding(matrix), theirs.get_embedding(matrix))


def test_the_other_modules_stored_whole_open_and_give_their_stored_output(adapter):
    """Those that test_package.py cannot call or reset, in the same format. Never rewrite a file."""
    files = sorted(Path(__file__).parent.glob(f"checkpoints/others/*-{adapter.name}.pt"))
    assert files
    for file in files:
        for name, (module, x, wanted) in torch.load(file, weights_only=False).items():
            inputs = x.to(adapter.device), PATH.to(adapter.device)
            close(Kind(adapter.name, name)(adapter.ready(module), *inputs), wanted)


@kinds("SGConv")
def test_cached_propagates_again_only_after_a_change(kind):
    layer, theirs, (n, edges, weight) = kind.pair(cached=True)[0], kind.pair()[1], random_graph()
    edges, weight = (t[..., edges[0] != edges[1]] for t in (edges, weight))
    edges, x = torch.cat([edges, torch.arange(n).expand(2, -1)], 1), torch.randn(n, 5)
    graph = Adapter(kind.framework).graph(edges, n)
    weight = torch.cat([weight.detach(), torch.ones(n)])

    def deeper():
        for module in layer, theirs:
            setattr(module, "K" if kind.framework == "pyg" else "_k", 3)

    changes = [lambda: None, lambda: x.numpy().put(3, 9), lambda: weight.data[:4].mul_(2), deeper]
    for change in changes:
        change()
        with mock.patch.object(bound, "choose_route", wraps=bound.choose_route) as products:
            agree(kind, layer, theirs, x, graph, weight)
            first = products.call_count
            kind(layer, x, graph, weight).zero_()
            agree(kind, layer, theirs, x, graph, weight)
        assert products.call_count == first > 0
    agree(kind, layer, theirs, x.requires_grad_(), graph, weight)
    agree(kind, layer, theirs, x.detach(), graph, weight.requires_grad_())
