"""The layers. Models stored whole with 0.1.0 name these three by this module."""

from gcn_ext.dgl.layers.chebyshev import ChebConv, TemporalChebConv
from gcn_ext.dgl.layers.gcn import GraphConv

__all__ = ["ChebConv", "GraphConv", "TemporalChebConv"]
