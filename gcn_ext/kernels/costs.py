"""On which side of a layer's weight to propagate. The two products commute."""

from typing import Any

import torch
from torch import Tensor

from gcn_ext import modes
from gcn_ext.kernels import backend


def transform_first(
    operator: Any, x: Tensor, weight: Any, usual: bool = False, terms: int = 1, steps: float = 1
) -> bool:
    """Whether to apply `weight` before `operator`. `usual` is the built-in's order, for hooks.

    `weight` holds so many `terms` side by side. Going first takes `steps` times as many products.
    """
    if not operator.commutes or not isinstance(weight, Tensor):
        return usual
    outputs, inputs = weight.shape
    graph, saved = operator.graph, inputs // terms - steps * outputs
    edges = graph.edges
    if not edges.local:  # all processes must exchange rows of one width
        return saved > 0
    if x.layout != torch.strided:
        return True
    if graph.weight is not None and edges.is_per_feature(graph.weight):
        return saved > 0  # DGL's weights per feature fit the narrower side
    if edges.kind != "square" and modes.eager():
        # Transforming first also transforms a block's surplus sources. In dense multiplications,
        # a sparse one costs about 4, and reading a feature about 8.
        surplus = max(edges.num_src - edges.num_dst, 0) / max(edges.src.shape[0], 1)
        saved = 4 * saved - surplus * inputs * (outputs + 8)
    # Sums may lie outside float16's range, so transforming them would lose the tensor cores.
    return saved > 0 or (modes.autocast_dtype(x) == torch.float16 and _on_device(x))


def _on_device(x: Tensor) -> bool:
    return not x.is_cpu if modes.compiling() else backend.on_device(x)
