"""Our layers and the peers, each at its best.

A contender is a way to make a layer, to prepare a graph for it, and to call it. Preparation is
outside the time in a row with one graph, and inside it in a fresh-graph row.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch_geometric.nn as pyg
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import degree, get_laplacian, to_torch_csr_tensor

import gcn_ext

try:
    import dgl
except (ImportError, OSError):  # the second from a DGL that was built for another torch
    dgl = None

DEFAULT = "PyG default"
BUILTINS = {"gcn_ext.pyg": DEFAULT, "gcn_ext.dgl": "DGL"}
DENSE = {"gcn_ext.pyg": "PyG dense", "gcn_ext.dgl": "DGL dense"}


class Contender(NamedTuple):
    layer: Callable  # (in, out) -> module
    prepare: Callable  # Edges -> the framework's graph
    call: Callable  # (module, x, prepared) -> output
    compiled: bool = False


def is_ours(name):
    return name.startswith("gcn_ext")


def needs_dgl(name):
    return "dgl" in name.lower()


def dgl_runs_on(device):
    """PyPI's DGL has no CUDA, and no DGL has MPS."""
    if dgl is None or device.type not in ("cpu", "cuda"):
        return False
    try:
        dgl.graph(([0], [0])).to(device).in_degrees()
    except dgl.DGLError:
        return False
    return True


def edge_list(edges):
    return edges.index.clone(), edges.weight  # a copy, as a loader would hand over


def call_pyg(layer, x, prepared):
    return layer(x, *prepared)


def dgl_graph(edges, loops=False):
    index, weight, n = edges.index.int(), edges.weight, edges.num_src
    if n != edges.num_dst:
        return dgl.create_block(tuple(index), n, edges.num_dst, device=index.device), weight
    if loops:  # quicker than dgl.add_self_loop
        nodes = torch.arange(n, dtype=torch.int32, device=index.device)
        index = torch.cat([index, nodes.expand(2, n)], 1)
    return dgl.graph(tuple(index), num_nodes=n), weight


def call_dgl(layer, x, prepared):
    return layer(prepared[0], x, edge_weight=prepared[1])


def csr(index, weight, shape):
    matrix = to_torch_csr_tensor(index.flip(0), weight, shape)
    parts = matrix.crow_indices().int(), matrix.col_indices().int(), matrix.values()
    return (torch.sparse_csr_tensor(*parts, shape),)


def _unnormalised(a, b):
    return pyg.GCNConv(a, b, normalize=False)


def _graph_conv(**options):
    return lambda a, b: dgl.nn.GraphConv(a, b, allow_zero_in_degree=True, **options)


def gcn(weighted=False, learnable=False, fresh=False):
    def normalised(edges):
        return gcn_norm(edges.index, edges.weight, edges.num_src, dtype=edges.dtype)

    def matrix(edges):
        return csr(*normalised(edges), (edges.num_src,) * 2)

    def prenormalised(edges):
        return dgl_graph(edges, loops=True)[0], normalised(edges)[1]

    def normalising(layer, x, prepared):  # learnable weights are normalised at every step
        return layer(prepared[0], x, edge_weight=normalised(prepared[1])[1])

    found = {
        "gcn_ext.pyg": Contender(gcn_ext.pyg.GCNConv, edge_list, call_pyg),
        DEFAULT: Contender(pyg.GCNConv, edge_list, call_pyg),
        "PyG compiled": Contender(pyg.GCNConv, edge_list, call_pyg, compiled=True),
    }
    if learnable:  # neither a cache nor a matrix made beforehand would follow the weights
        found["PyG CSR"] = Contender(_unnormalised, lambda e: e, lambda f, x, e: f(x, *matrix(e)))
    else:
        found["PyG CSR"] = Contender(_unnormalised, matrix, call_pyg)
    if fresh:  # what `cached=True` saves, for one step
        found["PyG normalised once"] = Contender(_unnormalised, normalised, call_pyg)
    elif not learnable:
        found["PyG cached"] = Contender(
            lambda a, b: pyg.GCNConv(a, b, cached=True), edge_list, call_pyg
        )
    found["gcn_ext.dgl"] = Contender(
        lambda a, b: gcn_ext.dgl.GraphConv(a, b, variant="sym"), dgl_graph, call_dgl
    )
    if learnable:
        found["DGL"] = Contender(
            _graph_conv(norm="none"), lambda e: (dgl_graph(e, True)[0], e), normalising
        )
    elif weighted:
        found["DGL"] = Contender(_graph_conv(norm="none"), prenormalised, call_dgl)
    else:
        found["DGL"] = Contender(_graph_conv(), lambda e: dgl_graph(e, True), call_dgl)
    return found


def gcn_on_blocks():
    """DGL's convention for blocks. PyG's layer refuses a pair, so it is handed the weights."""

    def weights(edges):
        src, dst = edges.index
        return (
            (degree(src, edges.num_src)[src] * degree(dst, edges.num_dst)[dst])
            .rsqrt()
            .to(edges.dtype)
        )

    trimmed = Contender(
        _unnormalised,
        lambda e: (e.index, weights(e), e.num_dst),
        lambda f, x, p: f(x, p[0], p[1])[: p[2]],
    )
    found = {
        "gcn_ext.pyg": Contender(
            lambda a, b: gcn_ext.pyg.GCNConv(a, b, add_self_loops=False),
            lambda e: (e.index.clone(), e.num_dst),
            lambda f, x, p: f((x, x[: p[1]]), p[0]),
        ),
        DEFAULT: trimmed,
        "PyG compiled": trimmed._replace(compiled=True),
        "PyG CSR": Contender(
            _unnormalised, lambda e: csr(e.index, weights(e), (e.num_dst, e.num_src)), call_pyg
        ),
    }
    found["gcn_ext.dgl"] = Contender(
        lambda a, b: gcn_ext.dgl.GraphConv(a, b, allow_zero_in_degree=True),
        dgl_graph,
        call_dgl,
    )
    found["DGL"] = Contender(_graph_conv(), dgl_graph, call_dgl)
    return found


def chebyshev(k):
    """PyG's `ChebConv` has no cache and refuses a sparse matrix, so those peers do not exist."""
    default = Contender(lambda a, b: pyg.ChebConv(a, b, k), edge_list, call_pyg)
    found = {
        "gcn_ext.pyg": default._replace(layer=lambda a, b: gcn_ext.pyg.ChebConv(a, b, k)),
        DEFAULT: default,
        "PyG compiled": default._replace(compiled=True),
    }
    found["gcn_ext.dgl"] = Contender(
        lambda a, b: gcn_ext.dgl.ChebConv(a, b, k, None), dgl_graph, call_dgl
    )
    found["DGL"] = Contender(
        lambda a, b: dgl.nn.ChebConv(a, b, k, None),
        dgl_graph,
        lambda f, x, p: f(p[0], x, x.new_full((1,), 2)),
    )
    return found


def temporal(k):
    """No framework has this layer. The peers are what their users write, given λ beforehand."""

    def with_lambda(edges):
        return edges.index, edges.weight, None, gcn_ext.lambda_max(edges.index, edges.weight)

    def scaled(edges):
        index, weight = get_laplacian(edges.index, edges.weight, "sym", num_nodes=edges.num_src)
        weight = 2 * weight / with_lambda(edges)[3] - (index[0] == index[1]).float()
        return edges._replace(index=index, weight=weight.to(edges.dtype))

    def polynomials(edges):
        index, n, _, weight, dtype = scaled(edges)
        matrix = torch.sparse_coo_tensor(index.flip(0), weight, (n, n)).to_dense()
        terms = [torch.eye(n, dtype=dtype, device=matrix.device), matrix]
        while len(terms) < k:
            terms.append(2 * matrix @ terms[-1] - terms[-2])
        return torch.stack(terms[1:])

    def mixed(layer, terms):  # each of [nodes, batch, time, channels]
        return sum(lin(t) for lin, t in zip(layer.lins, terms)).permute(1, 0, 3, 2).relu()

    def dense(layer, x, polynomials):
        x = x.permute(1, 0, 3, 2).contiguous()
        return mixed(layer, [x, *torch.tensordot(polynomials, x, 1)])

    def recurrence(multiply):
        def call(layer, x, graph):
            terms = [x.permute(1, 0, 3, 2).contiguous()]
            while len(terms) < k:
                product = multiply(graph, terms[-1].flatten(1)).view_as(terms[0])
                terms.append(2 * product - terms[-2] if len(terms) > 1 else product)
            return mixed(layer, terms)

        return call

    def layer(a, b):
        return pyg.ChebConv(a, b, k, bias=False)

    default = Contender(
        layer, with_lambda, lambda f, x, p: f(x.permute(0, 3, 1, 2), *p).permute(0, 2, 3, 1).relu()
    )
    found = {
        "gcn_ext.pyg": Contender(
            lambda a, b: gcn_ext.pyg.TemporalChebConv(a, b, k), edge_list, call_pyg
        ),
        DEFAULT: default,
        "PyG compiled": default._replace(compiled=True),
        "PyG CSR": Contender(
            layer,
            lambda e: csr(scaled(e).index, scaled(e).weight, (e.num_src,) * 2)[0],
            recurrence(torch.sparse.mm),
        ),
        "dense polynomials": Contender(layer, polynomials, dense),
    }
    found["gcn_ext.dgl"] = Contender(
        lambda a, b: gcn_ext.dgl.TemporalChebConv(a, b, k), dgl_graph, call_dgl
    )
    multiply = recurrence(lambda g, x: dgl.ops.u_mul_e_sum(g[0], x, g[1]))
    found["DGL"] = Contender(layer, lambda e: dgl_graph(scaled(e)), multiply)
    return found


@torch.no_grad()
def load(layer, weights, bias):
    """Give any of these layers the same parameters. `weights` is [K, in, out]."""
    if hasattr(layer, "linear"):
        layer.linear.weight.copy_(weights.flatten(0, 1).T)
        layer = layer.linear
    elif hasattr(layer, "weight"):
        layer.weight.copy_(weights.view_as(layer.weight))
    else:
        for lin, weight in zip(getattr(layer, "lins", None) or [layer.lin], weights):
            lin.weight.copy_(weight.T)
    if layer.bias is not None:
        layer.bias.copy_(bias)
