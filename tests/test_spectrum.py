"""Exact λ: within 1e-4 or an error, on the graphs where solvers struggle."""

import math
from unittest import mock

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse.linalg
import torch
from adapters import expected, same_function
from hypothesis import given
from hypothesis import strategies as st
from strategies import LAPLACIANS, batches, joined, path, random_graph, star, undirected

import gcn_ext
from gcn_ext import reference


def ring(n, steps=(1,)):
    nodes = torch.arange(n)
    return torch.cat([torch.stack([nodes, (nodes + step) % n]) for step in steps], 1)


def grid(side):
    cells = torch.arange(side * side).view(side, side)
    pairs = [(cells[:-1], cells[1:]), (cells[:, :-1], cells[:, 1:])]
    return undirected(torch.cat([torch.stack(pair).flatten(1) for pair in pairs], 1))


def dense(edges, weight, n, variant):
    return reference.spectral_radius(reference.matrix(edges, weight, num_nodes=n, variant=variant))


def within(found, wanted):
    assert float(found) == pytest.approx(float(wanted), rel=1e-4, abs=0)


@given(batches(min_nodes=1, zeros=True), st.sampled_from(LAPLACIANS))
def test_small_graphs_in_a_batch(parts, variant):
    (_, edges, weight), sizes = joined(parts)
    found = gcn_ext.lambda_max(
        edges, weight, batch=torch.repeat_interleave(torch.tensor(sizes)), variant=variant
    )
    assert found.shape == (len(parts),)
    for value, part in zip(found.detach(), parts):
        within(value, dense(part.edge_index, part.weight, part.n, variant).detach())


KNOWN = {
    "long path": (lambda: undirected(path(20_000)), 2, 4),
    "directed path": (lambda: path(20_000), 1, 1),
    "odd ring": (lambda: undirected(ring(5001)), 2, 4),
    "grid": (lambda: grid(100), 2, 4 + 4 * math.cos(math.pi / 100)),
    "star": (lambda: star(30_000), 2, 30_001),
    "bipartite": (
        lambda: undirected(torch.cartesian_prod(torch.arange(150), torch.arange(150, 400)).T),
        2,
        400,
    ),
    "complete": (lambda: undirected(torch.combinations(torch.arange(300)).T), 300 / 299, 300),
    "triangles": (lambda: torch.cat([undirected(ring(3)) + 3 * i for i in range(1000)], 1), 1.5, 3),
    "regular": (lambda: undirected(ring(3000, (1, 2))), 1.5625, 6.25),
    "directed ring": (lambda: ring(601), 2, 2),
}


@pytest.mark.parametrize("name", KNOWN)
def test_large_graphs_with_known_radius(name):
    make, normalised, plain = KNOWN[name]
    for variant, wanted in zip(LAPLACIANS, [plain, normalised, normalised]):
        within(gcn_ext.lambda_max(make(), variant=variant), wanted)


@pytest.mark.parametrize("variant", LAPLACIANS)
@pytest.mark.parametrize(("degree", "directed"), [(2, True), (8, True), (3, False)])
def test_random_graphs_past_the_dense_solver(variant, degree, directed):
    n, edges, weight = random_graph(700, 700 * degree)
    if not directed:
        edges, weight = undirected(edges), weight.repeat(2)
    found = gcn_ext.lambda_max(edges, weight, variant=variant)
    within(found, dense(edges, weight, n, variant))
    assert found == gcn_ext.lambda_max(edges, weight, variant=variant)


@pytest.mark.parametrize("n", [100, 3000])
def test_a_chain_with_drift_which_defeats_a_dense_solver(n):
    weight = torch.cat([torch.ones(n - 1), torch.full((n - 1,), 0.01)]).double()
    found = gcn_ext.lambda_max(undirected(path(n)), weight, variant="laplacian")
    within(found, 1.01 + 0.2 * math.cos(math.pi / n))


@pytest.mark.parametrize("variant", LAPLACIANS)
def test_a_graph_that_is_undirected_up_to_rounding(variant):
    weight = 1 + 2**-22 * torch.randn(6000, dtype=torch.float64)
    within(
        gcn_ext.lambda_max(undirected(ring(3000)), weight, variant=variant),
        4 if variant == "laplacian" else 2,
    )


@pytest.mark.parametrize("n", [10, 400])
def test_negative_weights_can_put_the_radius_below_zero(n):
    within(gcn_ext.lambda_max(undirected(ring(n)), -torch.ones(2 * n), variant="laplacian"), 4)


def test_a_lying_solver_is_not_believed():
    def lie(operator, k, **_):
        vectors = np.linalg.qr(np.random.default_rng(0).standard_normal((operator.shape[0], k)))[0]
        return np.ones(k), vectors

    with mock.patch.object(scipy.sparse.linalg, "eigs", lie):
        n, edges, weight = random_graph(400, 3000)
        within(gcn_ext.lambda_max(edges, weight), dense(edges, weight, n, "laplacian_sym"))
        with pytest.raises(ValueError, match="could not be confirmed"):
            gcn_ext.lambda_max(random_graph(3000, 20_000).edge_index)


def test_a_solver_that_gives_up_is_an_error_with_an_upper_bound():
    failure = scipy.sparse.linalg.ArpackNoConvergence("no convergence", [], [])
    with mock.patch.object(scipy.sparse.linalg, "eigs", side_effect=failure):
        with pytest.raises(ValueError, match=r"5000 nodes.* 4 is an upper bound"):
            gcn_ext.lambda_max(ring(5000, (1, 2)), variant="laplacian")


def test_a_failed_search_for_the_top_eigenvalue_is_not_believed():
    with mock.patch.object(scipy.linalg.lapack, "dsyevx", return_value=([9.0], None, 1, None, 2)):
        within(gcn_ext.lambda_max(undirected(ring(3))), 1.5)


@pytest.mark.parametrize("variant", LAPLACIANS)
def test_components_whose_nodes_are_interleaved(variant):
    parts = [undirected(path(5)), ring(7) + 5, star(6) + 12, torch.tensor([[0], [5]])]
    edges = torch.cat(parts, 1)
    n = int(edges.max()) + 1
    edges = torch.randperm(n)[edges]
    within(gcn_ext.lambda_max(edges, variant=variant), dense(edges, None, n, variant))


@pytest.mark.parametrize("variant", LAPLACIANS)
@pytest.mark.parametrize("directed", [False, True])
@pytest.mark.parametrize("n", [9, 250])
def test_gradient_in_the_weights(adapter, variant, directed, n):
    _, edges, weight = random_graph(n, 6 * n)
    if not directed:
        edges, weight = undirected(edges), weight.repeat(2)
    layer, x = (
        adapter.cheb(2, 2, 3, variant=variant, lambda_max="exact"),
        torch.randn(n, 2).double(),
    )
    weight.requires_grad_()
    same_function(
        adapter(layer, x, edges, weight), expected(layer, x, edges, weight), [weight], 1e-5
    )


def test_a_second_derivative_is_refused():
    _, edges, weight = random_graph()
    value = gcn_ext.lambda_max(edges, weight.requires_grad_())
    (slope,) = torch.autograd.grad(value, weight, create_graph=True)
    with pytest.raises(ValueError, match="no second derivative"):
        slope.sum().backward()


def test_the_zero_of_an_edgeless_graph_can_be_passed_back(adapter):
    edges, batch = undirected(path(2)), torch.tensor([0, 0, 1])
    values = gcn_ext.lambda_max(edges, batch=batch, variant="laplacian")
    assert values.tolist() == [2, 0]
    layer, x = adapter.cheb(1, 1, 3, variant="laplacian"), torch.randn(3, 1).double()
    out = adapter(layer, x, edges, sizes=[2, 1], lambda_max=values)
    assert torch.allclose(out, adapter(layer, x, edges, sizes=[2, 1], lambda_max="exact"))
