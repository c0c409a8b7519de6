"""Layers and models for PyTorch Geometric."""

from gcn_ext._frameworks import publish, require

require("torch_geometric")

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
from gcn_ext.pyg.models import GCN, ChebNet, ChebNetII, GraphClassifier, coarsen

__all__ = [
    "APPNP",
    "GCN",
    "ARMAConv",
    "ChebConv",
    "ChebIIConv",
    "ChebNet",
    "ChebNetII",
    "GCN2Conv",
    "GCNConv",
    "GraphClassifier",
    "LGConv",
    "MixHopConv",
    "SGConv",
    "SSGConv",
    "TAGConv",
    "TemporalChebConv",
    "coarsen",
]
publish(globals())
