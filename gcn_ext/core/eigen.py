"""The spectral radius of a sparse matrix, to a relative 1e-4, or an error.

The eigenvalues of a matrix are those of its strongly connected components, so each is solved
alone. No iterative solver's word is taken: every method ends on a test of its own result.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np
import scipy.linalg
import scipy.sparse
import scipy.sparse.linalg
import torch
from numpy.typing import NDArray
from scipy.sparse import csgraph
from torch import Tensor

Array = NDArray[Any]
Sparse: TypeAlias = scipy.sparse.csr_array
# An eigenvalue of largest modulus, and a function that gives its left and right eigenvectors.
Eigen = tuple[complex, Callable[[], tuple[Array, Array]]]

_TOLERANCE = 5e-5  # half of the promise; the rest is left for rounding
_SKEW = 1e-5  # an asymmetry this small, as float32 leaves, moves the radius by about as much
_DENSE_BELOW = 200  # nodes; a dense solver is the quicker one
_DENSE_LIMIT = 2000  # nodes; a dense solver is still a possible last resort


def spectral_radii(
    values: Tensor, rows: Tensor, columns: Tensor, owner: Tensor, num_graphs: int, gradient: bool
) -> tuple[Tensor, Tensor]:
    """Each graph's spectral radius and, if `gradient`, its derivative in each entry.

    Node i belongs to graph `owner[i]`. Duplicate entries add up.
    """
    data, row, column, graph_of = (t.numpy(force=True) for t in (values, rows, columns, owner))
    n, radius, slope = len(graph_of), np.zeros(num_graphs), np.zeros(len(data))
    if n:
        index = np.int32 if n < 2**31 else np.int64  # older `csgraph` refuses 64 bits
        matrix = Sparse((data, (row.astype(index), column.astype(index))), (n, n), dtype=float)
        blocks, order, starts = _components(matrix)
        blocks, potential, symmetric = _symmetrise(blocks, starts)
        at = _rows(blocks), blocks.indices
        sums = [np.bincount(ends, abs(blocks.data), n) for ends in at]
        # By Gershgorin, no modulus is above `bounds`, and no real eigenvalue is below `floors`.
        bounds = np.minimum(*(np.maximum.reduceat(s, starts[:-1]) for s in sums))
        floors = np.minimum.reduceat(2 * blocks.diagonal().clip(0) - sums[0], starts[:-1])
        winners, unsolved = {}, []
        for c in np.argsort(-bounds, kind="stable"):
            first, last, bound = starts[c], starts[c + 1], bounds[c]
            graph, size = graph_of[order[first]], last - first
            if bound <= radius[graph]:
                continue
            part = slice(blocks.indptr[first], blocks.indptr[last])
            entries, places = blocks.data[part] / bound, (at[0][part] - first, at[1][part] - first)
            found: Eigen | None
            if symmetric[c] and size < _DENSE_BELOW:
                dense = np.zeros((size, size))  # making a sparse array takes longer than solving it
                dense[places] = entries
                found = _small_symmetric(dense, floors[c] / bound)
            else:
                block = Sparse((entries, tuple(p.astype(index) for p in places)), (size, size))
                found = _symmetric(block) if symmetric[c] else _directed(block)
            if found is None:
                unsolved.append((bound, graph, size))
            elif abs(found[0]) * bound > radius[graph]:
                radius[graph], winners[graph] = abs(found[0]) * bound, (slice(first, last), *found)
        for bound, graph, size in unsolved:
            if bound > radius[graph]:
                raise ValueError(
                    f"`lambda_max='exact'` could not be confirmed to 1e-4 on a component of {size} "
                    f"nodes. Pass a number instead: {bound:.6g} is an upper bound."
                )
        if gradient:
            left, right, shift = np.zeros(n, complex), np.zeros(n, complex), np.zeros(n)
            shift[order] = potential
            for span, value, vectors in winners.values():
                u, v = vectors()
                left[order[span]], right[order[span]] = u / (u @ v) * abs(value) / value, v
            slope = (left[row] * right[column]).real
            slope *= np.exp(np.where(slope == 0, 0, shift[column] - shift[row]))
    return torch.from_numpy(radius).to(values), torch.from_numpy(slope).to(values)


def _rows(matrix: Sparse) -> Array:
    """The row of each stored entry."""
    return np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))


def _components(matrix: Sparse) -> tuple[Sparse, Array, Array]:
    """The components as diagonal blocks, the node at each position, and each block's start."""
    matrix.eliminate_zeros()
    count, label = csgraph.connected_components(matrix, connection="strong")
    matrix.data[label[_rows(matrix)] != label[matrix.indices]] = 0
    matrix.eliminate_zeros()
    order = np.argsort(label, kind="stable")
    if (np.diff(label) < 0).any():  # a batch of connected graphs is in order already
        matrix = matrix[order][:, order].sorted_indices()
    return matrix, order, np.searchsorted(label[order], np.arange(count + 1))


def _symmetrise(blocks: Sparse, starts: Array) -> tuple[Sparse, Array, Array]:
    """Replace B by exp(-p) B exp(p) in each block where some diagonal p makes that symmetric.

    This covers undirected graphs under any normalisation. Returns the matrix, p, and which
    blocks are now symmetric.
    """
    n, flipped = blocks.shape[0], blocks.T.tocsr()
    potential, symmetric = np.zeros(n), np.ones(len(starts) - 1, bool)
    same_pattern = np.array_equal(blocks.indices, flipped.indices)
    if same_pattern and np.allclose(blocks.data, flipped.data, rtol=_SKEW, atol=0):
        blocks.data = (blocks.data + flipped.data) / 2
        return blocks, potential, symmetric

    row, column = _rows(blocks), blocks.indices
    mirror = flipped[row, column]
    with np.errstate(divide="ignore", invalid="ignore"):
        gap = np.log(blocks.data / mirror) / 2  # must equal p[row] - p[column]
        parent = csgraph.dijkstra(
            abs(flipped),
            indices=starts[:-1],
            unweighted=True,
            min_only=True,
            return_predecessors=True,
        )[1]
        in_tree = parent[row] == column
        potential[row[in_tree]] = gap[in_tree]
        parent[starts[:-1]] = starts[:-1]
        for _ in range(n.bit_length()):  # sums the gaps from each node to its tree's root
            potential, parent = potential + potential[parent], parent[parent]
        agrees = abs(gap - potential[row] + potential[column]) < _SKEW
    block_of = np.repeat(np.arange(len(symmetric)), np.diff(starts))
    symmetric[block_of[row[~agrees]]] = False
    blocks.data *= np.exp(-np.where(symmetric[block_of[row]], gap, 0))
    return blocks, np.where(symmetric[block_of], potential, 0), symmetric


def _small_symmetric(dense: Array, floor: float) -> Eigen:
    """The top eigenvalue alone takes half the time, and is enough if it outweighs `floor`."""
    n, top = len(dense), -1
    values, _, count, _, failed = scipy.linalg.lapack.dsyevx(dense, False, "I", il=n, iu=n)
    value = values[0]
    if failed or count != 1 or value < -floor:
        values = np.linalg.eigvalsh(dense)
        top = int(abs(values).argmax())
        value = values[top]
    return value, lambda: (np.linalg.eigh(dense)[1][:, top],) * 2


def _lanczos(block: Sparse) -> Iterator[tuple[Array, float, float]]:
    """Each Lanczos vector, with the tridiagonal matrix's entries on and beside the diagonal."""
    vector = np.random.default_rng(0).standard_normal(block.shape[0])
    vector /= np.linalg.norm(vector)
    previous, beta = vector, 0.0
    while True:
        step = block @ vector - beta * previous
        alpha = float(vector @ step)
        step -= alpha * vector
        beta = float(np.linalg.norm(step))
        yield vector, alpha, beta
        previous, vector = vector, step / beta


def _symmetric(block: Sparse) -> Eigen | None:
    """Ritz values lie inside the spectrum, so it is enough to show that nothing lies far outside.

    The Lanczos polynomial p has |p(t)| ≤ 1/|c| at each eigenvalue t, where c is the start vector's
    component along t's eigenvector, and |p| grows beyond the Ritz values. So once |p| is huge at
    the tolerance's edge, a larger eigenvalue needs a c that a random start has once in 1e9 draws.
    """
    n = block.shape[0]
    alphas, betas, next_test = [], [], 10
    for _, alpha, beta in itertools.islice(_lanczos(block), 10_000):
        alphas.append(alpha)
        betas.append(beta)
        if len(alphas) < next_test and beta > 1e-12:
            continue
        next_test = len(alphas) * 9 // 8 + 2
        ritz = scipy.linalg.eigvalsh_tridiagonal(alphas, betas[:-1])
        top = abs(ritz).argmax()
        edge = abs(ritz[top]) * (1 + _TOLERANCE)
        with np.errstate(divide="ignore"):
            growth = min(np.log(edge - ritz).sum(), np.log(edge + ritz).sum()) - np.log(betas).sum()
        if growth > np.log(1e9 * n**0.5):
            break
    else:
        return None

    def vectors() -> tuple[Array, Array]:
        mix = scipy.linalg.eigh_tridiagonal(alphas, betas[:-1], select="i", select_range=(top, top))
        vector = sum((c * q for c, (q, _, _) in zip(mix[1][:, 0], _lanczos(block))), np.zeros(n))
        return vector, vector

    return ritz[top], vectors


def _directed(block: Sparse) -> Eigen | None:
    n = block.shape[0]
    found = _arnoldi(block) if n >= _DENSE_BELOW else None
    if found is not None or n > _DENSE_LIMIT:
        return found
    # A dense solver is exact for a nearby matrix only, so see whether a larger nudge moves it.
    dense = block.toarray()
    balanced = scipy.linalg.matrix_balance(dense)[0]
    noise = np.random.default_rng(0).standard_normal((n, n)) * (1e-14 * abs(balanced).max())
    spectrum, nudged = np.linalg.eigvals(balanced), np.linalg.eigvals(balanced + noise)
    value = spectrum[abs(spectrum).argmax()]
    if abs(abs(nudged).max() - abs(value)) > _TOLERANCE * abs(value):
        return None

    def vectors() -> tuple[Array, Array]:
        values, left, right = scipy.linalg.eig(dense, left=True)
        top = abs(values - value).argmin()
        return left[:, top].conj(), right[:, top]

    return value, vectors


def _arnoldi(block: Sparse) -> Eigen | None:
    """Solve from the right and from the left. The two must agree, and bound the error together."""
    try:
        values, rights = _outermost(block, seed=0)
        others, lefts = _outermost(block.T.tocsr(), seed=1)
    except scipy.sparse.linalg.ArpackError:
        return None
    top = abs(values).argmax()
    value, v, u = values[top], rights[:, top], lefts[:, abs(others - values[top]).argmin()]
    residual = np.linalg.norm(block @ v - value * v) + np.linalg.norm(block.T @ u - value * u)
    allowed = _TOLERANCE * abs(value)
    if residual + 1e-15 < allowed * abs(u @ v) and abs(abs(others).max() - abs(value)) < allowed:
        return value, lambda: (u, v)
    return None


def _outermost(block: Sparse, seed: int) -> tuple[Array, Array]:
    """A few eigenpairs of largest modulus, found on a power of `block`, which spreads them out."""

    def power(vector: Array, scale: float) -> Array:
        for _ in range(31):
            vector = block @ vector / scale
        return vector

    start, scale = np.random.default_rng(seed).standard_normal(block.shape[0]), 1.0
    vector = start
    for _ in range(30):  # a rough radius keeps the power near 1
        vector = block @ vector / scale
        scale = float(np.linalg.norm(vector)) or 1.0
    operator = scipy.sparse.linalg.LinearOperator(
        block.shape, lambda v: power(v, scale), dtype=float
    )
    vectors = scipy.sparse.linalg.eigs(operator, k=3, ncv=30, v0=start, tol=1e-8, maxiter=150)[1]
    return (vectors.conj() * (block @ vectors)).sum(0), vectors
