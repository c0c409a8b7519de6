"""One way to build and call a layer of either framework, on any device and route."""

import importlib
import math
import random
from typing import NamedTuple

import numpy as np
import torch

import gcn_ext
from gcn_ext import reference


class Adapter(NamedTuple):
    name: str
    device: str = "cpu"
    route: str = "auto"

    @property
    def module(self):
        return importlib.import_module(f"gcn_ext.{self.name}")

    def gcn(self, a, b, dtype=torch.float64, **options):
        cls = self.module.GCNConv if self.name == "pyg" else self.module.GraphConv
        return self.ready(cls(a, b, bias_initializer=torch.nn.init.normal_, **options), dtype)

    def cheb(self, a, b, k, dtype=torch.float64, activation=None, **options):
        options |= {"activation": activation, "bias_initializer": torch.nn.init.normal_}
        return self.ready(self.module.ChebConv(a, b, k, **options), dtype)

    def ready(self, module, dtype=torch.float64):
        if self.route == "hooked":
            for layer in module.modules():
                if hasattr(layer, "register_message_forward_hook"):
                    layer.register_message_forward_hook(lambda *_: None)
        return module.to(self.device, dtype)

    def graph(self, edge_index, num_nodes, sizes=None):
        """The framework's graph. On the CPU it shares memory with `edge_index`."""
        edge_index = edge_index.to(self.device)
        if self.name == "pyg":
            return edge_index
        graph = importlib.import_module("dgl").graph(tuple(edge_index), num_nodes=num_nodes)
        if sizes is not None:
            graph.set_batch_num_nodes(torch.tensor(sizes, device=self.device))
        return graph

    def context(self):
        return gcn_ext.use_kernel("auto" if self.route == "hooked" else self.route)

    def call(self, layer, x, graph, weight=None, **options):
        """Call a layer or model on the framework's own graph."""
        with self.context():
            if self.name == "pyg":
                return layer(x, graph, weight, **options)
            name = "eweight" if hasattr(layer, "convs") else "edge_weight"
            return layer(graph, x, **{name: weight}, **options)

    def __call__(self, layer, x, edge_index, weight=None, sizes=None, **options):
        """Call it on CPU tensors. `sizes` are the node counts of a batch."""
        if sizes is not None and self.name == "pyg":
            options["batch"] = torch.repeat_interleave(torch.tensor(sizes))
        options = {k: v.to(self.device) if torch.is_tensor(v) else v for k, v in options.items()}
        graph = self.graph(edge_index, x.size(1 if x.dim() == 4 else 0), sizes)
        weight = None if weight is None else weight.to(self.device)
        return self.call(layer, x.to(self.device), graph, weight, **options).cpu()


class Net(torch.nn.Module):
    """It uses one layer twice, has a frozen parameter, and draws random numbers in training."""

    def __init__(self, adapter):
        super().__init__()
        self.adapter = adapter
        nn = importlib.import_module({"pyg": "torch_geometric.nn", "dgl": "dgl.nn"}[adapter.name])
        self.gcn = self.again = (nn.GCNConv if adapter.name == "pyg" else nn.GraphConv)(3, 3)
        self.cheb, self.norm = nn.ChebConv(3, 2, 3), torch.nn.BatchNorm1d(3)
        self.gcn.bias.requires_grad_(False)
        self.to(adapter.device, torch.float64)

    def forward(self, x, graph):
        for layer in self.gcn, self.again, self.cheb:
            random.random(), np.random.rand()
            x = torch.dropout(self.norm(x), 0.2, self.training)
            x = layer(x, graph) if self.adapter.name == "pyg" else layer(graph, x)
        return x


def parameters(layer):
    """A layer's weights as [K, in, out], and its bias, on the CPU and differentiable."""
    if hasattr(layer, "linear"):
        weights, layer = layer.linear.weight.T.unflatten(0, (layer._k, -1)), layer.linear
    elif hasattr(layer, "weight"):
        weights = layer.weight.view(-1, *layer.weight.shape[-2:])
    else:
        weights = torch.stack([lin.weight.T for lin in getattr(layer, "lins", None) or [layer.lin]])
    return weights.cpu(), None if layer.bias is None else layer.bias.cpu()


def expected(layer, x, edge_index, weight=None, lambda_max=None):
    """The dense reference's answer for a layer that has a variant, on one graph."""
    weights, bias = parameters(layer)
    options = {"edge_weight": weight, "variant": layer.variant}
    if "Cheb" not in type(layer).__name__:
        return reference.gcn(x, edge_index, weights[0], bias, **options)
    lambda_max = layer.lambda_max if lambda_max is None else lambda_max
    return reference.chebyshev(x, edge_index, weights, bias, lambda_max=lambda_max, **options)


def close(actual, wanted, tolerance=1e-9):
    """Equal to within `tolerance` of the largest entry, or of 1."""
    actual, wanted = actual.detach().cpu().double(), wanted.detach().cpu().double()
    limit = tolerance * (max(1, wanted.abs().max().item()) if wanted.numel() else 1)
    is_plain = actual.shape == wanted.shape and actual.layout == wanted.layout == torch.strided
    # `assert_close` decides all but the plain passes, on which it would spend most of a test.
    if not (is_plain and limit < math.inf and ((actual - wanted).abs() <= limit).all()):
        torch.testing.assert_close(actual, wanted, rtol=0, atol=limit)


def same_function(actual, wanted, inputs, tolerance=1e-9, retain=True):
    """Equal values, and equal gradients in each of `inputs` that requires one."""
    all_same_function([actual], wanted, inputs, tolerance, retain)


def all_same_function(actuals, wanted, inputs, tolerance=1e-9, retain=True):
    for actual in actuals:
        close(actual, wanted, tolerance)
    inputs = [t for t in inputs if t is not None and t.requires_grad]
    seed = torch.randn(wanted.shape, generator=torch.Generator().manual_seed(0))
    gradients = [
        torch.autograd.grad(out, inputs, seed.to(out), retain_graph=retain, allow_unused=True)
        for out in (*actuals, wanted)
    ]
    for t, *found in zip(inputs, *gradients):
        *ours, reference = [torch.zeros_like(t) if g is None else g for g in found]
        for gradient in ours:
            close(gradient, reference, tolerance)
