"""The matrix that a convention, a `degree` and a λ make of a graph, prepared once if constant."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from gcn_ext import checks, modes
from gcn_ext.core.conventions import CONVENTIONS, VARIANTS
from gcn_ext.core.normalise import normalise
from gcn_ext.core.spectrum import rescale
from gcn_ext.kernels import arrays, backend, cache
from gcn_ext.kernels.matrix import Matrix
from gcn_ext.kernels.snapshot import Snapshot, is_constant

_MOST = 8  # matrices for one graph, since a λ or a `degree` may be new at every call


def prepared(graph: Snapshot, convention: str, dtype: torch.dtype, degree: Any, λ: Any) -> Matrix:
    """`assemble`, for an eager call."""
    memo, key = graph.memo, (convention, dtype, λ)
    if extras := degree is not None or (λ is not None and isinstance(λ, Tensor)):
        given = [t for t in (degree, λ) if isinstance(t, Tensor)]
        if graph.edges.local and all(is_constant(t) and t.is_cpu for t in given):
            key = convention, dtype, (_content(λ), _content(degree))
        else:
            memo = None
    if memo is None:
        return assemble(graph, convention, dtype, degree, λ)
    if (matrix := memo.get(key)) is not None:
        return matrix
    if type(ids := graph.edges.src) is not np.ndarray and modes.capturing(ids):
        return assemble(graph.unkept(), convention, dtype, degree, λ)
    with modes.lasting():
        if extras:  # the matrix must not follow later changes to them
            degree, λ = (t.detach().clone() if isinstance(t, Tensor) else t for t in (degree, λ))
        matrix = assemble(graph, convention, dtype, degree, λ)
    matrix.kept, matrix.unweighted = True, graph.weight is None
    if len(memo) >= _MOST:
        memo.pop(list(memo)[0], None)  # noqa: RUF015 (one step, so safe across threads)
    memo[key] = matrix
    return matrix


def _content(value: Any) -> Any:
    return (value.dtype, value.shape, cache.digest(value)) if isinstance(value, Tensor) else value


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
        if check and graph.signed:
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
        weight = weight.numpy()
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
        raise ValueError(
            f"`variant={convention!r}` on a block needs the degrees of its input nodes. Pass "
            "`degree=gcn_ext.degree(full_edge_index, num_nodes=N, variant=variant)[input_nodes]`."
        )
