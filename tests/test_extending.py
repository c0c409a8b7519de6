"""A new kind of graph is one class, as the manual says."""

import pickle

import pytest
import torch
from adapters import close, expected, same_function
from strategies import LAPLACIANS, VARIANTS

import gcn_ext
from gcn_ext import Graph, reference
from gcn_ext.core.scatter import axis, column
from gcn_ext.graph.edge_list import EdgeList
from gcn_ext.graph.edges import Edges

N = 7
RING = torch.stack([torch.arange(N).roll(1), torch.arange(N)])
weightings = pytest.mark.parametrize("weights", ["none", "constant", "learnable"])


class Ring(Edges):
    """Edge i goes from node i - 1 to node i, and no id is stored."""

    tensors, has_loops, kind, checked, on_host = (), False, "square", True, True
    num_src = num_dst = num_rows = size = N

    def __init__(self, device):
        self.device, self.memo = torch.device(device), {}

    def ones(self, dtype):
        return torch.ones(N, dtype=dtype, device=self.device)

    def sum_over(self, side, weight):
        return weight if side == "in" else weight.roll(-1, axis(weight))

    def at_dst(self, values):
        return values

    def at_src(self, values):
        return values.roll(1, axis(values))

    def zero_loops(self, weight):
        return weight

    def loop_weights(self, weight, last):
        return torch.zeros_like(weight), torch.zeros_like(weight, dtype=torch.bool)

    def max_over_in_edges(self, values):
        return values.clamp(min=0)

    def multiply(self, values, x, transposed):
        values = 1.0 if values is None else column(values, x)
        return (values * x).roll(-1, -2) if transposed else values * x.roll(1, -2)

    def to_dense(self, values, diagonal):
        return self.listed(values, None)[0].to_dense(values, diagonal)

    def listed(self, values, mode):
        return EdgeList(*RING.to(self.device), (N, N), "square", has_loops=False), values

    def uncached(self):
        return Ring(self.device)

    def to(self, device, mode):
        return Ring(device)

    def viewed(self, kind, reverse):
        return self.listed(None, None)[0].viewed(kind, reverse)


def ring(device, weights):
    """The graph, and weights to pass beside it."""
    graph = Graph.of(Ring(torch.empty(0, device=device).device)).held_copy(None)
    if weights == "none":
        return graph, None
    return graph, (1 + torch.rand(N)).double().to(device).requires_grad_(weights == "learnable")


@weightings
@pytest.mark.parametrize("variant", VARIANTS)
def test_operators_take_a_new_kind_of_graph(device, variant, weights):
    (graph, weight), x = ring(device, weights), torch.randn(N, 3).double().requires_grad_()
    M = graph.operator(variant, edge_weight=weight)
    dense = reference.matrix(
        RING, weight if weight is None else weight.cpu(), num_nodes=N, variant=variant
    )
    same_function(M @ x.to(device), dense @ x, [x, weight])
    close(M.T @ x.to(device), dense.T @ x)
    close(M.to_dense(torch.float64), dense)
    dropped = M.dropout(0.5)
    close(pickle.loads(pickle.dumps(dropped)) @ x.to(device), dropped @ x.to(device))
    close(dropped @ x.to(device), dropped.to_dense(torch.float64).cpu() @ x)


@weightings
@pytest.mark.parametrize("variant", LAPLACIANS)
@pytest.mark.parametrize("lambda_max", [None, "exact"])
def test_layers_take_a_new_kind_of_graph(every_route, variant, lambda_max, weights):
    graph, weight = ring(every_route.device, weights)
    x = torch.randn(N, 3).double().requires_grad_()
    for layer in (
        every_route.gcn(3, 2, variant=variant),
        every_route.cheb(3, 2, 3, variant=variant, lambda_max=lambda_max),
    ):
        out = every_route.call(layer, x.to(every_route.device), graph, weight)
        wanted = expected(layer, x, RING, weight if weight is None else weight.cpu())
        same_function(out, wanted, [x, *layer.parameters()], 1e-3 if lambda_max else 1e-9)


def test_a_new_kind_of_graph_is_never_made_dense(monkeypatch):
    monkeypatch.delattr(Ring, "listed")
    x = torch.randn(N, 3)
    close(
        gcn_ext.polynomial(ring("cpu", "none")[0].operator("sum"), x, [0, 1], "monomial"),
        x.roll(1, 0),
    )
