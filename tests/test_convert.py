"""`convert`, on a model of either framework's built-in layers."""

import copy
import importlib

import pytest
import torch
from adapters import close, expected
from strategies import random_graph, undirected

import gcn_ext


class Net(torch.nn.Module):
    """It uses one layer twice, has a frozen parameter, and draws random numbers in training."""

    def __init__(self, adapter):
        super().__init__()
        self.adapter = adapter
        nn = importlib.import_module({"pyg": "torch_geometric.nn", "dgl": "dgl.nn"}[adapter.name])
        self.gcn = self.again = (nn.GCNConv if adapter.name == "pyg" else nn.GraphConv)(3, 3)
        self.cheb, self.norm = nn.ChebConv(3, 2, 3), torch.nn.BatchNorm1d(3)
        self.gcn.bias.requires_grad_(False)
        self.to(adapter.device, torch.float64)

    def forward(self, x, graph):
        for layer in self.gcn, self.again, self.cheb:
            x = torch.dropout(self.norm(x), 0.2, self.training)
            x = layer(x, graph) if self.adapter.name == "pyg" else layer(graph, x)
        return x


@pytest.fixture
def inputs(adapter):
    edges = undirected(random_graph().edge_index)
    return torch.randn(12, 3).double().to(adapter.device), adapter.graph(edges, 12)


def test_converting_halfway_through_training_changes_nothing(adapter, inputs):
    results = []
    for converting in False, True:
        torch.manual_seed(1)
        model, calls = Net(adapter), []
        optimiser, layer = torch.optim.Adam(model.parameters(), 0.01), model.gcn
        layer.register_forward_hook(
            lambda module, *_, calls=calls: calls.append(type(module).__module__)
        )
        for step in range(6):
            if converting and step == 3:
                assert gcn_ext.convert(model) is model
            optimiser.zero_grad()
            model(*inputs).square().sum().backward()
            optimiser.step()
        results.append(model.state_dict())
    torch.testing.assert_close(*results)
    assert model.gcn is model.again is layer
    assert [name.startswith("gcn_ext") for name in calls] == [False] * 6 + [True] * 6
    assert not layer.bias.any()


def test_options_reach_their_layers_and_can_be_changed_later(adapter):
    model, graph = gcn_ext.convert(Net(adapter), variant="rw", lambda_max="exact"), random_graph()
    assert (model.gcn.variant, model.cheb.variant, model.cheb.lambda_max) == ("rw", None, "exact")
    gcn_ext.convert(model, variant="laplacian")
    model, x = copy.deepcopy(model), graph.features(3)
    close(adapter(model.gcn, x, *graph[1:]), expected(model.gcn, x, *graph[1:]))
    assert "variant='laplacian'" in repr(model)
    model.cheb.reset_parameters()


def test_a_contradicted_variant_converts_nothing(adapter):
    model = torch.nn.ModuleList([Net(adapter), Net(adapter)])
    setattr(model[1].gcn, *{"pyg": ("normalize", False), "dgl": ("_norm", "left")}[adapter.name])
    with pytest.raises(ValueError, match=r"Cannot convert 1\.gcn.*contradicts"):
        gcn_ext.convert(model, variant="sym")
    assert not any(type(m).__module__.startswith("gcn_ext") for m in model.modules())
