"""Layers that add no loops leave a graph unsorted if their messages are narrow or few."""

import copy
import itertools
from unittest import mock

import pytest
import torch
import torch_geometric.nn as pyg
from adapters import close, same_function
from strategies import random_graph
from test_cache import allocations
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import gcn_ext
from gcn_ext.kernels.sparse import cpu, numpy_matrix

pytestmark = pytest.mark.skipif(not numpy_matrix.HAS_UNSORTED, reason="it needs SciPy 1.15")

LAYERS = {
    "LGConv": lambda a, b: pyg.LGConv(),
    "LGConv reversed": lambda a, b: pyg.LGConv(flow="target_to_source"),
    "unnormalised": lambda a, b: pyg.GCNConv(a, b, normalize=False),
    "no loops": lambda a, b: pyg.GCNConv(a, b, add_self_loops=False),
}
each_layer = pytest.mark.parametrize("kind", LAYERS)


def both(kind, a, b):
    """Ours and the built-in, which share their parameters."""
    theirs = LAYERS[kind](a, b).double()
    ours = copy.deepcopy(theirs, {id(p): p for p in theirs.parameters()})
    return gcn_ext.convert(ours), theirs


def inputs(edges, width, weights="learnable"):
    """The last node has no edges."""
    n, ids, weight = random_graph(edges // 4, edges)
    x = torch.randn(width, n + 1).double().T.requires_grad_()  # which is not contiguous
    ids[0, :n] = torch.randperm(n)
    return x, ids, weights and weight.requires_grad_(weights == "learnable")


def never_sorts():
    return mock.patch.object(cpu, "_by_row", side_effect=AssertionError)


@each_layer
@pytest.mark.parametrize("widths", [(1, 1), (2, 5), (6, 3)], ids=str)
@pytest.mark.parametrize(
    ("edges", "weights"),
    [
        *itertools.product([40, 2000], [None, "constant", "learnable"]),
        (40_000, None),
        (40_000, "constant"),
    ],
)
def test_narrow_messages_are_not_sorted(kind, weights, edges, widths):
    (ours, theirs), (x, ids, weight) = both(kind, *widths), inputs(edges, widths[0], weights)
    with never_sorts():
        out = ours(x, ids, weight)
        same_function(out, theirs(x, ids, weight), [x, weight, *ours.parameters()])
        assert torch.equal(ours(x, ids, weight), out)


def test_a_wide_layer_with_one_output_is_not_sorted():
    (ours, theirs), (x, ids, weight) = both("unnormalised", 64, 1), inputs(40_000, 64, "constant")
    with never_sorts():
        same_function(ours(x, ids, weight), theirs(x, ids, weight), [x, *ours.parameters()])


@pytest.mark.parametrize(
    ("layer", "width", "weights"),
    [
        (lambda: pyg.GCNConv(2, 2), 2, None),
        (lambda: pyg.GCNConv(2, 2, normalize=False, cached=True), 2, None),
        (lambda: pyg.GCNConv(16, 2, normalize=False), 16, None),
        (lambda: pyg.APPNP(3, 0.1, normalize=False), 2, None),
        (pyg.LGConv, 7, "constant"),
        (pyg.LGConv, 4, "learnable"),
    ],
)
def test_other_calls_sort_a_graph_once(layer, width, weights):
    layer, given = gcn_ext.convert(layer().double()), inputs(40_000, width, weights)
    with mock.patch.object(cpu, "_by_row", wraps=cpu._by_row) as sort:
        for _ in range(2):
            layer(*given).sum().backward()
    assert sort.call_count == 2  # the matrix and its transpose


@each_layer
@pytest.mark.parametrize("edges", [40, 2000])
def test_learnable_weights_to_second_order(kind, edges):
    (x, ids, weight), found = inputs(edges, 16), []
    for layer in both(kind, 16, 16):
        with never_sorts():
            out = layer(x, ids, weight).sin().sum()
            slopes = torch.autograd.grad(out, (x, weight), create_graph=True)
            found.append(torch.autograd.grad(sum(s.square().sum() for s in slopes), (x, weight)))
    for pair in zip(*found):
        close(*pair)


@pytest.mark.parametrize("kind", ["LGConv", "unnormalised"])
@pytest.mark.parametrize("weights", ["constant", "learnable"])
@pytest.mark.parametrize("how", ["vmap", "make_fx", "checkpoint"])
def test_other_backward_passes(kind, how, weights):
    (ours, theirs), (x, ids, weight) = both(kind, 2, 2), inputs(2000, 2, weights)
    sources = [t for t in (x, weight) if t.requires_grad]
    grads = torch.randn(2, len(x), 2).double()
    call = (lambda *a: checkpoint(ours, *a, use_reentrant=False)) if how == "checkpoint" else ours
    out = call(x, ids, weight)

    def backward(grad):
        return torch.autograd.grad(out, sources, grad, is_grads_batched=how == "vmap")

    if how == "vmap":
        found = [grad[1] for grad in backward(grads)]
    else:
        with torch.no_grad():
            found = (make_fx(backward)(grads[0]) if how == "make_fx" else backward)(grads[1])
    for pair in zip(found, torch.autograd.grad(theirs(x, ids, weight), sources, grads[1])):
        close(*pair)


@pytest.mark.parametrize("edges", [40, 2000])
@pytest.mark.parametrize("weights", ["constant", "learnable"])
def test_later_writes_change_no_gradient_or_raise(edges, weights):
    (ours, theirs), (x, ids, weight) = both("unnormalised", 2, 2), inputs(edges, 2, weights)
    out, wanted = ours(x, ids, weight), theirs(x, ids.clone(), weight.clone())
    ids.fill_(10**9), weight.detach().zero_()
    if weights == "constant":
        same_function(out, wanted, [x])
    else:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            out.sum().backward()


def test_ids_beside_learnable_weights_may_be_written_to():
    (ours, theirs), (x, ids, weight) = both("no loops", 2, 2), inputs(40, 2)
    out, wanted = ours(x, ids, weight), theirs(x, ids.clone(), weight)
    ids.numpy()[0] = 0
    same_function(out, wanted, [x, weight])


def test_one_output_from_a_pair_makes_no_wide_messages():
    layer, weight = gcn_ext.pyg.GCNConv(256, 1, add_self_loops=False), torch.rand(6000)
    ids = torch.stack([torch.randint(3000, (6000,)), torch.randint(10, (6000,))])
    x = torch.randn(3000, 256), torch.randn(10, 1)
    with allocations() as used:
        layer(x, ids, weight.requires_grad_()).sum().backward()
    assert used["largest"] < 4 * 6000 * 256


@pytest.mark.parametrize("weights", ["constant", "learnable"])
def test_bad_ids_and_weights_are_named(weights):
    (ours, _), (x, ids, weight) = both("unnormalised", 1, 1), inputs(40_000, 1, weights)
    for bad in -1, len(x), 2**32:
        with pytest.raises(IndexError, match=f"`edge_index` refers to node {bad}"):
            ours(x, ids.index_fill(1, torch.tensor(777), bad), weight)
    with pytest.raises(ValueError, match="`edge_weight`"):
        ours(x, ids, weight.index_fill(0, torch.tensor(777), torch.nan))


@pytest.mark.parametrize("learnable", [False, True])
@pytest.mark.parametrize("flow", ["source_to_target", "target_to_source"])
@pytest.mark.parametrize("sizes", [(3, 5), (5, 3)], ids=str)
def test_each_of_two_sets_has_its_own_range_of_ids(sizes, flow, learnable):
    layer, x = gcn_ext.pyg.LGConv(normalize=False, flow=flow), [torch.ones(n, 2) for n in sizes]
    ids, weight = torch.tensor(sizes)[:, None] - 1, torch.ones(1, requires_grad=learnable)
    with mock.patch("gcn_ext.operator.bound.prepare", side_effect=AssertionError):
        assert layer(x, ids, weight)[-1].tolist() == [1, 1]
    with pytest.raises(IndexError, match="refers to node 3, but there are 3"):
        layer(x, ids.clamp(min=3), weight)


@pytest.mark.parametrize("weights", [None, "constant"])
def test_many_calls_in_one_step_share_one_copy_of_the_graph(weights):
    (ours, _), (h, ids, weight) = both("LGConv", 2, 2), inputs(40_000, 2, weights)
    with allocations() as used:
        for _ in range(20):
            h = ours(h, ids, weight)
    assert used["kept"] - h.nbytes < 32 * 40_000


@pytest.mark.parametrize("edges", [40, 2000])
def test_a_residual_may_be_added_in_place_beside_learnable_weights(edges):
    (x, ids, weight), found = inputs(edges, 4), []
    for layer in both("LGConv", 4, 4):
        found.append(h := x * 1)
        h += layer(h, ids, weight)
    same_function(*found, [x, weight])


def test_a_subclass_may_compute_add_self_loops():
    class Computed(gcn_ext.pyg.GCNConv):
        add_self_loops = property(lambda self: True, lambda self, value: None)

    layer, theirs, given = Computed(2, 2).double(), pyg.GCNConv(2, 2).double(), inputs(40, 2)
    theirs.load_state_dict(layer.state_dict())
    close(layer(*given), theirs(*given))
