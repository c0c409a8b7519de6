"""Layers and models for DGL."""

from gcn_ext._frameworks import publish, require

require("dgl")

from gcn_ext.dgl.layers.chebyshev import ChebConv, ChebIIConv, TemporalChebConv
from gcn_ext.dgl.layers.gcn import GraphConv
from gcn_ext.dgl.layers.relatives import APPNPConv, GCN2Conv, SGConv, TAGConv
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
