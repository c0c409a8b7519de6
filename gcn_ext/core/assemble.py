"""The matrix that a convention, a `degree` and a λ make of a graph."""

from typing import Any

import numpy as np
import torch

from gcn_ext import checks, modes
from gcn_ext.core.conventions import CONVENTIONS, VARIANTS
from gcn_ext.core.normalise import normalise
from gcn_ext.core.spectrum import rescale
from gcn_ext.kernels import arrays, backend
from gcn_ext.kernels.matrix import Matrix
from gcn_ext.kernels.snapshot import Snapshot


def assemble(graph: Snapshot, convention: str, dtype: torch.dtype, degree: Any, λ: Any) -> Matrix:
    """The matrix of `convention`, or with a λ, its scaled Laplacian."""
    weight: Any = graph.weight
    edges, rule = graph.edges, CONVENTIONS[convention]
    if edges.kind != "square" or degree is not None:
        _check_kind(graph, convention, degree)
    in_numpy = type(edges.src) is np.ndarray
    check = in_numpy or modes.readable(edges.src)
    if weight is not None:
        weight = weight.to(dtype)
        later = rule.counted and edges.is_per_feature(weight) and edges.local
        if check and graph.signed and not later:  # `GraphConv` checks those by its result
            checks.finite("edge_weight", weight)
    if degree is not None:
        degree = arrays.column(degree.to(dtype), weight)
        if check and (backend.on_device(degree) and ((degree >= 0) & degree.isfinite()).all()):
            check = graph.signed
        elif check:
            checks.finite("degree", degree)
    if (
        in_numpy
        and degree is None
        and weight is not None
        and graph.memo is not None
        and weight.ndim == 1
    ):
        weight = weight.numpy().copy()  # a view would dangle if the tensor's storage moved
    elif weight is not None or degree is not None:
        edges = edges.tensors()
    matrix = normalise(
        edges, weight, rule, dtype, degree, check and (graph.signed or degree is not None)
    )
    return matrix if λ is None else rescale(matrix, graph, rule, λ, check)


def _check_kind(graph: Snapshot, convention: str, degree: Any) -> None:
    kind, rule = graph.edges.kind, CONVENTIONS[convention]
    if degree is not None:
        if convention not in VARIANTS:
            raise ValueError(
                "`degree` needs a `variant`. Construct the layer with `variant='sym'`."
            )
        if not graph.edges.local:
            raise ValueError(
                "`degree` is for samples, but a shard has every in-edge. Leave it out."
            )
    if kind == "bipartite" and convention in VARIANTS and convention != "sum":
        raise ValueError(
            f"`variant={convention!r}` needs each node's own features, but a pair of features or a "
            "bipartite graph has two sets of nodes. Use `variant='sum'`, or a layer without one."
        )
    if kind == "bipartite" and degree is not None:
        raise ValueError("`degree` is for subgraphs and blocks, but this graph is bipartite.")
    if kind == "block" and degree is None and rule.src_power and rule.src_degree == "in":
        full = "full_edge_index" + ", full_edge_weight" * (graph.weight is not None)
        raise ValueError(
            f"`variant={convention!r}` on a block needs the degrees of its input nodes. Pass "
            f"`degree=gcn_ext.degree({full}, num_nodes=N, variant=variant)[input_nodes]`."
        )
