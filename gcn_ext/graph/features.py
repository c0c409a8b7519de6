"""Sparse features, and dense ones that are mostly zeros, as a graph from features to nodes."""

import math

import numpy as np
import torch
from torch import Tensor

from gcn_ext.core.scatter import sum_dtype
from gcn_ext.graph import cache, matrices
from gcn_ext.graph.edge_list import EdgeList
from gcn_ext.graph.graph import Graph
from gcn_ext.graph.numpy_edges import NUMPY_TYPES, Array
from gcn_ext.runtime.memory import bytes_of
from gcn_ext.runtime.mode import PLAIN_TENSORS, Mode

SEARCH_FROM = 2**18  # numbers; among fewer, looking for zeros costs more than it saves
_PROBES = 16  # rows


def for_product(x: Tensor, weight: Tensor, mode: Mode) -> Graph | None:
    """The graph of `x`, if a sparse product is the faster way to `x @ weight.T`."""
    if x.layout != torch.strided:
        ids, values = matrices.read_sparse(x, "x", "bipartite")
        assert values is not None
        edges = Graph.read(ids, None, mode).edges
        return Graph.of(edges, values.to(sum_dtype(x.dtype), copy=True), reusable=False)
    if x.shape[-1] < 64 or x.requires_grad or type(weight) not in PLAIN_TENSORS:
        return None
    # In nanoseconds, a multiplication costs 0.026 in training, and looking at a feature 0.1. One
    # that is not zero then costs 15, plus 0.1 for each output.
    outputs = len(weight)
    graph = of_mostly_zeros(x, min((0.026 * outputs - 0.1) / (15 + 0.1 * outputs), 0.1), mode)
    # A zero times a NaN is NaN, so the zeros cannot be skipped beside such a weight.
    return graph if graph and math.isfinite(weight.detach().sum()) else None


def of_mostly_zeros(x: Tensor, most: float, mode: Mode) -> Graph | None:
    """The graph of dense `x`, if at most about that share of it is not zero, as in a bag of words.

    The answer depends on `x` alone and not on the cache, so that equal inputs give equal bits.
    """
    if mode.gpu or not mode.caches or type(x) is not Tensor or x.dtype not in NUMPY_TYPES:
        return None
    if x.ndim != 2 or x.numel() < SEARCH_FROM or not x.is_contiguous():
        return None
    values = np.frombuffer(bytes_of(x), NUMPY_TYPES[x.dtype]).reshape(x.shape)
    probe = values[:: -(-len(values) // _PROBES)] != 0
    if np.count_nonzero(probe) > most * probe.size:
        return None
    # The key holds no address, so that the slices of one tensor take turns in one entry.
    key = "features", id(x.untyped_storage()), x.shape, x.dtype
    graph = cache.get(key, (x,), (x,), lambda: _nonzeros(values), mode, only_if_repeated=True)
    return graph if graph and graph.num_edges <= 2 * most * x.numel() else None


def _nonzeros(values: Array) -> Graph | None:
    """It looks at eight flags at a time first, since most such groups are empty."""
    flat, (height, width) = values.ravel(), values.shape
    flags = np.empty(-(-flat.size // 8), np.uint64)
    flags[-1] = 0
    np.not_equal(flat, 0, out=flags.view(bool)[: flat.size])
    groups = np.flatnonzero(flags != 0)
    inside = np.flatnonzero(flags.take(groups).view(bool))
    if len(inside) > min(flat.size // 4, 2**31 - 1):
        return None
    places = groups.take(inside >> 3) * 8 + (inside & 7)
    rows = places // width
    src, dst = (torch.from_numpy(ids.astype(np.int32)) for ids in (places - rows * width, rows))
    edges = EdgeList(src, dst, (width, height), "bipartite", False, checked=True, on_host=True)
    return Graph.of(edges, torch.from_numpy(flat.take(places)))
