"""Doing what an error message says gives the right numbers.

Each row holds words of the advice, a call that provokes it, the call that follows it, and the
answer. The layers' weights are identity matrices, so the answer is the dense reference's product.
"""

# The table keeps each row on one line.
# ruff: noqa: E501

import importlib
import pickle
import re

import pytest
import scipy.sparse
import torch
import torch.distributed as dist
from adapters import close
from ranks import LOOPBACK
from torch import as_tensor
from torch.nn.init import eye_, zeros_

import gcn_ext
from gcn_ext import Graph, reference

# Directed and without loops, with an edge into each of its 4 nodes. CUT has none into node 0.
E = torch.tensor([[3, 0, 1, 2, 0], [0, 1, 2, 3, 2]])
CUT, BOTH_WAYS = E[:, 1:], torch.cat([E, E.flip(0)], 1)
W, X = torch.tensor([1.0, 2, 0.5, 3, 1.5]), torch.arange(12.0).view(4, 3) % 5
A, ZEROS, EYE = reference.adjacency(E, W, num_nodes=4).float(), torch.zeros(4).long(), torch.eye(3)
WIDE, PAIR, SCIPY = A[:3], (X, X), scipy.sparse.csr_matrix(X.numpy())
IDENTITY = {"weight_initializer": eye_, "bias_initializer": zeros_}


def M(variant="sym", w=None, edges=E, x=X):
    return reference.matrix(edges, w, num_nodes=len(x), variant=variant) @ x.double()


def T(lambda_max=None, w=None, edges=E, **options):
    return reference.chebyshev(X, edges, [EYE] * 3, edge_weight=w, lambda_max=lambda_max, **options)


def load(name):
    return importlib.import_module(name)


def gcn(variant="sym", **options):
    return gcn_ext.pyg.GCNConv(3, 3, variant=variant, **IDENTITY | options)


def cheb(variant="laplacian_sym", **options):
    return gcn_ext.pyg.ChebConv(3, 3, 3, variant=variant, **IDENTITY | options)


def temporal():
    return gcn_ext.pyg.TemporalChebConv(3, 3, 3, lambda_max=2, activation=None, **IDENTITY)


def dgl_gcn(variant="sym", **options):
    return gcn_ext.dgl.GraphConv(3, 3, variant=variant, **IDENTITY | options)


def dgl_cheb(variant="laplacian_sym", activation=None, **options):
    return gcn_ext.dgl.ChebConv(3, 3, 3, activation, variant=variant, **IDENTITY | options)


def g(edges=E):
    return load("dgl").graph(tuple(edges), num_nodes=4)


def block(edges=E):
    return load("dgl").create_block(tuple(edges), 4, 4)


def two_types():
    return load("dgl").heterograph({("n", "a", "n"): tuple(E), ("n", "b", "n"): tuple(CUT)})


def shard(edges=E):
    return load("gcn_ext.distributed").shard(edges, num_local_nodes=4)


def seeded(cls, *args, **options):
    """A module whose weights are the same each time."""
    torch.manual_seed(0)
    return cls(*args, **options)


def builtin(name, *args, **options):
    return seeded(getattr(load("torch_geometric.nn"), name), *args, **options)


def ours(name, *args, **options):
    return seeded(getattr(gcn_ext.pyg, name), *args, **options)


def unweighted(cls, *args, **options):
    """A model that only propagates, since its ReLUs see nothing negative."""
    return cls(3, 3, *args, **IDENTITY | options)


def classified(pool_levels, layers=1, graph=E, batch=None):
    model = unweighted(gcn_ext.pyg.GraphClassifier, layers, 3, pool_levels=pool_levels)
    model.lin = torch.nn.Identity()
    return model(X, graph, batch=batch)


def revert(layer, *unset):
    for name in "weight_initializer", "bias_initializer", *unset:
        setattr(layer, name, None)
    return gcn_ext.revert(layer)


def loaded(layer, twin, copy=lambda state: state):
    layer.load_state_dict(copy(twin.state_dict()))
    return layer


def traced(function, *args):
    return torch.jit.trace(function, args, check_trace=False)(*args)


def frozen(layer):
    return layer.requires_grad_(False)


def curvature(run):
    """The second derivative of `run(weights)` along ones."""
    (first,) = torch.autograd.grad(run(w := W.clone().requires_grad_()).sum(), w, create_graph=True)
    return torch.autograd.grad(first.sum(), w)[0]


def summed(graph, x=X):
    return graph.operator("sum") @ x


def per_sample(edges):
    matrices = [Graph(e, num_nodes=4).operator("sum").to_dense() for e in edges]
    return Graph.from_matrix(torch.stack(matrices))


def filtered(operator, coefficients=(1, 1, 1), **options):
    return gcn_ext.polynomial(operator, X, coefficients, **options)


def L(lambda_max=None):
    return Graph(E).scaled_laplacian(lambda_max=lambda_max)


def heat(lambda_max):
    coefficients = gcn_ext.chebyshev_coefficients(lambda t: torch.exp(-t), 20, lambda_max)
    return filtered(Graph(BOTH_WAYS).scaled_laplacian(lambda_max=lambda_max), coefficients)


# fmt: off
TABLE = {
    "torch": [
        ("`torch.stack(edge_index)`", lambda: Graph(tuple(E)), lambda: summed(Graph(torch.stack(tuple(E)))), lambda: M("sum")),
        ("`torch.as_tensor(edge_index).long().T`", lambda: Graph(E.T.numpy()), lambda: summed(Graph(as_tensor(E.T.numpy()).long().T)), lambda: M("sum")),
        ("`torch.as_tensor(edge_index).long()`", lambda: Graph(E.float()), lambda: summed(Graph(E.float().long())), lambda: M("sum")),
        ("`torch.as_tensor(edge_index)`", lambda: Graph(E.tolist()), lambda: summed(Graph(as_tensor(E.tolist()))), lambda: M("sum")),
        ("Unpack it", lambda: Graph((E, W)), lambda: summed(Graph(E, W)), lambda: M("sum", W)),
        ("`gcn_ext.Graph.from_matrix(edge_index)`", lambda: Graph(A), lambda: summed(Graph.from_matrix(A)), lambda: M("sum", W)),
        ("from_matrix(torch.stack([gcn_ext.Graph(e, num_nodes=N).operator('sum').to_dense()", lambda: Graph(torch.stack([E, E.flip(0)])), lambda: summed(per_sample([E, E.flip(0)]), torch.stack(PAIR)), lambda: torch.stack([M("sum"), M("sum", edges=E.flip(0))])),
        ("`gcn_ext.Graph(matrix)`", lambda: Graph.from_matrix(E), lambda: summed(Graph(E)), lambda: M("sum")),
        ("`torch.as_tensor(matrix)`", lambda: Graph.from_matrix(A.tolist()), lambda: summed(Graph.from_matrix(as_tensor(A.tolist()))), lambda: A @ X),
        ("`torch.as_tensor(matrix).to_sparse()`", lambda: Graph.from_matrix(WIDE), lambda: summed(Graph.from_matrix(WIDE.to_sparse())), lambda: WIDE @ X),
        ("`matrix.to_dense().to_sparse()`", lambda: Graph.from_matrix(A.to_sparse(1)), lambda: summed(Graph.from_matrix(A.to_sparse(1).to_dense().to_sparse())), lambda: A @ X),
        ("`torch.as_tensor(edge_weight)`", lambda: Graph(E, W.tolist()), lambda: summed(Graph(E, as_tensor(W.tolist()))), lambda: A @ X),
        ("`edge_weight.to_dense()`", lambda: Graph(E, W.to_sparse()), lambda: summed(Graph(E, W.to_sparse().to_dense())), lambda: A @ X),
        ("`edge_weight.to('cpu')`", lambda: Graph(E, W.to("meta")), lambda: summed(Graph(E, W.to("cpu"))), lambda: A @ X),
        ("`edge_weight.abs()`", lambda: Graph(E, -W).operator() @ X, lambda: Graph(E, (-W).abs()).operator() @ X, lambda: M("sym", W)),
        ("without symmetric normalisation", lambda: Graph(E, -3 * W).operator() @ X, lambda: Graph(E, -3 * W).operator("rw") @ X, lambda: M("rw", -3 * W)),
        ("Remove or replace", lambda: Graph(E, W / (W != 1)), lambda: summed(Graph(CUT, W[1:])), lambda: M("sum", W[1:], CUT)),
        ("`batch.long()`", lambda: Graph(E, batch=ZEROS.float()), lambda: summed(Graph(E, batch=ZEROS)), lambda: M("sum")),
        ("the `batch` that belongs", lambda: Graph(E, batch=torch.arange(4)), lambda: summed(Graph(E, batch=ZEROS)), lambda: M("sum")),
        ("Renumber the nodes", lambda: Graph(E + 1, num_nodes=4), lambda: summed(Graph(E, num_nodes=4)), lambda: M("sum")),
        ("`num_nodes=8`", lambda: summed(Graph(E), X.repeat(2, 1)), lambda: summed(Graph(E, num_nodes=8), X.repeat(2, 1)), lambda: M("sum", x=X.repeat(2, 1))),
        ("features for each sample", lambda: summed(Graph(E, W.expand(3, 5)), torch.stack(PAIR)), lambda: summed(Graph(E, W.expand(3, 5)), X.expand(3, 4, 3))[2], lambda: A @ X),
        ("Pass `num_nodes`", lambda: traced(lambda e: summed(Graph(e)), E), lambda: traced(lambda e: summed(Graph(e, num_nodes=4)), E), lambda: M("sum")),
        ("`operator()` or `scaled_laplacian()`", lambda: filtered(Graph(E)), lambda: filtered(L()), T),
        ("Pass a positive number", lambda: filtered(L(torch.tensor(-1.0))), lambda: filtered(L(1.5)), lambda: T(1.5)),
        ("`gcn_ext.lambda_max(...)`", lambda: heat("exact"), lambda: heat(gcn_ext.lambda_max(BOTH_WAYS)), lambda: torch.matrix_exp(-M("laplacian_sym", None, BOTH_WAYS, torch.eye(4))) @ X.double()),
        ("Pass a whole graph", lambda: Graph.from_matrix(WIDE.to_sparse()).scaled_laplacian(), lambda: filtered(Graph.from_matrix(A).scaled_laplacian()), lambda: T(w=W)),
        ("Use `variant='sum'`", lambda: Graph.from_matrix(WIDE.to_sparse()).operator() @ X, lambda: summed(Graph.from_matrix(WIDE.to_sparse())), lambda: WIDE @ X),
    ],
    "pyg": [
        ("`torch.as_tensor(x).float()`", lambda: gcn()(X.numpy(), E), lambda: gcn()(as_tensor(X.numpy()).float(), E), M),
        ("`torch.as_tensor(x.toarray()).float()`", lambda: gcn()(SCIPY, E), lambda: gcn()(as_tensor(SCIPY.toarray()).float(), E), M),
        ("`x.view(-1, 1)`", lambda: gcn_ext.pyg.LGConv(variant="sym")(X[:, 0], E), lambda: gcn_ext.pyg.LGConv(variant="sym")(X[:, 0].view(-1, 1), E), lambda: M()[:, :1]),
        ("`x.to_dense()`", lambda: gcn()(X[None].to_sparse(), E), lambda: gcn()(X[None].to_sparse().to_dense(), E)[0], M),
        ("an input size of 3", lambda: gcn_ext.pyg.GCNConv(2, 3)(X, E), lambda: gcn()(X, E), M),
        ("`x.to(torch.float32)`", lambda: gcn()(X.double(), E), lambda: gcn()(X.double().to(torch.float32), E), M),
        ("`.to(torch.float64)` on the layer", lambda: gcn()(X.double(), E), lambda: gcn().to(torch.float64)(X.double(), E), M),
        ("`unsqueeze`", lambda: temporal()(X[None], E), lambda: temporal()(X[None].unsqueeze(-1), E)[0, ..., 0], T),
        ("take `(x, edge_index)`", lambda: gcn()(E, X), lambda: gcn()(X, E), M),
        ("Unpack it", lambda: gcn()(X, load("torch_geometric.utils").add_self_loops(E)), lambda: gcn()(X, *load("torch_geometric.utils").add_self_loops(E)), M),
        ("`torch.as_tensor(edge_index).to_sparse()`", lambda: gcn("sum")(X, WIDE), lambda: gcn("sum")(X, WIDE.to_sparse()), lambda: WIDE @ X),
        ("`gcn_ext.Graph.from_matrix(edge_index)`", lambda: gcn()(X, A), lambda: gcn()(X, Graph.from_matrix(A)), lambda: M("sym", W)),
        ("Put the weights into the matrix", lambda: gcn()(X, A.sign().to_sparse(), W), lambda: gcn()(X, A.to_sparse()), lambda: M("sym", W)),
        ("make the `Graph` without weights", lambda: gcn()(X, Graph(E, W), W), lambda: gcn()(X, Graph(E), W), lambda: M("sym", W)),
        ("Pass its transpose", lambda: gcn(flow="target_to_source")(X, A.to_sparse()), lambda: gcn()(X, A.T.to_sparse()), lambda: M("sym", W, E.flip(0))),
        ("Build the matrix with that size", lambda: gcn()(X, A[:3, :3].to_sparse()), lambda: gcn()(X, A.to_sparse()), lambda: M("sym", W)),
        ("`add_self_loops=False`", lambda: gcn(None)(PAIR, BOTH_WAYS), lambda: gcn(None, add_self_loops=False)(PAIR, BOTH_WAYS), lambda: X - M("laplacian_sym", edges=BOTH_WAYS)),
        ("Use `variant='sum'`", lambda: gcn()(PAIR, E), lambda: gcn("sum")(PAIR, E), lambda: M("sum")),
        ("with `variant='sym'`", lambda: gcn(None)(X, E, degree=gcn_ext.degree(E)), lambda: gcn("sym")(X, E, degree=gcn_ext.degree(E)), M),
        ("or pass `variant=None`", lambda: gcn(normalize=False), lambda: gcn(None, normalize=False)(X, E), lambda: M("sum")),
        ("`torch.nn.ReLU()`", lambda: cheb(activation="relu"), lambda: cheb(activation=torch.nn.ReLU())(X, E), lambda: T().relu()),
        ("one per graph together with `batch`", lambda: cheb()(X, E, lambda_max=[1.5, 3]), lambda: cheb()(X.repeat(2, 1), torch.cat([E, E + 4], 1), None, torch.cat([ZEROS, ZEROS + 1]), [1.5, 3]), lambda: torch.cat([T(1.5), T(3)])),
        ("`gcn_ext.lambda_max(...)` as an input", lambda: traced(lambda e: frozen(cheb())(X, e, lambda_max="exact"), E), lambda: traced(lambda e, top: frozen(cheb())(X, e, lambda_max=top), E, gcn_ext.lambda_max(E)), lambda: T("exact")),
        ("`gcn_ext.lambda_max(...).detach()`", lambda: curvature(lambda w: cheb()(X, E, w, lambda_max="exact")), lambda: curvature(lambda w: cheb()(X, E, w, lambda_max=gcn_ext.lambda_max(E, w).detach())), lambda: curvature(lambda w: T(gcn_ext.lambda_max(E, W), w))),
        ("Pass both, or neither", lambda: ours("GCN2Conv", 3, 0.1, 0.5), lambda: ours("GCN2Conv", 3, 0.1, 0.5, 2)(X, X, E), lambda: builtin("GCN2Conv", 3, 0.1, 0.5, 2)(X, X, E)),
        ("pass `pool_levels=0`", lambda: classified(1), lambda: classified(0), lambda: M().mean(0, True)),
        ("use `pool_levels=0`", lambda: traced(lambda e: classified(1, 2, e), E), lambda: traced(lambda e: classified(0, 2, e), E), lambda: M(x=M()).mean(0, True)),
        ("the layers without the readout", lambda: traced(lambda b: classified(0, batch=b), ZEROS), lambda: traced(lambda e: frozen(gcn())(X, e), E), M),
        ("pass it to `gcn_ext.convert`", lambda: ours("GCN", 3, 4, 2, norm="batch_norm"), lambda: gcn_ext.convert(builtin("GCN", 3, 4, 2, norm="batch_norm"))(X, E), lambda: builtin("GCN", 3, 4, 2, norm="batch_norm")(X, E)),
        ("correct its spelling", lambda: ours("GCN", 3, 3, 1, varient="rw"), lambda: unweighted(gcn_ext.pyg.GCN, 1, variant="rw")(X, E), lambda: M("rw")),
        ("`gcn_ext.revert(model)` first", lambda: torch.jit.script(gcn(None)), lambda: torch.jit.script(revert(gcn(None)))(X, E), M),
        ("would change wherever its own matrix differs; keep our layer", lambda: revert(gcn("rw")), lambda: gcn("rw")(X, E), lambda: M("rw")),
        ("apply it after the layer", lambda: revert(gcn(None, activation=torch.tanh)), lambda: revert(gcn(None, activation=torch.tanh), "activation")(X, E).tanh(), lambda: M().tanh()),
        ("pass λ to `forward`", lambda: revert(cheb(None, lambda_max=1.5)), lambda: revert(cheb(None, lambda_max=1.5), "lambda_max")(X, BOTH_WAYS, lambda_max=torch.tensor(1.5)), lambda: T(1.5, edges=BOTH_WAYS)),
        ("changes no answer", lambda: gcn_ext.revert(gcn(None)), lambda: revert(gcn(None))(X, E), M),
        ("Call `compare` before `convert`", lambda: gcn_ext.compare(gcn(None), X, E), lambda: as_tensor(gcn_ext.compare(revert(gcn(None)), X, E).max_abs_diff), lambda: as_tensor(0)),
    ],
    "dgl": [
        ("take `(graph, feat)`", lambda: dgl_gcn()(X, g()), lambda: dgl_gcn()(g(), X), M),
        ("`gcn_ext.Graph(graph, num_nodes=N)`", lambda: dgl_gcn()(E[:, 1:3], X), lambda: dgl_gcn()(Graph(E[:, 1:3], num_nodes=4), X), lambda: M(edges=E[:, 1:3])),
        ("`gcn_ext.Graph.from_matrix(graph)`", lambda: dgl_gcn()(A, X), lambda: dgl_gcn()(Graph.from_matrix(A), X), lambda: M("sym", W)),
        ("`gcn_ext.Graph.from_dgl(edge_index)`", lambda: Graph(g()), lambda: summed(Graph.from_dgl(g())), lambda: M("sum")),
        ("Unpack it", lambda: dgl_gcn()((g(), W), X), lambda: dgl_gcn()(g(), X, edge_weight=W), lambda: M("sym", W)),
        ("`graph[etype]`", lambda: dgl_gcn()(two_types(), X), lambda: dgl_gcn()(two_types()["a"], X), M),
        ("`dgl.nn.HeteroGraphConv`", lambda: dgl_gcn()(two_types(), X), lambda: load("dgl.nn").HeteroGraphConv({"a": dgl_gcn(), "b": dgl_gcn()})(two_types(), {"n": X})["n"], lambda: M() + M(edges=CUT)),
        ("Only `GCN` takes a list", lambda: dgl_gcn("rw")([block()], X), lambda: unweighted(gcn_ext.dgl.GCN, 1, variant="rw")([block()], X), lambda: M("rw")),
        ("one per layer", lambda: unweighted(gcn_ext.dgl.GCN, 2)([g()], X), lambda: unweighted(gcn_ext.dgl.GCN, 2)([g(), g()], X), lambda: M(x=M())),
        ("`degree=gcn_ext.degree(full_edge_index, num_nodes=N", lambda: dgl_gcn()(block(), X), lambda: dgl_gcn()(block(), X, degree=gcn_ext.degree(E, num_nodes=4, variant="sym")), M),
        ("Pass a whole graph", lambda: dgl_cheb()(block(), X), lambda: dgl_cheb()(g(), X), T),
        ("with `variant='sym'`", lambda: dgl_gcn(None)(g(CUT), X), lambda: dgl_gcn("sym")(g(CUT), X), lambda: M(edges=CUT)),
        ("`allow_zero_in_degree=True`", lambda: dgl_gcn(None, norm="none")(g(CUT), X), lambda: dgl_gcn(None, norm="none", allow_zero_in_degree=True)(g(CUT), X), lambda: M("sum", edges=CUT)),
        ("`dgl.add_self_loop(graph)`", lambda: dgl_gcn(None, norm="right")(g(CUT), X), lambda: dgl_gcn(None, norm="right")(g(CUT).add_self_loop(), X), lambda: M("rw", edges=CUT)),
        ("as `edge_weight=`", lambda: dgl_gcn()(g(), X, W), lambda: dgl_gcn()(g(), X, edge_weight=W), lambda: M("sym", W)),
        ("with `weight=False`", lambda: dgl_gcn()(g(), X, EYE), lambda: dgl_gcn(weight=False)(g(), X, EYE), M),
        ("Pass one number", lambda: dgl_cheb()(g(), X, [1.5, 3]), lambda: dgl_cheb()(g(), X, 1.5), lambda: T(1.5)),
        ("pass λ to `forward`", lambda: revert(dgl_cheb(None, lambda_max=1.5)), lambda: revert(dgl_cheb(None, lambda_max=1.5), "lambda_max")(g(), X, [1.5]), lambda: T(1.5)),
        ("Multiply by it", lambda: Graph.from_dgl(g(), W[:, None] * X[1]).operator("sum").to_dense(), lambda: summed(Graph.from_dgl(g(), W[:, None] * X[1])), lambda: A @ X * X[1]),
    ],
    "pyg dgl": [
        ("Construct it with `activation=torch.nn.ReLU()`", lambda: loaded(cheb(), dgl_cheb(activation=torch.relu)), lambda: loaded(cheb(activation=torch.nn.ReLU()), dgl_cheb(activation=torch.relu))(X, E), lambda: T().relu()),
        ("Construct it with `lambda_max='exact'`", lambda: loaded(cheb(), dgl_cheb(lambda_max="exact")), lambda: loaded(cheb(lambda_max="exact"), dgl_cheb(lambda_max="exact"))(X, E), lambda: T("exact")),
        ("Construct it with `variant='rw'`", lambda: loaded(gcn(None), dgl_gcn("rw")), lambda: loaded(gcn("rw"), dgl_gcn("rw"))(X, E), lambda: M("rw")),
        ("Give both layers the same `variant`", lambda: loaded(gcn(), dgl_gcn(None)), lambda: loaded(gcn(), dgl_gcn())(X, E), M),
        ("the one that the weights were trained for", lambda: loaded(gcn(None), dgl_gcn("rw"), dict), lambda: loaded(gcn("rw"), dgl_gcn("rw"), dict)(X, E), lambda: M("rw")),
    ],
    "pyg shard": [
        ("or None for an upper bound", lambda: cheb(lambda_max="exact")(X, shard()), lambda: cheb()(X, shard()), T),
        ("Leave it out", lambda: gcn()(X, shard(), degree=gcn_ext.degree(E)), lambda: gcn()(X, shard()), M),
        ("Shard `edge_index.flip(0)`", lambda: gcn(flow="target_to_source")(X, shard()), lambda: gcn()(X, shard(E.flip(0))), lambda: M(edges=E.flip(0))),
        ("Multiply by it", lambda: shard().operator().to_dense(), lambda: shard().operator() @ X, M),
        ("Store its edges", lambda: pickle.dumps(shard()), lambda: gcn()(X, shard(pickle.loads(pickle.dumps(E)))), M),
        ("Run it in one process", lambda: classified(0, graph=shard()), lambda: classified(0), lambda: M().mean(0, True)),
        ("on a whole graph", lambda: traced(shard().operator().matmul, X), lambda: traced(Graph(E).operator().matmul, X), M),
    ],
}
# fmt: on


def rows():
    for needs, table in TABLE.items():
        marks = [getattr(pytest.mark, name) for name in needs.split() if name in ("pyg", "dgl")]
        for row in table:
            yield pytest.param(needs, *row, marks=marks, id=f"{needs}: {row[0]}")


@pytest.fixture
def group_of_one(monkeypatch):
    for name, value in LOOPBACK.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match="init_process_group"):
        shard()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(("needs", "advice", "mistake", "remedy", "wanted"), list(rows()))
def test_following_the_advice(request, needs, advice, mistake, remedy, wanted):
    if "shard" in needs:
        request.getfixturevalue("group_of_one")
    with pytest.raises((ValueError, TypeError, IndexError, RuntimeError), match=re.escape(advice)):
        mistake()
    close(remedy(), wanted(), 1e-4)
