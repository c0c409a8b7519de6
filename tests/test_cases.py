"""Worked values on tiny graphs, each of which can be checked by hand."""

import pytest
import torch
from adapters import Adapter
from strategies import PATH, star

import gcn_ext
from gcn_ext import reference

TRIANGLE = torch.cat([PATH, torch.tensor([[0, 2], [2, 0]])], 1)
X = torch.tensor([[1.0], [2], [4]])
PYG = Adapter("pyg")

ON_PATH = {
    "sum": ([2, 5, 2], [4, 14, 6]),
    "self_loop": ([3, 7, 6], [5, 16, 10]),
    "rw": ([1.5, 2.3333, 3], [1.6667, 2.6667, 2.5]),
    "sym": ([1.3165, 2.7079, 2.8165], [1.2761, 3.2542, 2.2247]),
    "laplacian": ([-1, -1, 2], [-2, -4, 6]),
    "laplacian_rw": ([-1, -0.5, 2], [-1, -0.8, 2]),
    "laplacian_sym": ([-0.41421, -1.5355, 2.5858], [-0.26491, -1.7308, 2.4508]),
}


def gcn(adapter, **options):
    return adapter.gcn(
        1, 1, torch.float32, bias=False, weight_initializer=torch.nn.init.ones_, **options
    )


def t1(adapter, **options):
    values = iter([0, 1])
    options["weight_initializer"] = lambda w: w.fill_(next(values))
    return adapter.cheb(1, 1, 2, torch.float32, bias=False, **options)


def gives(out, values):
    assert out.flatten().tolist() == pytest.approx(values, rel=5e-5, abs=1e-6)


def with_loops(edges, *nodes):
    return torch.cat([edges, torch.tensor([nodes, nodes])], 1)


def matrix(edges, weight, layout=torch.sparse_coo):
    return reference.adjacency(edges, weight, num_nodes=3).float().to_sparse(layout=layout)


@pytest.mark.parametrize("variant", ON_PATH)
def test_variants_on_the_path(every_route, variant):
    for weight, values in zip([None, torch.tensor([2.0, 2, 3, 3])], ON_PATH[variant]):
        gives(every_route(gcn(every_route, variant=variant), X, PATH, weight), values)
        gives(reference.gcn(X, PATH, torch.ones(1, 1), edge_weight=weight, variant=variant), values)


@pytest.mark.pyg
class TestPyG:
    def test_1_improved_without_weights(self):
        gives(gcn(PYG, improved=True)(X, PATH), [1.2440, 2.4434, 3.2440])

    def test_2_random_walk_is_not_transposed(self):
        gives(t1(PYG, normalization="rw")(X, PATH), [-2, -2.5, -2])

    def test_3_cached_follows_the_graph(self):
        layer = gcn(PYG, cached=True)
        layer(X, PATH)
        gives(layer(X, TRIANGLE), [2.3333] * 3)

    def test_4_cached_with_learnable_weights(self):
        layer, weight = gcn(PYG, cached=True), torch.tensor([1.0, 2, 3, 4], requires_grad=True)
        first, second = (torch.autograd.grad(layer(X, PATH, weight).sum(), weight)[0] for _ in "12")
        assert first.any()
        assert torch.equal(first, second)

    def test_5_each_graph_has_its_own_default_lambda(self):
        x, edges = torch.cat([X, torch.ones(4, 1)]), torch.cat([PATH, star(3) + 3], 1)
        gives(PYG(t1(PYG, normalization=None), x, edges, sizes=[3, 4])[:3], [-1.5, -2.5, -3])

    def test_6_no_edges(self):
        gives(t1(PYG, normalization=None)(X, PATH[:, :0]), [-1, -2, -4])

    def test_7_gradient_at_zero_degree(self):
        weight = torch.tensor([1.0, 1, 0, 0], requires_grad=True)
        gcn(PYG, add_self_loops=False)(X, PATH, weight).sum().backward()
        gives(weight.grad, [-0.5, 0.5, 0, -1.5])

    def test_8_negative_degree(self):
        with pytest.raises(ValueError, match="node 0 a negative degree, -1,"):
            gcn(PYG)(X, PATH, torch.tensor([-2.0, -2, 1, 1]))

    def test_9_the_last_of_two_loops_counts(self):
        out = gcn(PYG)(X, with_loops(PATH, 0, 0), torch.tensor([1.0, 1, 1, 1, 1, 5]))
        gives(out, [1.3047, 2.5354, 2.8165])

    def test_10_chebyshev_on_sparse_inputs(self):
        for x, graph in (X, PATH), (X, matrix(PATH, None)), (X.to_sparse(), PATH):
            gives(t1(PYG)(x, graph), [-1.4142, -3.5355, -1.4142])

    def test_11_a_matrix_holds_its_own_weights(self):
        with pytest.raises(ValueError, match="holds its own weights"):
            gcn(PYG)(X, matrix(PATH, None), torch.ones(4))

    def test_13_bipartite(self):
        edges = torch.tensor([[0, 1, 1, 2], [0, 0, 1, 1]])
        gives(gcn(PYG, add_self_loops=False)((X, torch.zeros(2, 1)), edges), [1.7071, 3.8284])

    @pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
    def test_15_an_existing_loop(self, layout):
        edges, weight = with_loops(PATH, 0), torch.tensor([1.0, 1, 1, 1, 3])
        gives(gcn(PYG)(X, edges, weight), [1.3274, 2.5883, 2.8165])
        gives(gcn(PYG)(X, matrix(edges, weight, layout)), [1.3164, 2.5579, 2.8165])
        for graph in (edges, weight), (matrix(edges, weight, layout),):
            gives(gcn(PYG, variant="sym")(X, *graph), [1.3274, 2.5883, 2.8165])

    def test_20_a_mask_belongs_to_the_callers_edges(self):
        from torch_geometric.explain.algorithm.utils import set_masks

        layer, edges = gcn(PYG), with_loops(PATH, 0, 1, 2).unique(dim=1)
        mask = ((edges[0] != 0) | (edges[1] != 1)).float()
        set_masks(layer, mask, edges, apply_sigmoid=False)
        gives(layer(X, edges), [1.3165, 2.2997, 2.8165])


@pytest.mark.parametrize("dtype", [torch.int64, torch.float64])
def test_12_weights_of_another_dtype(every_route, dtype):
    out = every_route(
        gcn(every_route, variant="sym"), X, PATH, torch.tensor([2, 2, 3, 3], dtype=dtype)
    )
    assert out.dtype == torch.float32
    gives(out, ON_PATH["sym"][1])


def test_14_lambda_as_a_plain_number(adapter):
    gives(adapter(t1(adapter), X, PATH, lambda_max=2.0), [-1.4142, -3.5355, -1.4142])


def test_16_directed(adapter):
    edges = torch.tensor([[0, 0, 1], [1, 2, 2]])
    looped = with_loops(edges, 0, 1, 2)
    if adapter.name == "pyg":
        gives(adapter(gcn(adapter), X, edges), [1, 1.7071, 2.7272])
    else:
        gives(adapter(gcn(adapter), X, looped), [0.57735, 1.4082, 3.4592])
    for graph in edges, looped:
        gives(adapter(gcn(adapter, variant="sym"), X, graph), [1, 1.7071, 2.7272])


def test_17_exact_lambda(every_route):
    gives(gcn_ext.lambda_max(TRIANGLE), [1.5])
    gives(
        every_route(t1(every_route, lambda_max="exact"), X, TRIANGLE), [-3.6667, -2.6667, -0.66667]
    )


def test_18_lambda_of_one_edge():
    gives(gcn_ext.lambda_max(PATH[:, :2]), [2])
    gives(gcn_ext.lambda_max(PATH[:, :2], torch.tensor([3.0, 3]), variant="laplacian"), [6])


@pytest.mark.dgl
def test_19_block_with_degrees():
    import dgl

    graph = dgl.to_bidirected(dgl.graph(([0, 1, 2], [1, 2, 3])))
    block = dgl.to_block(dgl.in_subgraph(graph, [0]), [0])
    degree = gcn_ext.degree(torch.stack(graph.edges()))[block.srcdata[dgl.NID]]
    gives(degree, [2, 3])
    gives(gcn(Adapter("dgl"), variant="sym")(block, X[:2], degree=degree), [1.3165])
