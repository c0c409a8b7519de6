"""Our layers beside DGL's own, and inside DGL's tools."""

from unittest import mock

import dgl
import dgl.nn as builtin
import pytest
import torch
from adapters import close, expected, same_function
from hypothesis import given
from hypothesis import strategies as st
from strategies import PATH, VARIANTS, batches, graphs, random_graph
from test_cache import preparations
from torch.nn.utils import prune

import gcn_ext
from gcn_ext import dgl as ours
from gcn_ext import reference

pytestmark = [pytest.mark.dgl, pytest.mark.filterwarnings("ignore:lambda_max is not provided")]
NORMS = ["both", "left", "right", "none"]


def twins(name, *args, **options):
    """The built-in and ours, sharing their parameters."""
    theirs, mine = (getattr(m, name)(*args, **options).double() for m in (builtin, ours))
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    mine.load_state_dict(theirs.state_dict(keep_vars=True), assign=True)
    return theirs, mine


def agree(theirs, mine, graph, feat, **options):
    tensors = [t for t in (feat, *options.values()) if torch.is_tensor(t)]
    out, wanted = mine(graph, feat, **options), theirs(graph, feat, **options)
    same_function(out, wanted, [*tensors, *theirs.parameters()])


def as_dgl(graph, idtype=torch.int64):
    return dgl.graph(tuple(graph.edge_index), num_nodes=graph.n, idtype=idtype)


@given(
    graphs(min_nodes=1),
    st.sampled_from(NORMS),
    st.integers(2, 4),
    st.sampled_from([torch.int32, torch.int64]),
)
def test_graph_conv_equals_the_builtin(graph, norm, out, idtype):
    layers = twins("GraphConv", 3, out, norm, activation=torch.tanh, allow_zero_in_degree=True)
    agree(*layers, as_dgl(graph, idtype), graph.features(3), edge_weight=graph.weight)


@given(batches(min_nodes=1), st.integers(1, 4), st.integers(2, 4), st.booleans())
def test_chebyshev_equals_the_builtin(parts, k, out, with_lambda):
    graph = dgl.batch([as_dgl(part) for part in parts])
    x = torch.randn(graph.num_nodes(), 3, dtype=torch.float64, requires_grad=True)
    lambda_max = [1.5 + i for i in range(len(parts))] if with_lambda else None
    agree(*twins("ChebConv", 3, out, k), graph, x, lambda_max=lambda_max)


def test_chebyshev_takes_dgls_own_lambda():
    graph = dgl.batch([dgl.to_bidirected(as_dgl(random_graph())) for _ in "12"])
    layer, x = ours.ChebConv(3, 2, 3), torch.randn(24, 3)
    close(layer(graph, x, dgl.laplacian_lambda_max(graph)), layer(graph, x, "exact"), 1e-4)


@given(graphs(min_nodes=1, weighted=True, zeros=True))
def test_weighted_chebyshev_counts_a_zero_degree_as_one(graph):
    layer, x = ours.ChebConv(2, 2, 2, None, bias=False).double(), graph.features(2)
    a = reference.adjacency(graph.edge_index, graph.weight, num_nodes=graph.n)
    root = torch.where(a.sum(1) == 0, 1, a.sum(1)).sqrt()
    wanted = layer.linear(torch.cat([x, -(a / root / root[:, None]) @ x], 1))
    same_function(layer(as_dgl(graph), x, edge_weight=graph.weight), wanted, [x, graph.weight])


@pytest.mark.parametrize("out", [2, 4])
@pytest.mark.parametrize("shape", [(), (1,), (1, 1), (5, 1), "width"])
def test_heads_and_weights_that_broadcast(shape, out):
    graph, shape = random_graph(), (min(3, out),) if shape == "width" else shape
    x = torch.randn(12, 5, 3, dtype=torch.float64, requires_grad=True)
    weight = torch.rand(40, *shape, dtype=torch.float64, requires_grad=True)
    agree(*twins("GraphConv", 3, out), as_dgl(graph), x, edge_weight=weight)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_normalises_each_head_by_its_own_weights(variant):
    graph, layer = random_graph(), ours.GraphConv(3, 2, variant=variant).double()
    x, weight = torch.randn(12, 2, 3).double(), torch.rand(40, 2, 1).double().requires_grad_()
    heads = [expected(layer, x[:, h], graph.edge_index, weight[:, h]) for h in range(2)]
    same_function(layer(as_dgl(graph), x, edge_weight=weight), torch.stack(heads, 1), [weight])


def test_external_and_absent_weights():
    graph, weight = random_graph(), torch.randn(3, 2, dtype=torch.float64, requires_grad=True)
    agree(*twins("GraphConv", 3, 2, weight=False), as_dgl(graph), graph.features(3), weight=weight)
    agree(*twins("GraphConv", 3, 3, weight=False), as_dgl(graph), graph.features(3))


def test_one_number_per_node_without_a_weight():
    agree(*twins("GraphConv", 1, 1, weight=False), as_dgl(random_graph()), torch.randn(12).double())


def test_a_classifier_on_dgls_conventions_takes_a_graph_that_shrinks_to_one_node():
    model = ours.GraphClassifier(2, 4, 2, 3, variant=None)
    assert model(dgl.graph(([0, 1], [1, 0])), torch.randn(2, 2)).shape == (1, 3)


def test_compare_on_a_model_that_writes_to_its_graph():
    class Net(torch.nn.ModuleList):
        def forward(self, graph):
            graph.ndata["h"] = self[0](graph, graph.ndata["h"])
            return graph.ndata["h"]

    graph = as_dgl(random_graph())
    graph.ndata["h"] = torch.ones(12, 4)
    assert gcn_ext.compare(Net([builtin.GraphConv(4, 2)]), graph).max_abs_diff < 1e-6
    assert torch.equal(graph.ndata["h"], torch.ones(12, 4))


def test_errors_that_dgl_users_catch():
    graph, x = dgl.graph(([0], [1])), torch.randn(2, 3)
    with pytest.raises(dgl.DGLError, match="without in-edges"):
        ours.GraphConv(3, 2)(graph, x)
    with pytest.raises(dgl.DGLError, match="weight=False"):
        ours.GraphConv(3, 2, variant="sym")(graph, x, weight=torch.ones(3, 2))
    with pytest.raises(dgl.DGLError, match="norm"):
        ours.GraphConv(3, 2, norm="mean")


@pytest.mark.parametrize(
    ("norm", "fits"),
    [
        ("none", {"sum", "self_loop", "laplacian"}),
        ("right", {"mean", "rw", "laplacian_rw"}),
        ("left", set()),
    ],
)
def test_norms_that_contradict_a_variant(norm, fits):
    for variant in VARIANTS:
        if variant in fits:
            assert ours.GraphConv(2, 2, norm, variant=variant).variant == variant
        else:
            with pytest.raises(ValueError, match="contradicts"):
                ours.GraphConv(2, 2, norm, variant=variant)


@pytest.mark.parametrize(("name", "args"), [("GraphConv", (3, 2)), ("ChebConv", (3, 2, 3))])
class TestEitherLayer:
    def test_is_seeded_and_shaped_like_the_builtin(self, name, args):
        states = []
        for module in builtin, ours:
            torch.manual_seed(3)
            layer = getattr(module, name)(*args)
            states.append((layer.state_dict(), torch.rand(1)))
            assert isinstance(layer, getattr(builtin, name))
        torch.testing.assert_close(*states, rtol=0, atol=0)

    @pytest.mark.parametrize("kernel", ["auto", "framework"])
    def test_leaves_the_graph_alone_and_the_builtin_uncalled(self, name, args, kernel):
        (theirs, mine), graph, x = (
            twins(name, *args),
            as_dgl(random_graph()),
            torch.randn(12, 3).double(),
        )
        wanted = theirs(graph, x)
        graph.ndata["h"], graph.edata["w"] = x, (w := torch.ones(40))
        with mock.patch.object(getattr(builtin, name), "forward", None), gcn_ext.use_kernel(kernel):
            close(mine(graph, x, edge_weight=w), wanted)
        assert [*graph.ndata, *graph.edata] == ["h", "w"]
        assert graph.ndata["h"] is x

    def test_pruning(self, name, args):
        layer, graph = twins(name, *args)[0], random_graph()
        prune.l1_unstructured(getattr(layer, "linear", layer), "weight", 0.5)
        x = graph.features(3)
        wanted = layer(as_dgl(graph), x)
        same_function(gcn_ext.convert(layer)(as_dgl(graph), x), wanted, [x, *layer.parameters()])

    @pytest.mark.parametrize("form", ["csr", "csc"])
    def test_a_graph_restricted_to_one_format(self, name, args, form):
        graph, layer, x = random_graph(), twins(name, *args)[1], torch.randn(12, 3).double()
        wanted = layer(as_dgl(graph), x, edge_weight=graph.weight)
        close(layer(as_dgl(graph).formats(form), x, edge_weight=graph.weight), wanted)


def test_graphs_that_change_in_place():
    graph, layer = as_dgl(random_graph()), ours.GraphConv(2, 2, variant="sym").double()
    changes = [
        lambda: graph.add_edges([0, 3], [5, 5]),
        lambda: graph.remove_edges([0, 1]),
        lambda: graph.add_nodes(2),
        lambda: graph.remove_nodes([4]),
        lambda: graph.edges()[0].numpy().fill(1),
        lambda: graph.edges()[1][:5].zero_(),
    ]
    for change in [lambda: None, *changes]:
        change()
        x = torch.randn(graph.num_nodes(), 2).double()
        close(layer(graph, x), expected(layer, x, torch.stack(graph.edges())))


@pytest.mark.parametrize("norm", NORMS)
def test_blocks_and_pairs_equal_the_builtin(norm):
    _, _, (block,) = dgl.dataloading.NeighborSampler([2]).sample(
        as_dgl(random_graph()), torch.arange(4)
    )
    x, layers = torch.randn(block.num_src_nodes(), 3).double(), twins("GraphConv", 3, 2, norm)
    agree(*layers, block, x)
    agree(*layers, block, (x, x[:4]))
    bipartite = dgl.heterograph({("a", "to", "b"): ([0, 1, 1, 2], [0, 0, 1, 1])})
    agree(*layers, bipartite, (x[:3], x[:2]))


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_model_on_full_blocks_gives_the_full_result(variant):
    graph = random_graph(30, 60)
    model, x, whole = ours.GCN(3, 4, 2, variant=variant).double(), graph.features(3), as_dgl(graph)
    inputs, seeds, blocks = dgl.dataloading.NeighborSampler([-1, -1]).sample(
        whole, torch.tensor([7, 2])
    )
    degree = gcn_ext.degree(graph.edge_index, graph.weight, variant=variant)[inputs]
    out = model(blocks, x[inputs], [graph.weight[b.edata[dgl.EID]] for b in blocks], degree=degree)
    same_function(out, model(whole, x, graph.weight)[seeds], [x, *model.parameters()])


def test_per_feature_weights_on_a_block_scale_the_narrow_side():
    block = dgl.create_block((torch.arange(40), torch.arange(40) % 2))
    x, weight = torch.randn(40, 8).double(), torch.rand(40, 4).double()
    theirs, mine = twins("GraphConv", 8, 4)
    close(mine(block, x, edge_weight=weight), theirs(block, x, edge_weight=weight))


def test_what_blocks_and_bipartite_graphs_refuse():
    block, x = dgl.create_block(([0, 1, 2], [0, 1, 1])), torch.randn(3, 2)
    bipartite = dgl.heterograph({("a", "to", "b"): tuple(PATH)})
    for variant in "sym", "laplacian_sym":
        with pytest.raises(ValueError, match="degree="):
            ours.GraphConv(2, 2, variant=variant)(block, x)
    with pytest.raises(ValueError, match="variant='sum'"):
        ours.GraphConv(2, 2, variant="rw")(bipartite, (x, x))
    with pytest.raises(ValueError, match="block"):
        ours.ChebConv(2, 2, 2)(block, x)
    with pytest.raises(ValueError, match="one per layer"):
        ours.GCN(2, 2, 2, variant="rw")([block], x)


@pytest.mark.parametrize("model", ["GCN", "ChebNet", "GraphClassifier"])
def test_gnn_explainer(model):
    graph, x = as_dgl(random_graph()), torch.randn(12, 3)
    explainer = builtin.GNNExplainer(
        getattr(ours, model)(3, 8, 2, 2), 2, num_epochs=10, alpha1=0, alpha2=0, log=False
    )
    masks = []
    for explainer.lr in 0, 0.1:  # without its penalties, only the model's gradient moves the mask
        torch.manual_seed(0)
        found = (
            explainer.explain_graph(graph, x)
            if model == "GraphClassifier"
            else explainer.explain_node(0, graph, x)
        )
        masks.append(found[-1])
    assert masks[1].isfinite().all()
    assert (masks[0] - masks[1]).abs().max() > 0.05


def test_convert_on_dgls_models():
    graph = dgl.heterograph(
        {("u", "knows", "u"): tuple(PATH), ("u", "buys", "i"): ([0, 1, 2], [0, 1, 1])}
    )
    feats = {"u": torch.randn(3, 3).double(), "i": torch.randn(2, 3).double()}
    hetero = builtin.HeteroGraphConv({e: builtin.GraphConv(3, 2) for e in graph.etypes}).double()
    chain = builtin.Sequential(builtin.GraphConv(3, 4), builtin.ChebConv(4, 2, 3)).double()

    def run():
        return torch.cat([*hetero(graph, feats).values(), chain(graph["knows"], feats["u"])])

    wanted, both = run(), torch.nn.ModuleList([hetero, chain])
    gcn_ext.convert(both)
    with (
        mock.patch.object(builtin.GraphConv, "forward", None),
        mock.patch.object(builtin.ChebConv, "forward", None),
    ):
        same_function(run(), wanted, list(both.parameters()))


def test_a_variant_works_on_a_relation_within_one_node_type():
    graph = dgl.heterograph({("u", "knows", "u"): tuple(PATH), ("u", "buys", "i"): ([0], [0])})
    layer, x = ours.GraphConv(3, 2, variant="sym"), torch.randn(3, 3)
    model = builtin.HeteroGraphConv({"knows": layer, "buys": ours.GraphConv(3, 2, variant="sum")})
    close(model(graph, {"u": x, "i": x[:1]})["u"], expected(layer, x, PATH), 1e-6)


def test_the_relations_of_a_heterograph_are_prepared_once_and_follow_changes():
    graph = dgl.heterograph({("u", "knows", "u"): tuple(PATH), ("u", "buys", "i"): ([0], [0])})
    layer, x = ours.GraphConv(3, 2, variant="sym"), torch.randn(3, 3)
    with preparations() as assemble:
        for change in range(4):
            if change == 3:
                graph.add_edges([0], [2], etype="knows")
            edges = torch.stack(graph.edges(etype="knows"))
            close(layer(graph["knows"], x), expected(layer, x, edges), 1e-6)
    assert assemble.call_count == 2


def test_coarsen_keeps_the_batch():
    graph = dgl.batch([as_dgl(random_graph(n, 3 * n), torch.int32) for n in (6, 1, 9)])
    smaller, feat, weight, cluster = ours.coarsen(graph, torch.randn(16, 2))
    assert (smaller.idtype, smaller.num_nodes(), smaller.num_edges()) == (
        torch.int32,
        len(feat),
        len(weight),
    )
    sizes = [len(part.unique()) for part in cluster.split([6, 1, 9])]
    assert [part.num_nodes() for part in dgl.unbatch(smaller)] == sizes
