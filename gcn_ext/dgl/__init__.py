"""Layers and models for DGL."""

from gcn_ext._frameworks import publish, require

require("dgl")

from gcn_ext.dgl.layers import (
    APPNPConv,
    ChebConv,
    ChebIIConv,
    GCN2Conv,
    GraphConv,
    SGConv,
    TAGConv,
    TemporalChebConv,
)
from gcn_ext.dgl.models import GCN, ChebNet, ChebNetII, GraphClassifier, coarsen

__all__ = [
    "GCN",
    "APPNPConv",
    "ChebConv",
    "ChebIIConv",
    "ChebNet",
    "ChebNetII",
    "GCN2Conv",
    "GraphClassifier",
    "GraphConv",
    "SGConv",
    "TAGConv",
    "TemporalChebConv",
    "coarsen",
]
publish(globals())
