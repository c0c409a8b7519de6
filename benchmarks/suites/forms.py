"""One GCN layer on weights per sample or per head, and on dense and nearly complete graphs.

With weights per sample, the peers get the same samples as one block-diagonal graph, built outside
the time. On a matrix, the built-ins are `DenseGCNConv` and `DenseGraphConv` (in a loop over a
batch, which it cannot take), and our step includes `Graph.from_matrix` unless the row says "held".
A step is forward plus backward. A peer whose step takes over 0.15 s, and three times ours, takes no
turns: the quicker of two warm steps counts.
"""

from functools import partial

import torch
import torch_geometric.nn as pyg
from torch_geometric.utils import to_dense_adj, to_undirected

import gcn_ext
from harness import contenders, graphs, report, timing
from harness.contenders import DENSE, Contender, dgl, is_ours, needs_dgl
from harness.rows import los_loop, medium

SECONDS = 1
BASELINES = report.FASTEST, report.REPLACED


def _race(entrants, inputs, width, setting):
    """`inputs(name)` gives the graph, the features, and a view of the output to compare."""
    parameters = torch.randn(1, width, width) / width**0.5, torch.randn(width)

    def step(name, contender):
        graph, x, *arrange = inputs(name)
        layer, x = contender.layer(width, width), setting.put(x.contiguous()).requires_grad_()
        contenders.load(layer, *parameters)
        layer.to(setting.device, setting.dtype)
        weight = graph.weight if isinstance(graph, graphs.Edges) else graph
        sources = [t for t in (x, weight, *layer.parameters()) if t is not None and t.requires_grad]
        forward = partial(contender.call, layer, x, contender.prepare(graph))
        return timing.passes(forward, sources, *arrange)

    makers = {name: partial(step, name, c) for name, c in entrants.items() if not c.compiled}
    return report.Result(timing.brief_race(makers, setting), {})


def _batch_second(tensor):
    return tensor.transpose(0, 1)


def per_sample(graph, batch, width, learnable, setting):
    index, n = graph()[:2]
    pairs = index[:, index[0] < index[1]]
    index, weight = to_undirected(pairs, 0.5 + torch.rand(pairs.size(1), batch), num_nodes=n)
    x = torch.randn(batch, n, width)

    def edges(index, n, weight):
        return graphs.whole(index, n, weight.contiguous()).to(*setting[:2], learnable)

    def inputs(name):
        if name == "gcn_ext.pyg":
            return edges(index, n, weight.T), x
        if name == "gcn_ext.dgl":
            return edges(index, n, weight[..., None]), _batch_second(x), _batch_second
        union = torch.cat([index + i * n for i in range(batch)], 1)
        return edges(union, batch * n, weight.T.flatten()), x.flatten(0, 1), lambda o: o.view_as(x)

    entrants = contenders.gcn(weighted=True, learnable=learnable)
    if learnable:  # its backward pass makes the whole block-diagonal matrix dense
        del entrants["PyG CSR"]
    return _race(entrants, inputs, width, setting)


def per_head(graph, features, weights, setting):
    """DGL's own convention, in which degrees count edges, so PyG has no counterpart."""
    edges = graph()
    edges = edges._replace(weight=torch.rand(edges.index.size(1), *weights)).to(*setting[:2])
    x, calling = torch.randn(edges.num_src, *features), (contenders.dgl_graph, contenders.call_dgl)
    entrants = {
        "gcn_ext.dgl": Contender(gcn_ext.dgl.GraphConv, *calling),
        "DGL": Contender(dgl.nn.GraphConv, *calling),
    }
    return _race(entrants, lambda _: (edges, x), features[-1], setting)


def _dense_peers():
    def each(layer, x, matrix):
        if matrix.dim() == 2:
            return layer(matrix, x)
        return torch.stack([layer(*sample) for sample in zip(matrix, x)])

    # The matrices have their loops already, which saves `DenseGCNConv` a copy.
    return {
        DENSE["gcn_ext.pyg"]: Contender(
            pyg.DenseGCNConv, lambda a: a, lambda f, x, a: f(x, a, add_loop=False).view_as(x)
        ),
        DENSE["gcn_ext.dgl"]: Contender(
            lambda a, b: dgl.nn.DenseGraphConv(a, b), lambda a: a, each
        ),
    }


def _full(*shape):
    """Symmetric, with loops of weight 1, where every layer's convention gives the same answer."""
    upper = (0.1 + torch.rand(*shape, shape[-1])).triu(1)
    return upper + upper.mT + torch.eye(shape[-1])


def _adjacency(graph):
    index, n, _, weight, _ = graph()
    return to_dense_adj(index, edge_attr=weight, max_num_nodes=n)[0] + torch.eye(n)


def dense(matrix, width, how, setting):
    matrix = setting.put(matrix())
    matrix = torch.nn.Parameter(matrix) if how == "learnable" else matrix
    x = torch.randn(*matrix.shape[:-1], width)

    def graph(matrix):
        """A function that gives the graph."""
        if how != "constant, held":
            return partial(gcn_ext.Graph.from_matrix, matrix)
        held = gcn_ext.Graph.from_matrix(matrix)
        return lambda: held

    def inputs(name):
        if is_ours(name) and needs_dgl(name) and matrix.dim() == 3:
            return matrix, _batch_second(x), _batch_second
        return matrix, x

    ours = contenders.gcn()
    entrants = {
        "gcn_ext.pyg": Contender(ours["gcn_ext.pyg"].layer, graph, lambda f, x, g: f(x, g())),
        "gcn_ext.dgl": Contender(ours["gcn_ext.dgl"].layer, graph, lambda f, x, g: f(g(), x)),
    }
    return _race(entrants | _dense_peers(), inputs, width, setting)


def nearly_complete(n, width, setting):
    upper = (torch.rand(n, n) < 0.95).triu(1)
    matrix, x = (upper | upper.T).float(), torch.randn(n, width)
    edges = graphs.from_dense(matrix)._replace(weight=None).to(*setting[:2])

    def inputs(name):
        return setting.put(matrix + torch.eye(n)) if name in DENSE.values() else edges, x

    return _race(contenders.gcn() | _dense_peers(), inputs, width, setting)


def rows(setting):
    for name, graph, batch in ("los_loop", los_loop, 32), ("medium", medium, 8):
        for how in "constant", "learnable":
            measure = partial(per_sample, graph, batch, 32, how == "learnable")
            yield f"weights per sample, {batch} of {name}, {how}, width 32", measure
    for name, graph in [("Cora", graphs.cora_edges), ("tolokers", graphs.tolokers)] * setting.dgl:
        yield f"weights [E, 4, 1] on {name}, width 16", partial(per_head, graph, (4, 16), (4, 1))
        yield f"weights [E, 16] on {name}, width 16", partial(per_head, graph, (16,), (16,))
    for shape in (64,), (2000,), (32, 64), (16, 500):
        for how in "constant", "constant, held", "learnable":
            name = f"full matrix {[*shape, shape[-1]]}, {how}, width 64"
            yield name, partial(dense, partial(_full, *shape), 64, how)
    for name, graph in ("los_loop", los_loop), ("Cora", graphs.cora_edges):
        for how in "constant", "constant, held":
            measure = partial(dense, partial(_adjacency, graph), 64, how)
            yield f"mostly-zero matrix of {name}, {how}, width 64", measure
    for n in 64, 1000:
        yield f"nearly complete edge list, {n} nodes, width 64", partial(nearly_complete, n, 64)
