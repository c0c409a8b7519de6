"""A checkpoint from one adapter loads in the other, and gives the same function."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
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


def reopened(state):
    torch.save(copy.deepcopy(state), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def refused(module, state, message, **options):
    """Loading raises, and leaves the graph layers as they were."""
    layers = getattr(module, "filter", module)
    before = copy.deepcopy(layers.state_dict())
    with pytest.raises(RuntimeError, match=message):
        module.load_state_dict(state, **options)
    torch.testing.assert_close(layers.state_dict(), before, rtol=0, atol=0)


KINDS = {
    "gcn": lambda a, **o: a.gcn(3, 3, **{"variant": "laplacian_sym"} | o),
    "cheb": lambda a, **o: a.cheb(3, 3, 2, **CHEB | o),
    "temporal": lambda a, **o: a.module.TemporalChebConv(3, 2, 3, **o),
    "ChebIIConv": lambda a, **o: a.module.ChebIIConv(4, **o),
    "GCN": lambda a, **o: a.module.GCN(3, 4, 2, **o),
    "ChebNet": lambda a, **o: a.module.ChebNet(3, 4, 2, **o),
    "ChebNetII": lambda a, **o: a.module.ChebNetII(3, 4, 2, **o),
    "GraphClassifier": lambda a, **o: a.module.GraphClassifier(3, 4, 2, 2, **o),
}
MISMATCHES = [
    *((kind, "variant", "laplacian_rw") for kind in KINDS),
    *((kind, "activation", torch.tanh) for kind in KINDS if "II" not in kind),
    *((kind, "lambda_max", 1.5) for kind in KINDS if "cheb" in kind.lower() or kind == "temporal"),
]


@both_ways
@pytest.mark.parametrize(("kind", "option", "value"), MISMATCHES)
def test_a_twin_with_another_option_is_refused_but_not_within_one_adapter(
    source, target, kind, option, value
):
    state = reopened(trained(KINDS[kind](source, **{option: value})).state_dict())
    for options in {}, {"strict": False}, {"assign": True}:
        refused(KINDS[kind](target), state, f"saved with `{option}=", **options)
    KINDS[kind](target, **{option: value}).load_state_dict(state)
    KINDS[kind](source).load_state_dict(state)
    KINDS[kind](target).load_state_dict(dict(state))  # a plain dict has no metadata


def test_dgls_default_relu_is_not_lost():
    state = DGL.module.ChebConv(3, 2, 3, **CHEB).state_dict()
    refused(PYG.module.ChebConv(3, 2, 3, **CHEB), state, r"with `activation=torch\.nn\.ReLU\(\)`\.")


# The values in one list are the same option, and those in different lists are not.
SPELLINGS = {
    "activation": [
        [None, nn.Identity()],
        [F.relu, torch.relu, torch.relu_, torch.Tensor.relu, nn.ReLU(), nn.ReLU(inplace=True)],
        [F.leaky_relu, nn.LeakyReLU()],
        [nn.LeakyReLU(0.2)],
        [F.elu, nn.ELU(1)],
        [F.gelu, nn.GELU()],
        [nn.GELU("tanh")],
        [torch.tanh, F.tanh, nn.Tanh()],
    ],
    "lambda_max": [
        [None, 2, 2.0, [2, 2], torch.tensor(2.0)],
        [1.7, torch.tensor([1.7]), torch.tensor(1.7, dtype=torch.float64)],
        [[1.5, 2], torch.tensor([1.5, 2])],
        ["exact"],
        [nn.Parameter(torch.tensor(2.0)), nn.Parameter(torch.tensor(3.0))],
    ],
}


@both_ways
@pytest.mark.parametrize("option", SPELLINGS)
def test_spellings_of_one_option_are_equal(source, target, option):
    values = [(i, value) for i, same in enumerate(SPELLINGS[option]) for value in same]
    twins = [(i, KINDS["cheb"](target, **{option: value})) for i, value in values]
    for i, value in values:
        state = KINDS["cheb"](source, **{option: value}).state_dict()
        for j, twin in twins:
            if i == j:
                twin.load_state_dict(state)
            else:
                refused(twin, state, f"`{option}=", strict=False)


@both_ways
def test_two_is_not_the_default_lambda_of_the_plain_laplacian(source, target):
    state = source.cheb(3, 2, 2, variant="laplacian", lambda_max=2).state_dict()
    refused(target.cheb(3, 2, 2, variant="laplacian"), state, "`lambda_max=2`")


@both_ways
def test_an_unknown_activation_is_not_compared(source, target):
    def tanh(x):
        return x.relu()

    for pair in (tanh, torch.relu), (torch.relu, tanh), (tanh, lambda x: x.relu()):
        first, twin = (KINDS["gcn"](a, activation=f) for a, f in zip((source, target), pair))
        twin.load_state_dict(reopened(first.state_dict()))


@both_ways
@pytest.mark.parametrize("kind", ["gcn", "cheb", "GCN", "ChebNet", "GraphClassifier"])
@pytest.mark.parametrize("strict", [True, False])
def test_without_a_variant_it_is_refused_as_the_two_would_differ(source, target, kind, strict):
    plain, state = KINDS[kind](target, variant=None), KINDS[kind](source).state_dict()
    unchosen = KINDS[kind](source, variant=None).state_dict()
    for checkpoint in state, dict(state), unchosen, dict(unchosen):
        refused(plain, checkpoint, "`variant", strict=strict)
    refused(KINDS[kind](target), unchosen, "`variant=None`", strict=strict)


@both_ways
def test_a_layer_that_the_checkpoint_leaves_out_is_not_compared(source, target):
    state, twin = source.module.GCN(3, 4, 2).state_dict(), target.module.GCN(3, 4, 2)
    twin.convs[1].variant = "rw"
    for key in [key for key in state if key.startswith("convs.1.")]:
        del state[key]
    assert len(twin.load_state_dict(state, strict=False).missing_keys) == 2


def test_a_subclass_may_use_the_name_of_its_twins_weight():
    class Projected(DGL.module.GraphConv):
        def __init__(self):
            super().__init__(3, 3, weight=False)
            self.lin = nn.Linear(3, 3)

    Projected().load_state_dict(dict(Projected().state_dict()))


def test_the_record_is_plain_strings_that_later_releases_must_keep():
    layer = DGL.module.ChebConv(3, 2, 3, nn.LeakyReLU(0.2), lambda_max=[1.5, 2], **CHEB)
    assert list(layer.state_dict(destination={})) == ["linear.weight", "linear.bias"]
    assert reopened(layer.state_dict())._metadata[""] == {
        "version": 1,
        "gcn_ext": "dgl",
        "variant": "'laplacian_sym'",
        "activation": "torch.nn.LeakyReLU(negative_slope=0.2)",
        "lambda_max": "[1.5, 2]",
    }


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
