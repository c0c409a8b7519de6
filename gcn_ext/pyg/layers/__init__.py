"""The layers. Models stored whole with 0.1.0 name these three by this module."""

from gcn_ext.pyg.layers.chebyshev import ChebConv, TemporalChebConv
from gcn_ext.pyg.layers.gcn import GCNConv

__all__ = ["ChebConv", "GCNConv", "TemporalChebConv"]
