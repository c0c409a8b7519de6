"""The layers. Models stored whole with 0.1.0 name them by this module."""

from gcn_ext.pyg.layers.chebyshev import ChebConv, ChebIIConv, TemporalChebConv
from gcn_ext.pyg.layers.gcn import GCNConv
from gcn_ext.pyg.layers.relatives import (
    APPNP,
    ARMAConv,
    GCN2Conv,
    LGConv,
    MixHopConv,
    SGConv,
    SSGConv,
    TAGConv,
)

__all__ = [
    "APPNP",
    "ARMAConv",
    "ChebConv",
    "ChebIIConv",
    "GCN2Conv",
    "GCNConv",
    "LGConv",
    "MixHopConv",
    "SGConv",
    "SSGConv",
    "TAGConv",
    "TemporalChebConv",
]
