"""Quantities of a graph that the layers take as arguments."""

from typing import Any

import torch
from torch import Tensor

from gcn_ext.core import checks, modes
from gcn_ext.core.graph import Graph, GraphInput
from gcn_ext.core.recipe import wide
from gcn_ext.core.spectrum import spectral_radius
from gcn_ext.core.variants import LAPLACIANS, VARIANTS, degrees, normalise


def lambda_max(
    edge_index: Tensor,
    edge_weight: Tensor | None = None,
    *,
    num_nodes: int | None = None,
    batch: Tensor | None = None,
    variant: str = "laplacian_sym",
) -> Tensor:
    """The spectral radius of a graph's Laplacian, to a relative 1e-4, or a `ValueError`.

    Args:
        edge_index: Sources and destinations, [2, E]. From DGL, `torch.stack(graph.edges())`.
        edge_weight: One weight per edge. The result has a first-order gradient in these.
        num_nodes: By default, the length of `batch`, or the largest id plus one.
        batch: The graph of each node.
        variant: One of the three Laplacians.

    Returns:
        A scalar, or with `batch` one value per graph. It is 0 where the Laplacian is zero.
    """
    checks.choice("variant", variant, LAPLACIANS)
    graph, weight = _read(edge_index, edge_weight, num_nodes, batch)
    laplacian = normalise(graph, weight.double(), VARIANTS[variant], None, check=modes.readable())
    radius = modes.outside_compiler(spectral_radius)(laplacian).to(weight.dtype)
    return radius[0] if batch is None else radius


def degree(
    edge_index: Tensor,
    edge_weight: Tensor | None = None,
    *,
    num_nodes: int | None = None,
    variant: str = "sym",
) -> Tensor:
    """Each node's degree, for the `degree=` of a layer that runs on samples of this graph.

    Args:
        edge_index: Sources and destinations, [2, E]. From DGL, `torch.stack(graph.edges())`.
        edge_weight: One weight per edge.
        num_nodes: By default, the largest id plus one.
        variant: The layer's variant.

    Returns:
        The diagonal of D̂ for `"self_loop"`, `"rw"` and `"sym"`, and of D for the others.
    """
    checks.choice("variant", variant, VARIANTS)
    return degrees(*_read(edge_index, edge_weight, num_nodes, None), VARIANTS[variant])


def _read(edge_index: Any, weight: Any, num_nodes: Any, batch: Any) -> tuple[Graph, Tensor]:
    checks.edge_index(edge_index)
    count, device = edge_index.size(1), edge_index.device
    checks.size("edge_index", count)
    if num_nodes is None and isinstance(batch, Tensor):
        num_nodes = batch.numel()
    elif num_nodes is None:
        num_nodes = max(int(edge_index.max()) + 1, 0) if count else 0
    if modes.readable():  # a traced size stays symbolic
        num_nodes = checks.count("num_nodes", num_nodes, least=0)
    batch = checks.batch(batch, num_nodes, device)
    given = GraphInput("src_dst", (edge_index,), num_nodes, num_nodes, batch=batch)
    if modes.readable():
        given.check()
    if weight is None:
        weight = torch.ones(count, device=device)
    weight = checks.vector("edge_weight", weight, count, "edge", device)
    weight = weight.to(wide(weight.dtype))
    if modes.readable():
        checks.finite("edge_weight", weight)
    return Graph(given), weight
