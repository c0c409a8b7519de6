"""Graphs between two sets of nodes."""

import pickle

import pytest
import torch
from adapters import close, parameters
from hypothesis import given
from hypothesis import strategies as st
from strategies import VARIANTS

import gcn_ext
from gcn_ext import Graph, reference

PLAIN = ["sum", "mean", "sym_no_loops"]


def drawn(sizes=(7, 4), count=15):
    edges = torch.stack([torch.randint(size, (count,)) for size in sizes])
    weight = (0.5 + torch.rand(count).double()).requires_grad_()
    return edges, weight, torch.randn(sizes[0], 3).double().requires_grad_()


def same_function(actual, wanted, sources):
    close(actual, wanted)
    for grads in zip(*[torch.autograd.grad(t.sin().sum(), sources) for t in (actual, wanted)]):
        close(*grads)


@given(
    sizes=st.tuples(st.integers(1, 6), st.integers(1, 6)),
    count=st.integers(0, 20),
    variant=st.sampled_from(PLAIN),
    kernel=st.sampled_from(["auto", "framework", "per_edge"]),
)
def test_operators(sizes, count, variant, kernel):
    torch.manual_seed(count)
    edges, weight, x = drawn(sizes, count)
    wanted = reference.matrix(edges, weight, num_nodes=sizes, variant=variant)
    graph = pickle.loads(pickle.dumps(Graph(edges, num_nodes=sizes)))
    M = graph.operator(variant, edge_weight=weight)
    assert M.shape == sizes[::-1]
    with gcn_ext.use_kernel(kernel):
        same_function(M.T @ (M @ x), wanted.T @ wanted @ x, [x, weight])


@pytest.mark.parametrize("variant", PLAIN)
@pytest.mark.parametrize("held", [False, True])
def test_layers_take_a_pair_of_features(every_route, variant, held):
    edges, weight, x = (t.to(every_route.device) for t in drawn())
    layer, pair = every_route.gcn(3, 2, variant=variant), (x, x.new_zeros(4, 3))
    graph = Graph(edges, num_nodes=(7, 4)) if held else edges
    with gcn_ext.use_kernel(every_route.route.replace("hooked", "per_edge")):
        if every_route.name == "pyg":
            out = layer(pair, graph, weight)
        else:
            if not held:
                graph = __import__("dgl").heterograph(
                    {("a", "to", "b"): tuple(edges)}, {"a": 7, "b": 4}
                )
            out = layer(graph, pair, edge_weight=weight)
    m, (weights, bias) = (
        reference.matrix(edges, weight, num_nodes=(7, 4), variant=variant).cpu(),
        parameters(layer),
    )
    same_function(out, m @ x.cpu() @ weights[0] + bias, [x, weight])


def test_what_two_sets_cannot_do():
    edges = drawn((4, 4))[0]
    graph = Graph(edges, num_nodes=(4, 4))
    for variant in set(VARIANTS) - set(PLAIN):
        with pytest.raises(ValueError, match="'mean' or 'sym_no_loops'"):
            graph.operator(variant)
    with pytest.raises(ValueError, match="bipartite"):
        gcn_ext.degree(graph, variant="mean")
    with pytest.raises(ValueError, match="`batch`"):
        Graph(edges, num_nodes=(4, 4), batch=torch.zeros(4).long())
    with pytest.raises(ValueError, match="the destinations"):
        Graph(edges, num_nodes=(4, 5)).operator("sum").T @ torch.ones(4)
    with pytest.raises(IndexError, match="there are 2 nodes"):
        Graph(edges, num_nodes=(4, 2))
    with pytest.raises(TypeError, match="`num_nodes` must be an integer"):
        Graph(edges, num_nodes=(4, None))


@pytest.mark.pyg
class TestEdgeIndex:
    @pytest.mark.parametrize(
        ("known", "shape", "is_one_set"),
        [
            ((5, 3), (3, 5), False),
            ((5, 5), (5, 5), True),
            ((5, None), (5, 5), True),
            ((None, 3), (3, 4), False),
            ((None, None), (4, 4), True),
        ],
    )
    def test_it_supplies_the_sizes_that_it_knows(self, known, shape, is_one_set):
        from torch_geometric import EdgeIndex

        graph = Graph(EdgeIndex([[0, 3], [2, 1]], sparse_size=known))
        assert graph.operator("sum").shape == shape
        if is_one_set:
            assert graph.operator("sym").shape == shape
        else:
            with pytest.raises(ValueError, match="two sets"):
                graph.operator("sym")

    @pytest.mark.parametrize("flow", ["source_to_target", "target_to_source"])
    def test_a_rectangular_one_gives_a_row_for_each_destination(self, flow):
        from torch_geometric import EdgeIndex

        edges, _, x = drawn()
        layer = gcn_ext.pyg.LGConv(variant="mean", flow=flow)
        given = EdgeIndex(edges, sparse_size=(7, 4))
        if flow == "target_to_source":
            given = EdgeIndex(edges.flip(0), sparse_size=(4, 7))
        close(layer(x, given), reference.matrix(edges, num_nodes=(7, 4), variant="mean") @ x)
        with pytest.raises(ValueError, match="`sparse_size`"):
            layer(x[:6], given)
        assert len(layer(x, given.as_tensor())) == 7

    @pytest.mark.parametrize("flip", [False, True])
    @pytest.mark.parametrize(
        ("name", "sizes"),
        [("GCNConv", (3, 2)), ("SGConv", (3, 2)), ("ChebConv", (3, 2, 2)), ("APPNP", (2, 0.1))],
    )
    def test_sizes_that_pyg_took_from_the_ids_do_not_break_a_drop_in(self, name, sizes, flip):
        import torch_geometric as pyg

        edges, x = torch.tensor([[0, 1, 2, 3], [1, 0, 1, 2]]), torch.randn(4, 3)
        edges = edges.flip(0) if flip else edges
        given = pyg.EdgeIndex(edges)
        assert len(set(given.get_sparse_size())) == 2
        layer = getattr(pyg.nn, name)(*sizes)
        wanted = layer(x, edges)
        close(gcn_ext.convert(layer)(x, given), wanted, 1e-5)

    @pytest.mark.parametrize("name", ["ChebConv", "SGConv"])
    def test_with_a_variant_a_layer_of_several_steps_refuses_a_rectangular_one(self, name):
        from torch_geometric import EdgeIndex

        edges, _, x = drawn()
        layer = getattr(gcn_ext.pyg, name)(x.size(1), 2, 2, variant="laplacian_sym").double()
        given = EdgeIndex(edges, sparse_size=(7, 4))
        with pytest.raises(ValueError, match=r"several steps.*`as_tensor\(\)`"):
            layer(x, given)
        close(layer(x, given.as_tensor()), layer(x, edges))
