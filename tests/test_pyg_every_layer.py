"""Every `MessagePassing` class that PyG ships gives its own answers with fused messages."""

import copy
import functools
import importlib
import pkgutil
import re
import warnings
from pathlib import Path

import pytest
import torch
import torch_geometric
import torch_geometric.nn as pyg
from torch import nn
from torch_geometric.utils import to_undirected

import gcn_ext
from gcn_ext.pyg.fusion import hooks

N, E, F = 10, 40, 8
METADATA = ["a"], [("a", "to", "a")]

# Each class's arguments, and the inputs of its `forward` if those are not "x edges".
LAYERS = {
    "AGNNConv": [()],
    "APPNP": [(2, 0.1)],
    "ARMAConv": [(F, 4, 2, 2)],
    "CFConv": [(F, 4, 4, lambda: nn.Linear(F, 4), 5.0), "x edges weight attr"],
    "CGConv": [(F,)],
    "ChebConv": [(F, 4, 3)],
    "ClusterGCNConv": [(F, 4, 0.5)],
    "DNAConv": [(F,), "layers edges"],
    "DynamicEdgeConv": [(lambda: nn.Linear(2 * F, 4), 3), "x"],
    "EdgeConv": [(lambda: nn.Linear(2 * F, 4),)],
    "EGConv": [(F, 8)],
    "FAConv": [(F,), "x x edges"],
    "FastRGCNConv": [(F, 4, 2), "x edges edge_type"],
    "FeaStConv": [(F, 4, 2)],
    "FiLMConv": [(F, 4)],
    "FusedGATConv": [(F, 4, 1, True, 0.2, 0.0, False)],
    "GATConv": [(F, 4, 2, True, 0.2, 0.5)],
    "GatedGraphConv": [(F, 2), "x edges weight"],
    "GATEConv": [(F, F, F), "x edges attr"],
    "GATv2Conv": [(F, 4, 2)],
    "GCN2Conv": [(F, 0.1), "x x edges"],
    "GCNConv": [(F, 4), "x edges weight"],
    "GENConv": [(F, F)],
    "GeneralConv": [(F, 4)],
    "GINConv": [(lambda: nn.Linear(F, 4),)],
    "GINEConv": [(lambda: nn.Linear(F, 4),), "x edges attr"],
    "GMMConv": [(F, 4, F, 2), "x edges attr"],
    "GraphConv": [(F, 4), "x edges weight"],
    "GravNetConv": [(F, 4, 2, 2, 3), "x"],
    "HANConv": [(F, 4, METADATA, 2), "x_dict edges_dict"],
    "HEATConv": [(F, 4, 2, 2, 2, F, 2), "x edges node_type edge_type attr"],
    "HGTConv": [(F, F, METADATA, 2), "x_dict edges_dict"],
    "HypergraphConv": [(F, 4)],
    "LabelPropagation": [(2, 0.5)],
    "LEConv": [(F, 4)],
    "LGConv": [()],
    "LPAttLayer": [(F, F, None, 1, 0.0), "edges pair_features x attr"],
    "MeshCNNConv": [(F, 4), "x mesh"],
    "MFConv": [(F, 4)],
    "MixHopConv": [(F, 4)],
    "NeighborEmbedding": [(F, F, 5.0), "node_type x edges weight attr"],
    "NNConv": [(F, 4, lambda: nn.Linear(F, 4 * F)), "x edges attr"],
    "PANConv": [(F, 4, 2)],
    "PDNConv": [(F, 4, F, 4), "x edges attr"],
    "PNAConv": [(F, 4, ["mean", "max"], ["identity"], torch.ones(8))],
    "PointGNNConv": [
        (lambda: nn.Linear(F, 3), lambda: nn.Linear(F + 3, 4), lambda: nn.Linear(4, F)),
        "x pos edges",
    ],
    "PointNetConv": [(), "x pos edges"],
    "PointTransformerConv": [(F, 4), "x pos edges"],
    "PPFConv": [(), "x pos pos edges"],
    "ResGatedGraphConv": [(F, 4)],
    "RGATConv": [(F, 4, 2), "x edges edge_type"],
    "RGCNConv": [(F, 4, 2), "x edges edge_type"],
    "SAGEConv": [(F, 4)],
    "SGConv": [(F, 4, 2)],
    "SignedConv": [(F, 4, True), "x edges edges"],
    "SimpleConv": [(), "x edges weight"],
    "SparseLinear": [(N, 4), "edges weight"],
    "SplineConv": [(F, 4, F, 2), "x edges attr"],
    "SSGConv": [(F, 4, 0.1, 2)],
    "SuperGATConv": [(F, 4, 2), "x edges edges"],
    "TAGConv": [(F, 4)],
    "TransformerConv": [(F, 4, 2)],
    "ViS_MP": [(2, F, 5.0, None, False), "x vectors edges weight attr directions"],
    "ViS_MP_Vertex": [(2, F, 5.0, None, False), "x vectors edges weight attr directions"],
    "WLConvContinuous": [()],
}
# These need a compiled extension of PyG's.
OPTIONAL = {"DynamicEdgeConv", "FusedGATConv", "GravNetConv", "PANConv", "SplineConv"}


@functools.cache
def shipped():
    """All the classes under `torch_geometric.nn`, those inside its models included."""
    for module in pkgutil.walk_packages(pyg.__path__, "torch_geometric.nn."):
        importlib.import_module(module.name)
    found, waiting = {}, [pyg.MessagePassing]
    while waiting:
        waiting += (subclasses := waiting.pop().__subclasses__())
        found |= {c.__name__: c for c in subclasses if c.__module__.startswith(pyg.__name__)}
    return found


def inputs():
    def drawn(*shape):
        return torch.rand(shape, dtype=torch.float64, requires_grad=True)

    ring = torch.arange(N)
    edges = to_undirected(torch.stack([ring.repeat(2), torch.cat([ring + 1, ring + 3]) % N]))
    mesh = torch.stack([torch.randint(N, (4 * N,)), ring.repeat_interleave(4)])
    x = drawn(N, F)
    return {
        **{"x": x, "pos": drawn(N, 3), "layers": drawn(N, 2, F), "vectors": drawn(N, 8, F)},
        **{"edges": edges, "mesh": mesh, "pair_features": drawn(N, 2 * F)},
        **{"weight": drawn(E), "attr": drawn(E, F), "directions": drawn(E, 8)},
        **{"node_type": ring % 2, "edge_type": torch.arange(E) % 2},
        **{"x_dict": {"a": x}, "edges_dict": {METADATA[1][0]: edges}},
    }


def step(layer, given, names):
    torch.manual_seed(1)
    out = layer(*[given[name] for name in names.split()])
    outs = out.values() if isinstance(out, dict) else out if isinstance(out, tuple) else [out]
    outs = [t for t in outs if type(t) is torch.Tensor and t.layout == torch.strided]
    learnable = [
        t for t in (*given.values(), *layer.parameters()) if getattr(t, "requires_grad", 0)
    ]
    loss = sum((t * torch.randn(t.shape, dtype=t.dtype)).sum() for t in outs)
    return [*outs, *torch.autograd.grad(loss, learnable, allow_unused=True)]


@functools.cache
def compared(name):
    """The results of the layer and of its converted copy, and whether any messages were fused."""
    torch.manual_seed(0)
    arguments, names = [*LAYERS[name], "x edges"][:2]
    layer = shipped()[name](*[a() if callable(a) else a for a in arguments]).double()
    given = inputs()
    # A subclass keeps its class, even where we have a layer to replace it with.
    layer.__class__ = type(name, (type(layer),), {})
    if name == "LabelPropagation":  # it runs without gradients
        layer.forward = functools.partial(type(layer).forward.__wrapped__, layer)
    twin, wanted = copy.deepcopy(layer), step(layer, given, names)
    with warnings.catch_warnings(), gcn_ext.use_kernel("framework"), hooks.outcomes() as outcomes:
        warnings.simplefilter("ignore")
        actual = step(gcn_ext.convert(twin), given, names)
    return actual, wanted, None in outcomes.get(twin, [])


def test_every_class_is_listed():
    assert set(shipped()) <= set(LAYERS)


@pytest.mark.parametrize("name", LAYERS)
def test_it_gives_its_own_values_and_gradients(name):
    if name not in shipped():
        pytest.skip(f"PyG {torch_geometric.__version__} has no {name}")
    try:
        actual, wanted, _ = compared(name)
    except ImportError:
        if name not in OPTIONAL:
            raise
        pytest.skip("it needs an extension of PyG's that is not installed")
    gives_nan = torch.__version__ < "2.3"
    torch.testing.assert_close(actual, wanted, rtol=1e-9, atol=1e-9, equal_nan=gives_nan)


@pytest.mark.skipif(torch.__version__ < "2.3", reason="fused messages need torch 2.3")
def test_the_manual_says_which_layers_fuse():
    manual = (Path(__file__).parent.parent / "docs" / "any-layer.md").read_text("utf-8")
    rows = dict(re.findall(r"^\| (fused|as before) \| (.*) \|$", manual, re.MULTILINE))
    names = [name for name in LAYERS if name not in OPTIONAL and hasattr(pyg.conv, name)]
    for label, fuses in ("fused", True), ("as before", False):
        listed = [name for name in re.findall(r"`(\w+)`", rows[label]) if name in shipped()]
        assert listed == [name for name in names if compared(name)[2] == fuses]
