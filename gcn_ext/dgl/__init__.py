"""Layers and models for DGL."""

from gcn_ext._frameworks import require

require("dgl")

from gcn_ext.dgl.layers import ChebConv, GraphConv, TemporalChebConv
from gcn_ext.dgl.models import GCN, ChebNet, GraphClassifier, coarsen

__all__ = [
    "GCN",
    "ChebConv",
    "ChebNet",
    "GraphClassifier",
    "GraphConv",
    "TemporalChebConv",
    "coarsen",
]
