"""`gcn_ext.dropout` on features, and `M.dropout` on an operator's edges."""

import copy
import pickle
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from adapters import Net, close
from hypothesis import given
from hypothesis import strategies as st
from strategies import LAPLACIANS, VARIANTS, graphs, random_graph
from torch import nn
from torch.utils.checkpoint import checkpoint

import gcn_ext
from gcn_ext import Graph, dropout, measure, reference
from gcn_ext.kernels.sparse import cpu


def correlation(a, b):
    return torch.corrcoef(torch.stack([a.flatten(), b.flatten()]).double())[0, 1].abs()


@pytest.mark.parametrize("p", [1e-4, 0.1, 0.25, 0.5, 1 / 512, 0.999])
def test_the_rate_and_the_scale(device, p):
    out = dropout(x := 1 + torch.rand(2000, 500, device=device), p)
    kept = out != 0
    assert abs(kept.double().mean() - (1 - p)) < 5 * (p * (1 - p) / x.numel()) ** 0.5
    close(out[kept] * (1 - p), x[kept], 1e-4)


@pytest.mark.parametrize("p", [0.3, 0.5])
def test_the_draws_are_independent(p):
    first, second = (dropout(torch.ones(1000, 256), p) != 0 for _ in "ab")
    others = [second, *[first.flatten().roll(shift) for shift in (1, 2, 4, 8, 256)]]
    assert max(correlation(first, other) for other in others) < 5 / first.numel() ** 0.5


@pytest.mark.parametrize("density", [1, 0.01])
def test_it_follows_the_seed_with_or_without_a_gradient_and_in_place(density):
    x, found = torch.randn(1000, 300) * (torch.rand(1000, 300) < density), []
    for given_x, inplace in (x, False), (x.clone().requires_grad_(), False), (x.clone(), True):
        torch.manual_seed(3)
        found.append(out := dropout(given_x, 0.3, inplace=inplace))
        assert (out is given_x) == inplace
    assert torch.equal(found[0], found[1])
    assert torch.equal(found[0], found[2])
    assert not torch.equal(found[0], dropout(x, 0.3))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_draws_alike_in_both_runs(reentrant):
    x = torch.ones(100, 200, requires_grad=True)
    out = checkpoint(dropout, x, 0.4, use_reentrant=reentrant)
    out.sum().backward()
    assert torch.equal(x.grad, out)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_dtypes_and_strides(dtype):
    out = dropout(x := torch.ones(50, 30, 20, dtype=dtype).permute(2, 0, 1))
    assert (out.dtype, out.stride(), out.unique().tolist()) == (dtype, x.stride(), [0, 2])


def test_the_ends_of_the_range_and_beyond():
    x = torch.randn(100, 200, requires_grad=True)
    assert dropout(x, 0) is x
    assert dropout(x, 0.5, training=False) is x
    assert not dropout(x, 1).any()
    assert not torch.autograd.grad(dropout(x, 1).sum(), x)[0].any()
    M = Graph(random_graph().edge_index).operator()
    assert M.dropout(0) is M.dropout(0.5, training=False) is M
    for p in -0.1, 1.5, torch.nan, "half":
        for call in lambda p: dropout(x, p), M.dropout:
            with pytest.raises(ValueError, match="`p` must be a number from 0 to 1"):
                call(p)
    with pytest.raises(TypeError, match="floating-point"):
        dropout(torch.ones(3, dtype=torch.long))


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
@pytest.mark.parametrize("inplace", [False, True])
def test_sparse_features(device, layout, inplace):
    dense = (torch.rand(300, 200, device=device) < 0.3).float()
    out = dropout(x := dense.to_sparse(layout=layout), 0.5, inplace=inplace)
    assert (out is x) == inplace
    assert out.to_dense()[dense != 0].unique().tolist() == [0, 2]
    assert not out.to_dense()[dense == 0].any()


@pytest.mark.skipif(torch.__version__ < "2.11", reason="only eager use is tested on old torch")
def test_in_a_trace_the_draws_are_torchs():
    x, module = torch.ones(100, 200), gcn_ext.Dropout(0.3)
    torch.manual_seed(0)
    wanted = F.dropout(x, 0.3)
    traced = [torch.jit.script(module), torch.fx.symbolic_trace(module)]
    for run in *traced, torch.compile(module, backend="eager", fullgraph=True):
        torch.manual_seed(0)
        assert torch.equal(run(x), wanted)


def test_convert_takes_dropout_only_if_asked_and_revert_gives_it_back(adapter):
    model = nn.ModuleList([Net(adapter), nn.Dropout(0.3, inplace=True)])
    assert type(gcn_ext.convert(model)[1]) is nn.Dropout
    assert type(gcn_ext.convert(model, dropout=True)[1]) is gcn_ext.Dropout
    assert model[1](x := torch.ones(100, 200)) is x
    assert type(gcn_ext.revert(model)[1]) is nn.Dropout
    with pytest.warns(UserWarning, match="Replace calls of `F.dropout`"):
        gcn_ext.convert(Net(adapter), dropout=True)


@pytest.mark.parametrize("as_module", [False, True])
def test_compare_says_how_to_speed_up_dropout(adapter, inputs, as_module):
    class Dropping(Net):
        def encode(self, x, graph):
            wide = x.new_ones(1000, 1000)
            wide = self.drop(wide) if as_module else F.dropout(wide, 0.5, self.training)
            return self(x * wide[0, 0], graph)

    model = Dropping(adapter)
    model.drop = nn.Dropout()
    with mock.patch.object(measure, "race", lambda steps, *_, **__: dict.fromkeys(steps, 1)):
        report, evaluated = (gcn_ext.compare(model.train(t).encode, *inputs) for t in (True, False))
    assert report.layers == evaluated.layers != ()
    assert report.max_abs_diff < 1e-9
    assert (report.dropout_share, evaluated.dropout_share) == (1, 0)
    on_cpu = adapter.device == "cpu"  # elsewhere, our dropout is torch's
    assert ("dropout=True" in str(report)) == (on_cpu and as_module)
    assert ("`gcn_ext.dropout`" in str(report)) == (on_cpu and not as_module)


def operator(graph, variant, scaled=False):
    return graph.scaled_laplacian(variant, 3.0) if scaled else graph.operator(variant)


@given(
    graph=graphs(min_nodes=1),
    variant=st.sampled_from(VARIANTS),
    scaled=st.booleans(),
    kernel=st.sampled_from(["auto", "framework", "per_edge"]),
)
def test_edge_dropout_is_the_reference_with_each_edge_scaled(graph, variant, scaled, kernel):
    """Given the draw. An edge's share is its weight, over the degrees of the whole graph."""
    (n, edges, weight), scaled, p = graph, scaled and variant in LAPLACIANS, 0.4
    weight = torch.ones(edges.size(1)).double() if weight is None else weight.detach()
    held = Graph(
        edges, graph.weight if graph.weight is None else weight.requires_grad_(), num_nodes=n
    )
    dropped = operator(held, variant, scaled).dropout(p)
    on_edges, on_loops = (mask.double() / (1 - p) for mask in dropped._draw[:2])

    a = reference.adjacency(edges, weight, num_nodes=n)
    added = reference.adjacency(edges, num_nodes=n).diagonal() == 0
    added = added * (variant in ("self_loop", "rw", "sym"))
    degree = a.sum(1) + added
    left, right = (
        (0.5, 0.5) if "sym" in variant else (1, 0) if variant[-2:] in ("rw", "an") else (0, 0)
    )
    left, right = (0, 0) if variant == "laplacian" else (left, right)
    safe = degree.masked_fill(degree == 0, 1)
    left, right = (torch.where(degree == 0, float(not e), safe**-e) for e in (left, right))
    wanted = reference.adjacency(edges, weight * on_edges, num_nodes=n) + (added * on_loops).diag()
    wanted = left[:, None] * wanted * right
    if variant in LAPLACIANS:
        wanted = (degree if variant == "laplacian" else torch.ones(n)).diag() - wanted
        wanted = 2 * wanted / 3 - torch.eye(n) if scaled else wanted

    x = graph.features(3)
    with gcn_ext.use_kernel(kernel):
        pairs = [(dropped @ x, wanted @ x), (dropped.T @ x, wanted.T @ x)]
    actual, expected = (torch.cat(parts) for parts in zip(*pairs))
    close(actual, expected)
    sources = [t for t in (x, weight) if t.requires_grad]
    for grads in zip(*[torch.autograd.grad(t.sin().sum(), sources) for t in (actual, expected)]):
        close(*grads)


def forms():
    n, edges, weight = random_graph()
    weight, dense = weight.detach(), torch.rand(n, n).double()
    return {
        "a list": Graph(edges, weight, num_nodes=n),
        "per sample": Graph(edges, torch.stack([weight, weight]), num_nodes=n),
        "dense": Graph.from_matrix(dense),
        "frozen and mostly zeros": Graph.from_matrix(nn.Parameter(dense * (dense < 0.1), False)),
        "dense per sample": Graph.from_matrix(torch.stack([dense, dense.T])),
    }


@pytest.mark.parametrize("form", forms())
@pytest.mark.parametrize("variant", ["sym", "mean", "laplacian_sym"])
def test_one_draw_serves_every_product_and_copy_and_is_right_on_average(form, variant):
    M = forms()[form].operator(variant)
    dropped, x = M.dropout(0.5).dropout(0.2), torch.randn(M.shape[-1], 2).double()
    dense = dropped.to_dense()
    assert not torch.equal(dense, M.to_dense())
    for other in dropped, dropped.T.T, copy.deepcopy(dropped), pickle.loads(pickle.dumps(dropped)):
        close(other @ x, dense @ x)
        close(other.T @ x.float(), (dense.mT @ x).float(), 1e-5)
    close(torch.vmap(dropped.matmul)(x[None])[0], dense @ x)
    mean = sum(M.dropout(0.2).to_dense() for _ in range(300)) / 300
    assert ((mean - M.to_dense()).abs() <= 0.2 * M.to_dense().abs() + 0.02).all()


def test_repeated_and_reverse_edges_and_loops_draw_separately():
    nodes = torch.arange(0, 20_000, 2)
    edges = torch.stack([nodes, nodes + 1])
    edges = torch.cat([edges, edges, edges.flip(0), nodes.expand(2, -1), nodes.expand(2, -1)], 1)
    M = Graph(edges).operator("self_loop").dropout(0.5)
    even = (torch.arange(20_000) % 2 == 0).float()
    (loops, repeated), (reverse, added) = ((M @ x).view(-1, 2).T / 2 for x in (even, 1 - even))
    for twice in repeated, loops:
        close(twice.long().bincount() / 10_000, torch.tensor([0.25, 0.5, 0.25]), 0.03)
    assert max(correlation(repeated, reverse), correlation(added, reverse)) < 0.05


def test_edge_dropout_sorts_nothing_after_its_first_step():
    M = Graph(torch.randint(500, (2, 10_000))).operator("sym_no_loops")
    x = torch.randn(500, 32, requires_grad=True)
    (M.dropout(0.3) @ x).sum().backward()
    with mock.patch.object(cpu, "_by_row", side_effect=AssertionError):
        (M.dropout(0.3) @ (M.dropout(0.3) @ x)).sum().backward()


@pytest.mark.skipif(torch.__version__ < "2.11", reason="only eager use is tested on old torch")
def test_edge_dropout_compiles_whole():
    graph, x = Graph(random_graph().edge_index), torch.randn(12, 3)

    def run(x):
        return graph.operator("rw").dropout(0.5).matmul(x)

    found = []
    for function in run, torch.compile(run, backend="eager", fullgraph=True):
        torch.manual_seed(0)
        found.append(function(x))
    close(*found, 1e-5)


def test_an_operator_with_learnable_weights_can_be_copied():
    n, edges, weight = random_graph()
    M = Graph(edges, num_nodes=n).operator(edge_weight=nn.Parameter(weight.detach())).dropout(0.3)
    close(copy.deepcopy(M).to_dense(), M.to_dense())


@pytest.mark.pyg
def test_appnp_drops_from_the_prepared_matrix_and_keeps_a_laplacians_identity():
    edges, x = torch.randint(500, (2, 10_000)), torch.randn(500, 32)
    assert (edges[0] == edges[1]).any()
    layer = gcn_ext.pyg.APPNP(2, 0.1, dropout=0.3)
    layer(x, edges)
    with mock.patch.object(cpu, "_by_row", side_effect=AssertionError):
        layer(x, edges)
    edges = edges[:, edges[0] != edges[1]]
    layer = gcn_ext.pyg.APPNP(1, 0.0, dropout=1.0, variant="laplacian_sym")
    close(layer(x, edges), x)
