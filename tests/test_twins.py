"""A checkpoint from one adapter loads in the other, and gives the same function."""

import copy

import pytest
import torch
from adapters import Adapter, close
from strategies import random_graph
from torch import nn

import gcn_ext

pytestmark = [pytest.mark.pyg, pytest.mark.dgl]
PYG, DGL = Adapter("pyg"), Adapter("dgl")
both_ways = pytest.mark.parametrize(
    ("source", "target"), [(PYG, DGL), (DGL, PYG)], ids=["to dgl", "to pyg"]
)
CHEB = {"variant": "laplacian_sym"}
MODULES = {
    "gcn": lambda a: a.gcn(3, 2, variant="sym"),
    "square gcn": lambda a: a.gcn(3, 3, variant="rw", bias=False),
    "gcn with PReLU": lambda a: a.gcn(3, 2, variant="sym", activation=nn.PReLU()),
    "cheb": lambda a: a.cheb(3, 2, 3, **CHEB),
    "cheb of one term": lambda a: a.cheb(3, 3, 1, bias=False, **CHEB),
    "cheb of twelve terms": lambda a: a.cheb(3, 2, 12, **CHEB),
    "cheb with PReLU": lambda a: a.cheb(3, 2, 2, activation=nn.PReLU(), **CHEB),
    "cheb with a learnable λ": lambda a: a.cheb(
        3, 2, 2, lambda_max=nn.Parameter(torch.tensor(2.0)), **CHEB
    ),
    "temporal": lambda a: a.module.TemporalChebConv(3, 2, 3, bias=True),
    "ChebIIConv": lambda a: a.module.ChebIIConv(4),
    "GCN": lambda a: a.module.GCN(3, 4, 12, 2),
    "ChebNet": lambda a: a.module.ChebNet(3, 4, 3, 2),
    "ChebNetII": lambda a: a.module.ChebNetII(3, 4, 3, 2),
    "GraphClassifier": lambda a: a.module.GraphClassifier(3, 4, 3, 2),
}


def trained(module):
    for parameter in module.double().parameters():
        parameter.data += torch.rand_like(parameter) / 2
    return module


def answer(adapter, module, x, graph):
    inputs = x, adapter.graph(graph.edge_index, graph.n)
    if adapter is PYG:
        return module(*inputs, graph.weight)
    name = "edge_weight" if "Conv" in type(module).__name__ else "eweight"
    return module(*inputs[::-1], **{name: graph.weight})


@both_ways
@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize("assign", [False, True])
def test_a_checkpoint_crosses_over_and_back(source, target, name, assign):
    first, twin, back = (trained(MODULES[name](a)) for a in (source, target, source))
    state, names = first.state_dict(), list(twin.state_dict())
    kept = copy.deepcopy(state)
    twin.load_state_dict(state, assign=assign)
    graph, x = (
        random_graph(),
        torch.randn((2, 12, 3, 4) if name == "temporal" else (12, 3)).double(),
    )
    close(answer(target, twin, x, graph), answer(source, first, x, graph))
    assert list(twin.state_dict()) == names
    back.load_state_dict(twin.state_dict())
    for unchanged in state, back.state_dict():
        torch.testing.assert_close(unchanged, kept, rtol=0, atol=0)


@both_ways
def test_without_a_variant_it_is_refused_as_the_two_would_differ(source, target):
    for make in lambda a: a.gcn(3, 3), lambda a: a.cheb(3, 3, 2):
        with pytest.raises(RuntimeError, match="Missing key"):
            make(target).load_state_dict(make(source).state_dict())


@both_ways
@pytest.mark.parametrize("sizes", [(3, 2, 2), (3, 2, 4), (2, 2, 3), (3, 4, 3)])
def test_a_twin_of_another_size_is_refused(source, target, sizes):
    with pytest.raises(RuntimeError, match="size mismatch"):
        target.cheb(*sizes, **CHEB).load_state_dict(source.cheb(3, 2, 3, **CHEB).state_dict())


def test_dgls_built_ins_load_into_lazy_and_converted_pyg_layers():
    import dgl.nn
    import torch_geometric.nn as pyg

    graph, x = random_graph(), torch.randn(12, 3).double()
    edges = graph.edge_index[:, graph.edge_index[0] != graph.edge_index[1]]
    graph = graph._replace(edge_index=torch.cat([edges, edges.flip(0)], 1), weight=None)
    plain = DGL.graph(graph.edge_index, 12)
    gcn, cheb = trained(dgl.nn.GraphConv(3, 2)), trained(dgl.nn.ChebConv(3, 2, 3))
    looped, filtered = gcn(plain.add_self_loop(), x), cheb(plain, x, [2.0])
    for theirs, wanted, ours in [
        (gcn, looped, PYG.module.GCNConv(-1, 2, variant="sym")),
        (gcn, looped, gcn_ext.convert(pyg.GCNConv(3, 2), variant="sym")),
        (cheb, filtered, PYG.module.ChebConv(-1, 2, 3, activation=torch.relu, **CHEB)),
    ]:
        ours.double().load_state_dict(theirs.state_dict())
        close(answer(PYG, ours, x, graph), wanted)
