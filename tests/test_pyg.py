"""Our layers beside PyG's own, and inside PyG's tools."""

import copy
import inspect
import types
import typing
import warnings
from unittest import mock

import pytest
import torch
import torch_geometric.nn as builtin
from adapters import close, expected, parameters, same_function
from hypothesis import given
from hypothesis import strategies as st
from strategies import LAPLACIANS, PATH, VARIANTS, graphs, random_graph
from torch.nn.utils import prune, spectral_norm
from torch_geometric import EdgeIndex
from torch_geometric.data import Data
from torch_geometric.explain import Explainer, GNNExplainer
from torch_geometric.explain.algorithm.utils import clear_masks, set_masks
from torch_geometric.loader import DataLoader
from torch_geometric.typing import WITH_TORCH_SPARSE, SparseTensor

import gcn_ext
from gcn_ext import pyg, reference

pytestmark = pytest.mark.pyg
KINDS = [("GCNConv", (3, 2)), ("GCNConv", (3, 4)), ("ChebConv", (3, 2, 3)), ("ChebConv", (3, 4, 3))]
flows = st.sampled_from(["source_to_target", "target_to_source"])
aggrs = st.sampled_from(["add", "add", "mean", "max"])
FORMS = {
    "int32": lambda e, w, n: (e.int(), w),
    "column weights": lambda e, w, n: (e, w[:, None]),
    "strided": lambda e, w, n: (e.T.contiguous().T, w.repeat_interleave(2)[::2]),
    "EdgeIndex": lambda e, w, n: (EdgeIndex(e, sparse_size=(n, n)), w),
    "uncoalesced": lambda e, w, n: (torch.sparse_coo_tensor(e.flip(0), w, (n, n)),),
    "COO": lambda e, w, n: (FORMS["uncoalesced"](e, w, n)[0].coalesce(),),
    "CSR": lambda e, w, n: (FORMS["COO"](e, w, n)[0].to_sparse_csr(),),
    "CSC": lambda e, w, n: (FORMS["COO"](e, w.detach(), n)[0].to_sparse_csc(),),
}
if WITH_TORCH_SPARSE:
    FORMS["SparseTensor"] = lambda e, w, n: (
        SparseTensor(row=e[1], col=e[0], value=w, sparse_sizes=(n, n)),
    )


def twins(name, *args, **options):
    """The built-in and ours, sharing their parameters."""
    theirs, ours = (getattr(m, name)(*args, **options).double() for m in (builtin, pyg))
    torch.nn.init.normal_(theirs.bias)
    ours.load_state_dict(theirs.state_dict(keep_vars=True), assign=True)
    return theirs, ours


def agree(theirs, ours, x, *graph, **options):
    sources = [x, *filter(torch.is_tensor, graph), *theirs.parameters()]
    same_function(ours(x, *graph, **options), theirs(x, *graph, **options), sources)


def simple(graph):
    """At most one loop on a node, since the built-in keeps only the last of several."""
    edges = graph.edge_index
    earlier = (edges[:, :, None] == edges[:, None]).all(0).tril(-1).any(1)
    kept = ~(earlier & (edges[0] == edges[1]))
    return edges[:, kept], None if graph.weight is None else graph.weight[kept]


@given(
    graphs(min_nodes=1),
    st.sampled_from([{}, {"add_self_loops": False}, {"normalize": False}, {"improved": True}]),
    flows,
    aggrs,
)
def test_gcn_equals_the_builtin(graph, options, flow, aggr):
    edges, weight = simple(graph)
    if weight is None and "improved" in options:
        weight = torch.ones(edges.size(1), dtype=torch.float64)
    if weight is not None and "add_self_loops" in options:
        weight = weight.detach()  # the built-in's gradient is NaN at a zero degree
    agree(
        *twins("GCNConv", 3, 2, flow=flow, aggr=aggr, **options), graph.features(3), edges, weight
    )


@given(
    graphs(min_nodes=1),
    st.sampled_from(["sym", None]),
    st.sampled_from([None, 1.7]),
    flows,
    aggrs,
    st.integers(1, 4),
)
def test_chebyshev_equals_the_builtin(graph, normalization, lambda_max, flow, aggr, k):
    edges, weight = torch.cat([graph.edge_index + 2, PATH[:, :2]], 1), None  # so that L is not zero
    if graph.weight is not None:
        weight = torch.cat([graph.weight, torch.tensor([0.1, 0.11])])
        weight = weight.detach() if normalization else weight
    x = torch.randn(graph.n + 2, 3, dtype=torch.float64, requires_grad=True)
    layers = twins("ChebConv", 3, 2, k, normalization, flow=flow, aggr=aggr)
    agree(*layers, x, edges, weight, lambda_max=lambda_max)


def test_default_lambda_with_negative_weights_equals_the_builtin():
    edges, weight = (
        torch.tensor([[0, 0, 1, 2], [1, 2, 0, 0]]),
        torch.tensor([-3.0, 4, 1, 1]).double(),
    )
    for normalization in "sym", None:
        agree(*twins("ChebConv", 3, 2, 3, normalization), torch.randn(3, 3).double(), edges, weight)


@pytest.mark.parametrize("form", [f for f in FORMS if f in ("COO", "CSR", "SparseTensor")])
@pytest.mark.parametrize("improved", [False, True])
def test_each_matrix_form_adds_loops_as_the_builtin_does(form, improved):
    graph = random_graph(5, 30)
    adj_t = FORMS[form](graph.edge_index, graph.weight, graph.n)
    agree(*twins("GCNConv", 3, 2, improved=improved), graph.features(3), *adj_t)


@pytest.mark.parametrize("form", FORMS)
@given(graphs(min_nodes=1, weighted=True), st.sampled_from(VARIANTS))
def test_every_form_gives_the_variants_result(form, graph, variant):
    chebyshev = variant in LAPLACIANS
    layer = (
        pyg.ChebConv(3, 2, 3, variant=variant) if chebyshev else pyg.GCNConv(3, 2, variant=variant)
    )
    # torch cannot differentiate its own conversion to these.
    constant = form == "CSC" or (form == "CSR" and torch.__version__ < "2.3")
    x, weight = graph.features(3), graph.weight.detach() if constant else graph.weight
    out = layer.double()(x, *FORMS[form](graph.edge_index, weight, graph.n))
    same_function(out, expected(layer, x, graph.edge_index, weight), [x, weight])


def test_a_rectangular_matrix_gives_its_rows():
    adj_t, x = torch.rand(2, 5).double().to_sparse_csr(), torch.randn(5, 3).double()
    agree(*twins("GCNConv", 3, 2, normalize=False), x, adj_t)
    with pytest.raises(ValueError, match="add_self_loops=False"):
        pyg.GCNConv(3, 2).double()(x, adj_t)
    with pytest.raises(ValueError, match="variant='sum'"):
        pyg.GCNConv(3, 2, variant="rw").double()(x, adj_t)


@pytest.mark.parametrize("hooked", [False, True])
def test_pairs_in_both_flows(hooked):
    edges, weight = torch.tensor([[0, 1, 1, 4], [0, 0, 2, 2]]), torch.rand(4).double()
    a = reference.adjacency(edges, weight, num_nodes=5)[:3]
    m = (a / a.sum(1, True).sqrt() / a.sum(0).sqrt()).nan_to_num()
    x, other = torch.randn(5, 3).double(), torch.randn(3, 9)
    for flow, pair, index in (
        ("source_to_target", (x, other), edges),
        ("target_to_source", (other, x), edges.flip(0)),
    ):
        layer = pyg.GCNConv(3, 2, add_self_loops=False, flow=flow).double()
        if hooked:
            layer.register_message_forward_hook(lambda *_: None)
        close(layer(pair, index, weight), m @ x @ layer.lin.weight.T)


@pytest.mark.parametrize(("name", "args"), KINDS)
class TestEitherLayer:
    def test_is_seeded_and_shaped_like_the_builtin(self, name, args):
        states = []
        for module in builtin, pyg:
            torch.manual_seed(3)
            layer = getattr(module, name)(*args)
            layer.reset_parameters()
            states.append((layer.state_dict(), torch.rand(1)))
            assert isinstance(layer, getattr(builtin, name))
        torch.testing.assert_close(*states, rtol=0, atol=0)

    def test_calls_neither_the_builtins_forward_nor_its_normalisation(self, name, args):
        (theirs, ours), graph = twins(name, *args), random_graph()
        x = graph.features(3)
        wanted = theirs(x, graph.edge_index)
        with (
            mock.patch.object(getattr(builtin, name), "forward", None),
            mock.patch.object(builtin.ChebConv, "__norm__", None),
            mock.patch("torch_geometric.nn.conv.gcn_conv.gcn_norm", None),
        ):
            close(ours(x, graph.edge_index), wanted)

    def test_leading_dimensions(self, name, args):
        x = torch.randn(2, 4, 12, 3, dtype=torch.float64, requires_grad=True)
        agree(*twins(name, *args), x, random_graph().edge_index)

    def test_node_dim(self, name, args):
        (theirs, ours), x, edges = (
            twins(name, *args),
            torch.randn(12, 4, 3).double(),
            random_graph().edge_index,
        )
        ours.node_dim = 0
        close(ours(x, edges), theirs(x.transpose(0, 1), edges).transpose(0, 1))

    @pytest.mark.parametrize("stage", ["propagate", "message", "aggregate"])
    def test_hooks_see_and_change_what_they_would_in_the_builtin(self, name, args, stage):
        graph, seen, layers = random_graph(), [], twins(name, *args)
        for layer in layers:
            register = getattr(layer, f"register_{stage}_forward_hook")
            register(lambda _, inputs, out: seen.append(out) or out.tanh())
        agree(*layers, graph.features(3), *simple(graph))
        half = len(seen) // 2
        torch.testing.assert_close(seen[:half], seen[half:])
        assert half

    @pytest.mark.parametrize("method", ["message", "aggregate", "update"])
    def test_a_subclasss_own_method(self, name, args, method):
        overrides = {
            "message": lambda self, x_j, x_i: (x_j - x_i).tanh(),
            "aggregate": lambda self, inputs, index: builtin.MessagePassing.aggregate(
                self, inputs.tanh(), index, None, 12
            ),
            "update": lambda self, inputs: inputs.tanh(),
        }
        overrides[method].__name__ = method
        getattr(builtin, name)(*args), getattr(pyg, name)(*args)  # the parents exist already
        members = {method: overrides[method], "propagate": builtin.MessagePassing.propagate}
        theirs = type("Theirs", (getattr(builtin, name),), members)(*args).double()
        ours = type("Ours", (getattr(pyg, name),), {method: overrides[method]})(*args).double()
        ours.load_state_dict(theirs.state_dict(keep_vars=True), assign=True)
        agree(theirs, ours, random_graph().features(3), random_graph().edge_index)

    def test_decomposed_layers(self, name, args):
        (theirs, ours), widths, graph = twins(name, *args), [], random_graph()
        ours.decomposed_layers = 2
        with mock.patch.object(ours.aggr_module, "forward", wraps=ours.aggr_module.forward) as spy:
            agree(theirs, ours, graph.features(3), graph.edge_index)
            widths = [call.args[0].size(-1) for call in spy.call_args_list]
        assert max(widths) <= 2

    @pytest.mark.parametrize("change", ["prune", "spectral_norm", "replace", "bias", "hook"])
    def test_an_altered_linear_layer_is_called(self, name, args, change):
        theirs, graph = twins(name, *args)[0].eval(), random_graph()
        holder, key = (theirs, "lin") if name == "GCNConv" else (theirs.lins, "1")
        lin = getattr(holder, key)
        if change == "prune":
            prune.l1_unstructured(lin, "weight", 0.5)
        elif change == "spectral_norm":
            spectral_norm(lin)
        elif change == "hook":
            lin.register_forward_hook(lambda _, inputs, out: out.tanh())
        else:
            new = torch.nn.Linear(*args[:2]).double()
            setattr(
                holder, key, new if change == "bias" else torch.nn.Sequential(new, torch.nn.Tanh())
            )
        x = graph.features(3)
        wanted = theirs(x, graph.edge_index)
        same_function(
            gcn_ext.convert(theirs)(x, graph.edge_index), wanted, [x, *theirs.parameters()]
        )

    def test_lazy_layers(self, name, args):
        outs = []
        for module in builtin, pyg:
            torch.manual_seed(1)
            outs.append(getattr(module, name)(-1, *[2] * len(args[1:]))(torch.ones(3, 5), PATH))
        close(*outs, 1e-6)
        layer = getattr(pyg, name)(-1, *args[1:], weight_initializer=torch.nn.init.ones_)
        first = layer(torch.ones(3, 5), PATH)
        assert (parameters(layer)[0] == 1).all()
        assert torch.equal(first, layer(torch.ones(3, 5), PATH))

    def test_the_framework_kernel_goes_through_message_and_aggregate(self, name, args):
        layer, graph = twins(name, *args)[1], random_graph()
        with mock.patch.object(
            layer, "message_and_aggregate", wraps=layer.message_and_aggregate
        ) as spy:
            layer(graph.features(3), graph.edge_index)
            assert not spy.called
            with gcn_ext.use_kernel("framework"):
                layer(graph.features(3), graph.edge_index)
            assert spy.call_args.args[0].layout == torch.sparse_csr


def test_a_hook_on_message_and_aggregate():
    graph, layers = random_graph(), twins("GCNConv", 3, 2)
    for layer in layers:
        layer.register_message_and_aggregate_forward_hook(lambda _, inputs, out: out.tanh())
    agree(*layers, graph.features(3), *FORMS["CSR"](graph.edge_index, graph.weight, graph.n))


@pytest.mark.parametrize("aggr", ["add", builtin.SumAggregation()], ids=str)
def test_a_converted_chebyshev_layer_takes_that_hook_too(aggr):
    layer, x, seen = builtin.ChebConv(3, 2, 3, aggr=aggr), torch.randn(3, 3), []
    wanted = layer(x, PATH)
    layer.register_message_and_aggregate_forward_hook(lambda *_: seen.append(None))
    close(gcn_ext.convert(layer)(x, PATH), wanted, 1e-6)
    assert len(seen) == 2


def test_options_are_read_at_every_call():
    (theirs, ours), graph = twins("GCNConv", 3, 2), random_graph()
    for option, value in ("improved", True), ("add_self_loops", False), ("normalize", False):
        for layer in theirs, ours:
            setattr(layer, option, value)
        agree(theirs, ours, graph.features(3), *simple(graph))


@pytest.mark.parametrize(
    ("variant", "options", "allowed"),
    [
        ("sym", {"improved": True}, False),
        ("sym", {"normalize": False}, False),
        ("sym", {"add_self_loops": False}, False),
        ("sum", {"add_self_loops": True}, False),
        ("sum", {"aggr": "mean"}, False),
        ("sum", {"normalize": False}, True),
        ("self_loop", {"normalize": False}, True),
        ("laplacian_sym", {"add_self_loops": False}, True),
        ("rw", {"add_self_loops": True, "cached": True}, True),
        ("laplacian_sym", {"K": 2, "normalization": None}, False),
        ("laplacian_rw", {"K": 2, "normalization": "rw"}, True),
    ],
)
def test_options_that_contradict_a_variant(variant, options, allowed):
    cls = pyg.ChebConv if "K" in options else pyg.GCNConv
    if allowed:
        layer, x = cls(2, 2, variant=variant, **options), torch.randn(3, 2)
        close(layer(x, PATH), expected(layer, x, PATH), 1e-6)
    else:
        with pytest.raises(ValueError, match="contradicts"):
            cls(2, 2, variant=variant, **options)


@given(graphs(min_nodes=1, weighted=True), st.sampled_from(VARIANTS))
def test_a_mask_scales_the_callers_edges_after_normalisation(graph, variant):
    builtin.GCNConv(2, 2)  # PyG's generated code for the parent must not be picked up
    layer = type("Mine", (pyg.GCNConv,), {})(2, 2, variant=variant).double()
    edges, weight, x = graph.edge_index, graph.weight.detach(), graph.features(2)
    mask = torch.rand(len(weight), dtype=torch.float64, requires_grad=True)
    set_masks(layer, mask, edges, apply_sigmoid=False)
    degree = gcn_ext.degree(edges, weight, num_nodes=graph.n, variant=variant)
    powers = {"mean": (-1, 0), "rw": (-1, 0), "sym": (-0.5, -0.5), "sym_no_loops": (-0.5, -0.5)}
    left, right = powers.get(variant.removeprefix("laplacian_"), (0, 0))
    value = (weight * degree[edges[1]] ** left * degree[edges[0]] ** right).nan_to_num(posinf=0)
    lost = (
        reference.adjacency(edges, value * (1 - mask), num_nodes=graph.n) @ x @ layer.lin.weight.T
    )
    whole = expected(layer, x, edges, weight)
    same_function(
        layer(x, edges, weight), whole + lost if variant in LAPLACIANS else whole - lost, [mask]
    )
    clear_masks(layer)
    close(layer(x, edges, weight), whole)


@pytest.mark.parametrize("model", ["GCN", "ChebNet", "GraphClassifier"])
def test_gnn_explainer(model):
    level = "graph" if model == "GraphClassifier" else "node"
    config = {"mode": "multiclass_classification", "task_level": level, "return_type": "raw"}
    edges, x = random_graph().edge_index, torch.randn(12, 3)
    edges = edges[:, edges[0] != edges[1]]
    nets = [getattr(pyg, model)(3, 8, 2, 2, variant=None)]
    if level == "node":
        nets.append(copy.deepcopy(nets[0]))
        sizes = [(3, 8), (8, 2)]
        theirs = [builtin.GCNConv(*s) if model == "GCN" else builtin.ChebConv(*s, 3) for s in sizes]
        lines = [(theirs[0], "x, e -> x"), torch.nn.ReLU(), (theirs[1], "x, e -> x")]
        for layer, ours in zip(theirs, nets[0].convs):
            layer.load_state_dict(ours.state_dict())
        nets[1] = builtin.Sequential("x, e", lines)
    masks = []
    for net in nets:
        torch.manual_seed(0)
        explainer = Explainer(net, GNNExplainer(epochs=10), "model", config, "attributes", "object")
        masks.append(explainer(x, edges, index=0).edge_mask)
    assert masks[0].shape == (edges.size(1),)
    assert masks[0].std() > 0
    close(masks[0], masks[-1], 1e-4)


INSPECTED = "message aggregate message_and_aggregate update edge_update explain_message".split()
LAYERS = [
    cls
    for cls in map(vars(pyg).get, pyg.__all__)
    if isinstance(cls, type) and issubclass(cls, builtin.MessagePassing)
]


def oldest_pyg_reads(annotation):
    """PyG 2.6 looks for a name on each part of an annotation, which `Any` and `A | B` lack."""
    if annotation is typing.Any or isinstance(annotation, types.UnionType):
        return False
    return all(map(oldest_pyg_reads, typing.get_args(annotation)))


@pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: layer.__name__)
def test_the_signatures_that_pyg_inspects_suit_the_oldest_pyg(layer):
    for name in INSPECTED:
        if (method := getattr(layer, name)).__module__.startswith("gcn_ext"):
            for argument, annotation in inspect.get_annotations(method).items():
                assert oldest_pyg_reads(annotation), f"{name} has {argument}: {annotation}"


def test_the_sum_variant_passes_pygs_test_for_bipartite_layers():
    layer, x = pyg.GCNConv(3, 2, variant="sum"), {"a": torch.randn(3, 3), "b": torch.randn(3, 9)}
    out = builtin.HeteroConv({("a", "to", "b"): layer})(x, {("a", "to", "b"): PATH})
    close(out["b"], expected(layer, x["a"], PATH), 1e-6)


def test_to_hetero_with_lazy_sizes():
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = pyg.GCNConv(-1, 4, add_self_loops=False)

        def forward(self, x, edge_index):
            return self.conv(x, edge_index)

    x = {"user": torch.randn(3, 5), "item": torch.randn(2, 7)}
    buys = torch.tensor([[0, 1, 2], [0, 1, 1]])
    edges = {("user", "buys", "item"): buys, ("item", "sold", "user"): buys.flip(0)}
    model = builtin.to_hetero(Net(), (list(x), list(edges)))
    m = torch.tensor([[1, 0, 0], [0, 0.5**0.5, 0.5**0.5]])
    out = model(x, edges)
    close(out["item"], m @ model.conv["user__buys__item"].lin(x["user"]), 1e-6)
    close(out["user"], m.T @ model.conv["item__sold__user"].lin(x["item"]), 1e-6)


def test_loader_batches():
    items = [Data(torch.randn(n, 3), random_graph(n, 3 * n).edge_index) for n in (4, 7, 1, 5)]
    model = pyg.ChebNet(3, 4, 2, variant="laplacian")
    out = [model(b.x, b.edge_index, batch=b.batch) for b in DataLoader(items, batch_size=3)]
    close(torch.cat(out), torch.cat([model(d.x, d.edge_index) for d in items]), 1e-5)


@pytest.mark.parametrize("args", [(3, 8, 1), (3, 8, 3, 2, 0.5)])
def test_our_gcn_is_pygs(args):
    graph, outs = random_graph(), []
    x = graph.features(3)
    for module in builtin, pyg:
        torch.manual_seed(1)
        outs.append(module.GCN(*args).double()(x, *simple(graph)))
    same_function(*outs, [x])
    pyg.GCN(*args).load_state_dict(builtin.GCN(*args).state_dict())


FOREIGN = {
    "GCN": lambda: builtin.GCN(3, 8, 3, 2, norm="batch_norm", jk="cat"),
    "Sequential": lambda: builtin.Sequential(
        "x, e", [(builtin.ChebConv(3, 4, 2), "x, e -> x"), torch.nn.ReLU()]
    ),
    "GAE": lambda: builtin.GAE(builtin.GCN(3, 8, 2)),
    "GraphUNet": lambda: builtin.GraphUNet(3, 8, 2, depth=2),
    "DirGNNConv": lambda: builtin.DirGNNConv(builtin.GCNConv(3, 2)),
    "AntiSymmetricConv": lambda: builtin.AntiSymmetricConv(3, num_iters=3),
}


@pytest.mark.parametrize("name", FOREIGN)
def test_convert_on_pygs_models(name):
    model, graph = FOREIGN[name]().double().eval(), random_graph()
    x = graph.features(3)
    wanted = model(x, graph.edge_index)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "gcn_ext")
        gcn_ext.convert(model, force=name == "GraphUNet")
    with (
        mock.patch.object(builtin.GCNConv, "forward", None),
        mock.patch.object(builtin.ChebConv, "forward", None),
    ):
        same_function(model(x, graph.edge_index), wanted, [x, *model.parameters()])


def test_convert_leaves_what_could_answer_differently_and_warns_once():
    mine = type("Mine", (builtin.GCNConv,), {})
    layers = (
        builtin.GCNConv(2, 2, improved=True),
        builtin.ChebConv(2, 2, 2, "rw"),
        mine(2, 2),
        builtin.GCNConv(2, 2),
    )
    model = torch.nn.ModuleList(layers)
    with pytest.warns(
        UserWarning, match=r"(?s)0 .*improved.*1 .*normalization.*2 \(Mine\)"
    ) as caught:
        gcn_ext.convert(model)
    assert len(caught) == 1
    assert [type(m) for m in model] == [builtin.GCNConv, builtin.ChebConv, mine, pyg.GCNConv]
    with pytest.warns(UserWarning, match="Mine"):
        gcn_ext.convert(model, force=True)
    assert [type(m) for m in model] == [pyg.GCNConv, pyg.ChebConv, mine, pyg.GCNConv]


def test_convert_after_explaining_and_while_lazy():
    layer, x = builtin.GCNConv(-1, 2), torch.randn(3, 4)
    set_masks(layer, torch.ones(4), PATH)
    clear_masks(layer)
    gcn_ext.convert(layer)
    set_masks(layer, torch.zeros(4), PATH, apply_sigmoid=False)
    close(layer(x, PATH), layer.lin(x) / torch.tensor([[2], [3], [2]]), 1e-6)


@pytest.mark.filterwarnings("ignore:Sparse")
def test_compare_leaves_a_lazy_cached_model_alone_and_takes_a_pruned_one():
    model, x = builtin.GCNConv(-1, 2, cached=True), torch.randn(3, 4)
    assert gcn_ext.compare(model, x, PATH).max_abs_diff < 1e-6
    assert torch.nn.parameter.is_lazy(model.lin.weight)
    assert model._cached_edge_index is None
    model(x, PATH)
    prune.l1_unstructured(model.lin, "weight", 0.5)
    assert gcn_ext.compare(model, x, PATH).max_grad_diff < 1e-6


def test_compare_on_a_model_that_writes_to_its_data():
    class Net(torch.nn.ModuleList):
        def forward(self, data):
            data.x = self[0](data.x.abs_(), data.edge_index)
            return data.x

    data = Data(-torch.ones(3, 4), PATH)
    assert gcn_ext.compare(Net([builtin.GCNConv(4, 2)]), data).max_abs_diff < 1e-6
    assert torch.equal(data.x, -torch.ones(3, 4))


def test_compare_on_unusual_models_and_graphs():
    x, weight = torch.randn(3, 4, requires_grad=True), torch.rand(4, requires_grad=True)
    for arguments in (
        (builtin.GroupAddRev(builtin.GCNConv(2, 2), num_groups=2), x, PATH),  # frees its output
        (builtin.GCNConv(4, 2, cached=True), x, PATH, weight),
        (builtin.GCNConv(4, 2), x, torch.eye(3).to_sparse_csr()),
    ):
        report = gcn_ext.compare(*arguments)
        assert max(report.max_abs_diff, report.max_grad_diff) < 1e-5


def test_compare_shows_a_real_difference():
    report = gcn_ext.compare(builtin.GCNConv(2, 2, improved=True), torch.randn(3, 2), PATH)
    assert min(report.max_abs_diff, report.max_grad_diff) > 1e-3


def test_compare_on_a_layers_forward_runs_the_converted_layers_own():
    layer, x = builtin.GCNConv(4, 3, improved=True), torch.randn(3, 4)
    wanted = gcn_ext.compare(layer, x, PATH).max_abs_diff
    assert gcn_ext.compare(layer.forward, x, PATH).max_abs_diff == wanted > 0.01
