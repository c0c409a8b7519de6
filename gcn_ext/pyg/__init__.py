"""Layers and models for PyTorch Geometric."""

from gcn_ext._frameworks import require

require("torch_geometric")

from gcn_ext.pyg.layers import ChebConv, GCNConv, TemporalChebConv
from gcn_ext.pyg.models import GCN, ChebNet, GraphClassifier, coarsen

__all__ = [
    "GCN",
    "ChebConv",
    "ChebNet",
    "GCNConv",
    "GraphClassifier",
    "TemporalChebConv",
    "coarsen",
]
