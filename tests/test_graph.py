"""`Graph`: the forms that it is made from, its snapshot, and the layers that take it."""

import copy
import io
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
import torch
from adapters import Adapter, close, expected, same_function
from hypothesis import given, settings
from hypothesis import strategies as st
from strategies import PATH, VARIANTS, Drawn, graphs, joined, random_graph

import gcn_ext
from gcn_ext import Graph, reference

STORED = Path(__file__).parent / "checkpoints" / "graphs"
ROUTES = ["auto", "framework", "per_edge"]


def coo(graph):
    """With its duplicates, and in the order of its edges."""
    n, edges, weight = graph
    weight = torch.ones(edges.size(1)) if weight is None else weight
    return torch.sparse_coo_tensor(edges.flip(0), weight, (n, n), check_invariants=True)


def in_scipy(graph):
    matrix = coo(graph).detach()
    parts = matrix._values().numpy(), tuple(matrix._indices().numpy())
    return scipy.sparse.coo_array(parts, shape=matrix.shape)


def in_dgl(graph):
    return Adapter("dgl").graph(graph.edge_index, graph.n)


def listed(change):
    return lambda graph: Graph(change(graph.edge_index), graph.weight, num_nodes=graph.n)


FORMS = {
    "int64": listed(lambda edges: edges),
    "int32": listed(torch.Tensor.int),
    "uint8": listed(torch.Tensor.byte),
    "strided": listed(lambda edges: edges.T.contiguous().T),
    "coo": lambda graph: Graph.from_matrix(coo(graph)),
    "csr": lambda graph: Graph.from_matrix(coo(graph).to_sparse_csr()),
    "csc": lambda graph: Graph.from_matrix(coo(graph).to_sparse_csc()),
    "scipy coo": lambda graph: Graph.from_matrix(in_scipy(graph)),
    "scipy csr": lambda graph: Graph.from_matrix(scipy.sparse.csr_matrix(in_scipy(graph))),
    "scipy lil": lambda graph: Graph.from_matrix(in_scipy(graph).tolil()),
    "dgl": lambda graph: Graph.from_dgl(in_dgl(graph), graph.weight),
    "dgl int32": lambda graph: Graph.from_dgl(in_dgl(graph).int(), graph.weight),
    "dgl csr": lambda graph: Graph.from_dgl(in_dgl(graph).formats("csr"), graph.weight),
    "dgl csc": lambda graph: Graph.from_dgl(in_dgl(graph).formats("csc"), graph.weight),
}


def marked(names):
    return [pytest.param(name, marks=[pytest.mark.dgl] * ("dgl" in name)) for name in names]


def matrix(graph, variant="sym"):
    return reference.matrix(*graph[1:], num_nodes=graph.n, variant=variant)


def reopened(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize("form", marked(FORMS))
@settings(max_examples=settings().max_examples // 2)
@given(
    graphs() | st.sampled_from([120, 4095, 4096]),
    st.sampled_from(VARIANTS),
    st.sampled_from(ROUTES),
)
def test_every_form_gives_the_reference_matrix(form, drawn, variant, route):
    drawn = random_graph(120, drawn) if isinstance(drawn, int) else drawn
    graph, dense, x = FORMS[form](drawn), matrix(drawn, variant), drawn.features(2)
    assert graph.num_nodes == drawn.n
    merged = drawn.edge_index.unique(dim=1) if drawn.edge_index.numel() else drawn.edge_index
    assert graph.num_edges in (drawn.edge_index.size(1), merged.size(1))
    # Neither SciPy nor torch's conversion to CSC passes a gradient on.
    constant = form.startswith(("scipy", "csc")) or (form == "csr" and torch.__version__ < "2.3")
    inputs = [x] if constant else [x, drawn.weight]
    with gcn_ext.use_kernel(route):
        same_function(graph.operator(variant) @ x, dense @ x, inputs)
    close(reopened(graph).operator(variant).to_dense(torch.float64), dense)


def test_sizes_and_their_defaults():
    batch = torch.zeros(5, dtype=torch.long)
    assert (Graph(PATH).num_nodes, Graph(PATH).num_edges) == (3, 4)
    assert Graph(PATH, batch=batch).num_nodes == Graph(PATH, num_nodes=np.int64(5)).num_nodes == 5
    assert Graph(PATH[:, :0]).operator().shape == (0, 0)
    assert repr(Graph(PATH.repeat(1, 2))) == "Graph(num_nodes=3, num_edges=8)"


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("shape", [(3, 9), (9, 3)])
@pytest.mark.parametrize("form", marked(["torch", "scipy", "dgl"]))
def test_two_sets_of_nodes_take_only_the_sum(form, shape, route):
    dense = torch.rand(shape).double() * (torch.rand(shape) < 0.3)
    if form == "dgl":
        import dgl

        dst, src = dense.nonzero().T
        pairs = dgl.heterograph({("a", "to", "b"): (src, dst)}, dict(zip("ba", shape)))
        graph = Graph.from_dgl(pairs, dense[dst, src])
    else:
        sparse = dense.to_sparse() if form == "torch" else scipy.sparse.csc_array(dense.numpy())
        graph = Graph.from_matrix(sparse)
    M = reopened(graph).operator("sum")
    for ours, wanted in (M, dense), (M.T, dense.T):
        x = torch.randn(2, wanted.size(1), 2, dtype=torch.float64, requires_grad=True)
        assert ours.shape == wanted.shape
        close(ours.to_dense(), wanted)
        with gcn_ext.use_kernel(route):
            same_function(ours @ x, wanted @ x, [x])
    with pytest.raises(ValueError, match="variant='sum'"):
        graph.operator("rw")
    with pytest.raises(ValueError, match="set of nodes to itself"):
        graph.scaled_laplacian()


@pytest.mark.dgl
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_block_is_the_first_rows_of_its_graph(variant, route):
    import dgl

    drawn = random_graph(20, 30)
    inward = drawn.edge_index[1] < 8
    drawn = Drawn(20, drawn.edge_index[:, inward], drawn.weight[inward].requires_grad_())
    block = dgl.create_block(tuple(drawn.edge_index), num_src_nodes=20, num_dst_nodes=8)
    graph, x = Graph.from_dgl(block, drawn.weight), drawn.features(2)
    if "sym" in variant:
        with pytest.raises(ValueError, match="on a block needs the degrees"):
            graph.operator(variant)
        return
    M, dense = graph.operator(variant), matrix(drawn, variant)[:8]
    assert (graph.num_nodes, M.shape, M.T.shape) == (20, (8, 20), (20, 8))
    close(reopened(graph).operator(variant).to_dense(), dense)
    with gcn_ext.use_kernel(route):
        same_function(M.T @ (M @ x).sin(), dense.T @ (dense @ x).sin(), [x, drawn.weight])


@pytest.mark.dgl
def test_a_dgl_batch_keeps_its_graphs_apart_and_counts_the_empty_ones():
    import dgl

    parts = [random_graph(5, 9), random_graph(), Drawn(0, PATH[:, :0], torch.ones(0))]
    whole, batch = joined(parts)[0], dgl.batch([in_dgl(part) for part in parts])
    graph = Graph.from_dgl(batch, whole.weight)
    model, x = gcn_ext.dgl.GraphClassifier(2, 4, 2, 3).double(), whole.features(2)
    wanted = model(batch, x, whole.weight)
    batch.batch_num_nodes().copy_(torch.tensor([17, 0, 0]))
    Graph.from_dgl(batch, whole.weight)
    alone = [FORMS["int64"](part).scaled_laplacian("laplacian").to_dense() for part in parts[:2]]
    for each in graph, reopened(graph):
        close(each.scaled_laplacian("laplacian").to_dense(), torch.block_diag(*alone))
        close(model(each, x), wanted)


@pytest.mark.parametrize("edges", [40, 4096])
@pytest.mark.parametrize("form", marked(["int64", "int32", "coo", "csr", "scipy", "dgl"]))
def test_later_writes_do_not_reach_it_but_do_reach_the_next_one(form, edges):
    drawn = random_graph(12, edges)
    _, ids, weight = drawn
    if form == "coo":
        source = coo(drawn)
        ids, weight = source._indices()[1:], source._values()
    elif form == "csr":
        source = coo(drawn).to_sparse_csr()
        ids, weight = source.col_indices()[None], source.values()
    elif form == "scipy":
        source = in_scipy(drawn)
        ids, weight = torch.from_numpy(source.col)[None], torch.from_numpy(source.data)
    elif form == "dgl":
        source = in_dgl(drawn)
    else:
        source = ids = ids.to(getattr(torch, form))

    def make():
        if "int" in form:
            return Graph(source, weight, num_nodes=12)
        return Graph.from_dgl(source, weight) if form == "dgl" else Graph.from_matrix(source)

    graph, wanted, total = make(), matrix(drawn, "sum"), weight.sum()
    ids.numpy()[0], weight.numpy()[:] = 0, 2 * weight.numpy()
    close(make().operator("sum").to_dense()[:, 0].sum(), 2 * total)
    gcn_ext.clear_cache()
    close(graph.operator("sum").to_dense(), wanted)


def test_later_writes_to_batch_do_not_reach_it():
    batch, edges = torch.tensor([0, 0, 0, 1, 1]), torch.tensor([[0], [1]])
    graph = Graph(edges, batch=batch)
    wanted = Graph(edges, batch=batch.clone()).scaled_laplacian("laplacian_sym", [2, 4]).to_dense()
    batch.numpy()[2] = 1
    close(graph.scaled_laplacian("laplacian_sym", [2, 4]).to_dense(), wanted)


@pytest.mark.skipif(torch.__version__ < "2.11", reason="only eager use is tested on old torch")
@pytest.mark.parametrize("mode", ["compile", "grad"])
def test_a_graph_that_a_layer_keeps_from_its_first_call_is_a_snapshot_too(mode):
    drawn, kept = random_graph(), []

    def first(x):
        kept.append(Graph(*drawn[1:], num_nodes=12))
        return (kept[0].operator().matmul(x)).sum()

    wanted, x = matrix(drawn), drawn.features(2).detach()
    (torch.func.grad(first) if mode == "grad" else torch.compile(first, backend="eager"))(x)
    drawn.edge_index.zero_(), drawn.weight.zero_()
    close(kept[0].operator() @ x, wanted @ x)


@pytest.mark.parametrize("kind", ["Parameter", "frozen", "requires_grad", "column"])
@pytest.mark.parametrize("form", marked(["int64", "dgl"]))
def test_learnable_weights_are_followed(every_route, form, kind):
    drawn = random_graph(20)
    weight = drawn.weight[:, None] if kind == "column" else drawn.weight
    weight = torch.nn.Parameter(weight, kind != "frozen") if kind != "requires_grad" else weight
    drawn = drawn._replace(weight=weight.requires_grad_(kind != "frozen"))
    graph = FORMS[form](drawn).to(every_route.device)
    layer, x = every_route.gcn(2, 2, variant="sym"), drawn.features(2)
    for change in (
        lambda: None,
        lambda: weight.detach()[:9].add_(1),
        lambda: setattr(weight, "data", weight.data.flip(0)),
        lambda: weight.requires_grad_(not weight.requires_grad).data[9:].add_(1),
    ):
        change()
        ours = x.to(every_route.device)
        out = every_route.call(layer, ours, graph)
        same_function(out, expected(layer, x, *drawn[1:]), [x, weight], retain=False)
        same_function(graph.operator() @ ours, matrix(drawn) @ x, [x, weight], retain=False)
    weight.data[3] = torch.nan
    for use in graph.operator, lambda: every_route.call(layer, ours, graph):
        with pytest.raises(ValueError, match=r"`edge_weight` must be finite.*entry 3"):
            use()


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_sparse_parameter_is_followed(layout):
    if layout == torch.sparse_csr and torch.__version__ < "2.3":
        pytest.skip("this torch has no gradient for the values of a CSR tensor")
    drawn = random_graph()
    source = torch.nn.Parameter(coo(drawn).coalesce().to_sparse(layout=layout))
    graph, x = Graph.from_matrix(source), drawn.features(2).detach()
    for factor in 1, 2:
        source.detach().values().mul_(factor)
        close(out := graph.operator("sum") @ x, factor * matrix(drawn, "sum") @ x)
        (slope,) = torch.autograd.grad(out.sum(), source)
        close(slope.to_dense(), x.sum(1) * (matrix(drawn, "sum") != 0))


def saved(value):
    torch.save(value, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


@pytest.mark.parametrize("how", [copy.deepcopy, reopened, saved])
def test_a_copied_model_follows_its_own_weights(how):
    drawn, model = random_graph(), torch.nn.Module()
    model.weight = torch.nn.Parameter(drawn.weight.float())
    model.graph = Graph(drawn.edge_index, model.weight)
    other = how(model).double()
    other.weight.data[:9] += 1
    for each in model, other:
        wanted = matrix(drawn._replace(weight=each.weight))
        same_function(each.graph.operator().to_dense(), wanted, [each.weight], 1e-6)


def test_what_it_has_prepared_is_not_pickled():
    drawn = random_graph(200, 2000)
    graph = FORMS["int64"](drawn)
    before = len(pickle.dumps(graph))
    (graph.operator() @ drawn.features(2)).sum().backward()
    assert len(pickle.dumps(graph)) < before + 100


def test_stored_graphs_open_and_give_their_stored_matrices():
    """Each file maps a label to (graph, method, variant, matrix). Never rewrite one."""
    files = sorted(STORED.glob("*.pt"))
    assert files
    for file in files:
        for graph, method, variant, wanted in torch.load(file, weights_only=False).values():
            M = getattr(graph, method)(variant)
            close(M.to_dense(), wanted)
            close(M @ torch.eye(graph.num_nodes).double(), wanted)


def test_stored_operators_open_and_give_their_stored_matrices():
    """Each file maps a label to (operator, matrix). Never rewrite one."""
    files = sorted(STORED.with_name("operators").glob("*.pt"))
    assert files
    for file in files:
        for M, wanted in torch.load(file, weights_only=False).values():
            assert M.to_dense().dtype == wanted.dtype
            close(M.to_dense(), wanted, 1e-6)
            close(M @ torch.eye(M.shape[-1]).double(), wanted, 1e-6)


@pytest.mark.pyg
@pytest.mark.parametrize("file", sorted(STORED.glob("*.pt")), ids=lambda file: file.stem)
def test_a_stored_graph_remembers_the_form_that_it_came_in(file):
    stored = torch.load(file, weights_only=False)
    layer, x = Adapter("pyg").gcn(2, 2), torch.randn(5, 2).double()
    dense = stored["torch.sparse"][3]
    close(layer(x, stored["torch.sparse"][0]), layer(x, dense.to_sparse()))
    assert not torch.allclose(layer(x, stored["scipy"][0]), layer(x, dense.to_sparse()))


@pytest.mark.parametrize("learnable", [False, True])
def test_to_gives_a_graph_on_that_device_and_leaves_this_one(device, learnable):
    drawn = random_graph()
    weight, x = drawn.weight.requires_grad_(learnable), drawn.features(2)
    graph = Graph(drawn.edge_index, weight, batch=torch.zeros(12, dtype=torch.long))
    shadow = graph.to("meta")
    assert (shadow.num_nodes, shadow.num_edges) == (12, 40)
    for M in shadow.operator(), shadow.scaled_laplacian("laplacian"):
        out = M @ x.to("meta")
        assert (out.is_meta, out.shape) == (True, x.shape)
    for each, place in (graph.to(device), device), (graph.to(device).to("cpu"), "cpu"):
        same_function(each.operator() @ x.to(place), matrix(drawn) @ x, [x, weight])


SHARED = {
    "ChebConv": (3, 2, 3),
    "ChebIIConv": (4,),
    "TemporalChebConv": (3, 2, 3),
    "SGConv": (3, 2, 2),
    "TAGConv": (3, 2),
    "GCN": (3, 4, 2),
    "ChebNet": (3, 4, 2),
    "ChebNetII": (3, 4, 2),
    "GraphClassifier": (3, 4, 2, 2),
}
ARGUMENTS = {
    "pyg": SHARED
    | {"GCNConv": (3, 2), "SSGConv": (3, 2, 0.1), "APPNP": (2, 0.1), "GCN2Conv": (3, 0.1)}
    | {"LGConv": (), "ARMAConv": (3, 2, 2, 2), "MixHopConv": (3, 2)},
    "dgl": SHARED | {"GraphConv": (3, 2), "APPNPConv": (2, 0.1), "GCN2Conv": (3, 1)},
}


def everything(adapter, n):
    """Each layer and model by name, as a function of a graph and weights, and its features."""
    for name in adapter.module.__all__:
        if name == "coarsen":
            continue
        module = getattr(adapter.module, name)(*ARGUMENTS[adapter.name][name])
        for parameter in adapter.ready(module).parameters():
            torch.nn.init.uniform_(parameter, -0.5, 1)
        shape = (2, n, 3, 2) if name == "TemporalChebConv" else (n, 3)
        x = torch.randn(shape, dtype=torch.float64, device=adapter.device, requires_grad=True)

        def call(graph, weight=None, module=module, x=x, name=name, **options):
            features = [x, x.cos()] if name == "GCN2Conv" else [x]
            with adapter.context():
                if adapter.name == "pyg":
                    return module(*features, graph, weight, **options)
                keyword = "eweight" if hasattr(module, "num_layers") else "edge_weight"
                return module(graph, *features, **{keyword: weight})

        yield name, call, x


@pytest.mark.parametrize("weights", ["none", "constant", "learnable"])
def test_every_layer_and_model_takes_a_graph_with_weights_in_it_or_beside_it(every_route, weights):
    (n, edges, weight), sizes = joined([random_graph(8, 20), random_graph(12, 30)])
    own, device = every_route.graph(edges, n, sizes), every_route.device
    weight = None if weights == "none" else weight.to(device).requires_grad_(weights != "constant")
    batch = torch.repeat_interleave(torch.tensor(sizes, device=device))
    if every_route.name == "pyg":
        full, bare = Graph(own, weight, batch=batch), Graph(own)
    else:
        full, bare = Graph.from_dgl(own, weight), Graph.from_dgl(own)
    for name, call, x in everything(every_route, n):
        batched = name.startswith(("Cheb", "GraphC"))
        options = {"batch": batch} if batched else {}
        wanted = call(own, weight, **options)
        same_function(call(bare, weight, **options), wanted, [x, weight])
        if name != "TemporalChebConv" or every_route.name == "dgl":  # PyG's has no `batch`
            same_function(call(full), wanted, [x, weight])
        with pytest.raises(ValueError, match="`num_nodes` is 21"):
            call(Graph(edges.to(device), num_nodes=21))
        if weight is not None:
            with pytest.raises(ValueError, match=r"`edge_weight`.*holds its own"):
                call(full, weight)


@pytest.mark.parametrize("form", marked(["int64", "coo", "csr", "scipy coo", "dgl"]))
def test_a_form_that_the_framework_lacks_counts_as_its_edge_list(adapter, form):
    adapter, sparse = adapter._replace(device="cpu"), coo(random_graph()).coalesce()
    drawn = Drawn(12, sparse.indices().flip(0), sparse.values())
    assert (drawn.edge_index[0] == drawn.edge_index[1]).any()  # where PyG's forms differ
    own = adapter.graph(drawn.edge_index, 12), drawn.weight
    if adapter.name == "pyg" and form in ("coo", "csr"):
        own = (sparse,)
    for _, call, _ in everything(adapter, 12):
        close(call(FORMS[form](drawn)), call(*own))


@pytest.mark.pyg
@pytest.mark.parametrize("route", ["auto", "hooked"])
@pytest.mark.parametrize("learnable", [False, True])
def test_one_graph_in_both_flows_and_with_pairs(route, learnable):
    adapter, (n, edges, weight) = Adapter("pyg", route=route), random_graph(20)
    x, weight = torch.randn(n, 2).double().requires_grad_(), weight.requires_grad_(learnable)
    full, bare = Graph(edges, weight), Graph(edges)
    for flow in ["target_to_source", "source_to_target"] * 2:
        loopless = adapter.gcn(2, 2, add_self_loops=False, flow=flow)
        for layer, features in (
            (adapter.gcn(2, 2, flow=flow), x),
            (adapter.cheb(2, 2, 3, flow=flow, normalization=None), x),
            (loopless, x),
            (loopless, (x, x.cos())),
        ):
            wanted = layer(features, edges, weight)
            same_function(layer(features, full), wanted, [x, weight])
            same_function(layer(features, bare, weight), wanted, [x, weight])
        with pytest.raises(ValueError, match="`num_nodes`"):
            loopless(x[1:], full)


@pytest.mark.pyg
def test_hooks_and_masks_see_the_callers_edges():
    from torch_geometric.explain.algorithm.utils import set_masks

    drawn, seen = random_graph(), []
    layer, x = Adapter("pyg").gcn(2, 2), drawn.features(2)
    layer.register_propagate_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    mask = torch.rand(40, dtype=torch.float64, requires_grad=True)
    for _ in range(2):
        same_function(layer(x, Graph(*drawn[1:])), layer(x, *drawn[1:]), [x, mask])
        set_masks(layer, mask, drawn.edge_index, apply_sigmoid=False)
    torch.testing.assert_close(seen[0], seen[1])


@pytest.mark.dgl
def test_blocks_and_pairs_in_dgl_layers():
    import dgl

    drawn, adapter = random_graph(30, 90), Adapter("dgl")
    inputs, _, blocks = dgl.dataloading.NeighborSampler([-1, -1]).sample(
        whole := in_dgl(drawn), torch.tensor([3, 7])
    )
    model, x = gcn_ext.dgl.GCN(2, 4, 2).double(), drawn.features(2)
    degree = gcn_ext.degree(drawn.edge_index)[inputs]
    out = model([Graph.from_dgl(block) for block in blocks], x[inputs], degree=degree)
    same_function(out, model(whole, x)[[3, 7]], [x], 1e-6)
    layer = adapter.gcn(2, 2)
    for own, h in (whole, x), (blocks[0], x[inputs]):
        pair = h, h[: own.num_dst_nodes()].cos()
        same_function(layer(Graph.from_dgl(own), pair), layer(own, pair), [x])
    with pytest.raises(dgl.DGLError, match="without in-edges"):
        layer(Graph(drawn.edge_index, num_nodes=31), torch.ones(31, 2).double())


NAN = torch.tensor([1, torch.nan, 1, 1])


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: Graph(PATH.tolist()), TypeError, "`edge_index`.*list.*as_tensor"),
        (lambda: Graph(PATH.float()), ValueError, "`edge_index`.*float32.*long"),
        (lambda: Graph(PATH.T), ValueError, r"`edge_index`.*\[4, 2\].*\.T"),
        (lambda: Graph(torch.eye(3)), ValueError, "Graph.from_matrix"),
        (lambda: Graph(torch.eye(3).to_sparse()), TypeError, "Graph.from_matrix"),
        (lambda: Graph(scipy.sparse.eye(3)), TypeError, "Graph.from_matrix"),
        (lambda: Graph(PATH - 1), IndexError, "`edge_index`.*node -1"),
        (lambda: Graph(PATH.repeat(1, 1024) - 1), IndexError, "`edge_index`.*node -1"),
        (lambda: Graph(PATH, num_nodes=2), IndexError, "node 2.*2 nodes"),
        (lambda: Graph(PATH + 2**32, num_nodes=3), IndexError, "node 4294967298"),
        (lambda: Graph(PATH + 2**32), ValueError, "32-bit"),
        (lambda: Graph(PATH, num_nodes=2**31), ValueError, "32-bit"),
        (lambda: Graph(PATH, num_nodes=-1), ValueError, "`num_nodes`.*-1"),
        (lambda: Graph(PATH, num_nodes=3.0), TypeError, "`num_nodes`.*3.0"),
        (lambda: Graph(PATH, 3), TypeError, "`edge_weight`.*3"),
        (lambda: Graph(PATH, torch.ones(3)), ValueError, r"`edge_weight`.*\[4\].*\[3\]"),
        (lambda: Graph(PATH, NAN), ValueError, "`edge_weight`.*entry 1 is nan"),
        (lambda: Graph(PATH, torch.nn.Parameter(NAN)), ValueError, "entry 1 is nan"),
        (lambda: Graph(PATH, NAN.to("meta")), ValueError, "`edge_weight` is on meta"),
        (lambda: Graph(PATH, batch=[0, 0, 0]), TypeError, "`batch`.*list"),
        (lambda: Graph(PATH, batch=torch.zeros(3)), TypeError, "`batch`.*long"),
        (lambda: Graph(PATH, batch=torch.arange(3)), ValueError, "`batch`.*different graphs"),
        (lambda: Graph(PATH, batch=-torch.ones(3).long()), IndexError, "`batch`.*-1"),
        (lambda: Graph(PATH, num_nodes=4, batch=PATH[0, :3]), ValueError, r"`batch`.*\[4\]"),
        (lambda: Graph(PATH).to(torch.float64), TypeError, "`device`.*float64"),
        (lambda: Graph.from_matrix(PATH), ValueError, r"gcn_ext\.Graph\("),
        (lambda: Graph.from_matrix(NAN.diag().to_sparse()), ValueError, "`matrix.*finite"),
        (lambda: Graph.from_matrix(torch.ones(2, 3, 3).to_sparse()), ValueError, "`matrix`"),
        (lambda: Graph.from_matrix(1j * scipy.sparse.eye(3)), TypeError, "`matrix.*real"),
        (lambda: Graph.from_dgl(PATH), TypeError, r"DGLGraph.*gcn_ext\.Graph\("),
    ],
)
def test_bad_input_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call()


@pytest.mark.dgl
def test_bad_dgl_input_is_named():
    import dgl

    graph = dgl.graph(tuple(PATH))
    with pytest.raises(TypeError, match=r"Graph\.from_dgl"):
        Graph(graph)
    with pytest.raises(ValueError, match=r"`edge_weight`.*\[4\]"):
        Graph.from_dgl(graph, torch.ones(3))
    with pytest.raises(ValueError, match="one edge type"):
        Graph.from_dgl(dgl.heterograph({("a", name, "a"): tuple(PATH) for name in "rs"}))


def test_it_needs_neither_framework():
    code = f"""
import sys
sys.modules.update(torch_geometric=None, dgl=None)
import torch, gcn_ext
edges, weight = torch.randint(99, (2, 500)), torch.rand(500, requires_grad=True)
graph, x = gcn_ext.Graph(edges, weight, num_nodes=99), torch.randn(99, 2).double()
L = gcn_ext.reference.matrix(edges, weight, num_nodes=99, variant="laplacian_sym")
L = 2 * L / gcn_ext.reference.spectral_radius(L) - torch.eye(99)
for route in {ROUTES}:
    with gcn_ext.use_kernel(route):
        out = graph.scaled_laplacian(lambda_max="exact") @ x
        out.sum().backward()
    assert torch.allclose(out, L @ x, atol=1e-3)
torch.load({str(STORED / "0.1.0.pt")!r}, weights_only=False)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
