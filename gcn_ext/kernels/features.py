"""Sparse features, and dense ones that are mostly zeros, as a matrix from features to nodes."""

import numpy as np
import torch
from torch import Tensor

from gcn_ext import modes
from gcn_ext.kernels import arrays, cache, forms, reading
from gcn_ext.kernels.matrix import Matrix
from gcn_ext.kernels.pattern import Pattern

_LEAST = 2**18  # numbers; among fewer, a search costs more than it saves
_PROBES = 16  # rows


def of_sparse(x: Tensor) -> tuple[Matrix, bool]:
    """The matrix of `x`, and whether its ids are checked."""
    ids, form, values = forms.read_sparse(x, "x")
    graph = reading.read(ids, form, (x.size(1), x.size(0)), "bipartite", name="x")
    dtype = arrays.wide(x.dtype)
    return Matrix(graph.edges.tensors(), dtype, values.to(dtype, copy=True)), graph.checked


def of_dense(x: Tensor, most: float) -> Matrix | None:
    """The matrix of `x`, if at most that share of it is not zero, as in a bag of words.

    The answer depends on `x` alone and not on the cache, so that equal inputs give equal bits.
    """
    if x.ndim != 2 or x.numel() < _LEAST or not x.is_cpu or x.itemsize < 4:
        return None
    if type(x) is not Tensor or not x.is_contiguous() or not modes.eager():
        return None
    values = np.frombuffer(arrays.memory(x), arrays.NUMPY_TYPES[x.dtype]).reshape(x.shape)
    probe = values[:: -(-len(values) // _PROBES)] != 0
    if np.count_nonzero(probe) > most * probe.size:
        return None
    # Features that are new at every call, as after dropout, are neither hashed nor kept.
    storage, place = x.untyped_storage(), (x.data_ptr(), x.shape, x.dtype)
    entry = cache.find(key := ("features", id(storage)))  # one, however it is sliced
    digest = cache.digest(x) if entry is not None and entry[0][0] == place else None
    if entry is not None and digest is not None and entry[0][1] == digest:
        matrix = entry[1]
    else:
        matrix = _nonzeros(values, x.dtype)
        cache.store(key, (place, digest), digest and matrix, x.numel() // 32, [storage])
    return matrix if matrix and matrix.values.numel() <= 2 * most * x.numel() else None


def _nonzeros(values: arrays.Array, dtype: torch.dtype) -> Matrix | None:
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
    with modes.lasting():
        src, dst = (torch.from_numpy(ids.astype(np.int32)) for ids in (places - rows * width, rows))
        edges = Pattern(src, dst, width, height, "bipartite", loops=False)
        matrix = Matrix(edges, dtype, torch.from_numpy(flat.take(places)))
    matrix.kept = matrix.alone = True
    return matrix
