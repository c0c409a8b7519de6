"""The programs' models, on the built-in layers alone."""

import itertools

import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import nn

from harness.contenders import dgl


class TwoLayers(nn.Module):
    def __init__(self, layer, widths, dropout=0.0, input_dropout=0.0):
        super().__init__()
        self.first, self.second = (layer(a, b) for a, b in itertools.pairwise(widths))
        self.input_dropout, self.dropout = nn.Dropout(input_dropout), nn.Dropout(dropout)

    def forward(self, x, edge_index):
        x = self.first(self.input_dropout(x), edge_index).relu()
        return self.second(self.dropout(x), edge_index)


class PyGClassifier(nn.Module):
    def __init__(self, features, width, chebyshev):
        super().__init__()
        self.convs = nn.ModuleList(
            pyg.ChebConv(a, width, 3) if chebyshev else pyg.GCNConv(a, width)
            for a in (features, width, width)
        )
        self.head = nn.Linear(width, 2)

    def forward(self, batch):
        x = batch.x
        for conv in self.convs:
            x = conv(x, batch.edge_index).relu()
        return self.head(pyg.global_mean_pool(x, batch.batch))


class DGLClassifier(nn.Module):
    def __init__(self, features, width, chebyshev):
        super().__init__()
        self.convs = nn.ModuleList(
            dgl.nn.ChebConv(a, width, 3)
            if chebyshev
            else dgl.nn.GraphConv(a, width, activation=F.relu)
            for a in (features, width, width)
        )
        self.head, self.chebyshev = nn.Linear(width, 2), chebyshev

    def forward(self, graph):
        x = graph.ndata["x"]
        options = {"lambda_max": [2] * graph.batch_size} if self.chebyshev else {}
        for conv in self.convs:
            x = conv(graph, x, **options)
        graph.ndata["h"] = x
        return self.head(dgl.mean_nodes(graph, "h"))


class APPNP(nn.Module):
    def __init__(self, features, classes, propagate):
        super().__init__()
        self.mlp = nn.Sequential(
            nn.Dropout(0.5),
            nn.Linear(features, 64),
            nn.ReLU(),
            nn.Dropout(0.5),
            nn.Linear(64, classes),
        )
        self.propagate = propagate

    def forward(self, x, edge_index):
        return self.propagate(self.mlp(x), edge_index)


class DGLAPPNP(APPNP):
    def forward(self, x, graph):
        return self.propagate(graph, self.mlp(x))


class GCNII(nn.Module):
    """Takes a sparse matrix that is normalised already, as PyG's example does."""

    def __init__(self, features, classes, width=64, depth=64):
        super().__init__()
        self.encode, self.decode = nn.Linear(features, width), nn.Linear(width, classes)
        self.convs = nn.ModuleList(
            pyg.GCN2Conv(width, 0.1, 0.5, layer + 1, normalize=False) for layer in range(depth)
        )
        self.dropout = nn.Dropout(0.6)

    def forward(self, x, matrix):
        x = start = self.encode(self.dropout(x)).relu()
        for conv in self.convs:
            x = conv(self.dropout(x), start, matrix).relu()
        return self.decode(self.dropout(x))


class ChebGRU(nn.Module):
    """A GRU whose six linear maps are Chebyshev layers. It forecasts a reading for each node."""

    def __init__(self, width=32, k=3):
        super().__init__()
        self.of_input = nn.ModuleList(pyg.ChebConv(1, width, k) for _ in range(3))
        self.of_state = nn.ModuleList(pyg.ChebConv(width, width, k) for _ in range(3))
        self.head = nn.Linear(width, 1)

    def forward(self, readings, *graph):
        def gate(i, x, state):
            return self.of_input[i](x, *graph) + self.of_state[i](state, *graph)

        state = readings.new_zeros(readings.size(1), self.head.in_features)
        for x in readings:
            update, reset = gate(0, x, state).sigmoid(), gate(1, x, state).sigmoid()
            state = update * state + (1 - update) * torch.tanh(gate(2, x, reset * state))
        return self.head(state.relu())
