"""The layers. Models stored whole with 0.1.0 name them by this module."""

from gcn_ext.dgl.layers.chebyshev import ChebConv, ChebIIConv, TemporalChebConv
from gcn_ext.dgl.layers.gcn import GraphConv
from gcn_ext.dgl.layers.relatives import APPNPConv, GCN2Conv, SGConv, TAGConv

__all__ = [
    "APPNPConv",
    "ChebConv",
    "ChebIIConv",
    "GCN2Conv",
    "GraphConv",
    "SGConv",
    "TAGConv",
    "TemporalChebConv",
]
