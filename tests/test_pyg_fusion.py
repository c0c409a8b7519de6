"""With fused messages, a layer does all that it did without them."""

import copy
import gc
import io
import pickle
import warnings
import weakref
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from hypothesis import given, settings
from hypothesis import strategies as st
from test_read_backs import Tally
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_geometric import EdgeIndex
from torch_geometric.explain.algorithm.utils import clear_masks, set_masks
from torch_geometric.utils import scatter

import gcn_ext
from gcn_ext import measure
from gcn_ext.graph import cache, ids
from gcn_ext.pyg.fusion import costs, hooks, scaled_gather
from gcn_ext.runtime import private

pytestmark = pytest.mark.skipif(not private.CAN_STAND_IN, reason="fused messages need torch 2.3")

N, E, W = 12, 47, 6


@pytest.fixture(autouse=True)
def at_any_size(request):
    """Fuse whatever can be, on the CPU's own kernel."""
    if "real_costs" in request.fixturenames:
        yield
        return
    with mock.patch.multiple(costs, MIN_EDGES=0, reason_not_to_fuse=lambda *_: None):
        yield


@pytest.fixture
def real_costs():
    pass


class Own(pyg.MessagePassing):
    """A layer of one's own, whose message is `rule(layer, x_j, x_i, w)`."""

    def __init__(self, rule=None, **options):
        super().__init__(**options)
        self.rule = rule

    def forward(self, x, edge_index, w):
        return self.propagate(edge_index, x=x, w=w)

    def message(self, x_j, x_i, w):
        return w[:, :1] * x_j if self.rule is None else self.rule(self, x_j, x_i, w)


def drawn(dtype=torch.float64, shape=(N, W), device="cpu"):
    x, w = torch.randn(shape, dtype=dtype), torch.randn(E, 3, dtype=dtype)
    x, w, edges = (t.to(device) for t in (x, w, torch.randint(N, (2, E))))
    return x.requires_grad_(), edges, w.requires_grad_()


def converted(layer):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return gcn_ext.convert(copy.deepcopy(layer))


def step(layer, *args, second=False):
    torch.manual_seed(1)
    out = layer(*args)
    given = [t for arg in args for t in (arg if isinstance(arg, tuple) else [arg])]
    sources = [t for t in (*given, *layer.parameters()) if getattr(t, "requires_grad", False)]
    found, loss = [out], (out * torch.randn(out.shape).to(out)).sum() + out.square().sum() / 16
    for again in [True, False][1 - second :]:
        if loss.requires_grad:
            grads = torch.autograd.grad(loss, sources, create_graph=again, allow_unused=True)
            found += [torch.zeros_like(t) if g is None else g for t, g in zip(sources, grads)]
            loss = sum(g.sin().sum() for g in found[1:])
    return found


def agree(layer, *args, fused=None, tolerance=1e-8, second=False):
    """Hold a converted copy to `layer`, and return what became of its messages."""
    twin = converted(layer)
    with hooks.outcomes() as outcomes:
        actual = step(twin, *args, second=second)
    wanted = step(layer, *args, second=second)
    assert {type(t) for t in actual} == {torch.Tensor}
    torch.testing.assert_close(actual, wanted, rtol=tolerance, atol=tolerance, equal_nan=True)
    found = [reason for reasons in outcomes.values() for reason in reasons]
    if fused is not None:
        assert found
        assert {reason is None for reason in found} == {fused}, found
    return found


class Squared(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * ctx.saved_tensors[0] * grad


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


class Tripled(torch.autograd.Function):
    """It writes through NumPy, as a kernel of one's own would."""

    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        x.detach().numpy()[:] *= 3
        return x

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad


SCRIPTED = torch.jit.CompilationUnit("def wave(x):\n    return torch.sin(x)\n")


def without_grad(m, w):
    with torch.no_grad():
        scale = m.abs().sum(-1, keepdim=True).tanh()
    return m * scale


def detached_product(m, w):
    with torch.no_grad():
        other = m * w[:, :1]
    return m + other


def hooked_later(m, w):
    out = m * w[:, :1]
    m.register_hook(lambda grad: None if grad is None else grad * 2)
    return out


def written_through_view(m, w):
    m = m * 1.0
    m.view(E, 2, 3)[:, 0].mul_(2)
    return m


def written_after_use(m, w):
    m = m * 1.0
    out = m * 2
    m.add_(1)
    return out + m


def written_without_rebinding(m, w):
    m = m * 1.0
    m.mul_(2)
    return Squared.apply(m)


ORDINARY = {
    "times": lambda m, w: m * w[:, :1],
    "factor first": lambda m, w: w[:, 1].view(-1, 1) * m,
    "torch.mul": lambda m, w: torch.mul(w[:, 2:].detach(), m),
    "a number": lambda m, w: 2 * m * -0.5,
    "no dimensions": lambda m, w: m * w.mean(),
    "divided": lambda m, w: m / (1 + w[:, :1].square()) / 3,
    "negated": lambda m, w: -m,
    "a mask": lambda m, w: m * (w[:, :1] > 0),
    "another dtype": lambda m, w: m * w[:, :1].float(),
    "dropped factors": lambda m, w: m * F.dropout(w[:, :1], 0.5),
    "3 heads": lambda m, w: (m.view(-1, 3, 2) * w.unsqueeze(-1)).view(-1, W),
    "2 heads": lambda m, w: (w[:, :2, None] * m.unflatten(-1, (2, 3))).flatten(1),
    "one factor per head": lambda m, w: (m.reshape(E, 3, 2) * w[0, :, None]).reshape(E, -1),
    "a NumPy number": lambda m, w: m / np.sqrt(3),
    "expanded factors": lambda m, w: m * w[:, :1].expand_as(m),
    "idle dropout": lambda m, w: F.dropout(F.dropout(m, 0.0), 0.5, training=False),
    "no change": lambda m, w: m.contiguous().to(m.dtype).type_as(w).flatten(1),
    "its size": lambda m, w: m * m.new_full((len(m), 1), m.size(-1) ** -0.5).to(m),
}
AWKWARD = {
    "relu": lambda m, w: m.relu(),
    "dropout": lambda m, w: F.dropout(m, 0.5),
    "plus": lambda m, w: m + w[:, :1],
    "squared": lambda m, w: m * m,
    "per feature": lambda m, w: m * w.repeat(1, 2),
    "a factor of its own": lambda m, w: m * m.sum(-1, keepdim=True).tanh(),
    "a divisor": lambda m, w: w[:, :1] / (m.square() + 1),
    "floored": lambda m, w: m.div(0.3, rounding_mode="floor") + m,
    "joined": lambda m, w: torch.cat([m, m * w[:, :1]], 1)[:, 3:9],
    "regrouped": lambda m, w: m.reshape(W, E).T.contiguous(),
    "in place": lambda m, w: (m * 1.0).mul_(w[:, :1]),
    "detached": lambda m, w: m.detach() * w[:, :1],
    "through lists": lambda m, w: m + m.new_tensor(m.tolist()),
    "rounded": lambda m, w: m.float().double(),
    "gather": lambda m, w: m.gather(1, torch.zeros(E, W, dtype=torch.long)),
    "a function": lambda m, w: Squared.apply(m).tanh(),
    "reversed": lambda m, w: Reversed.apply(m).clone(),
    "a function in place": lambda m, w: Tripled.apply(m * 1.0),
    "scripted": lambda m, w: SCRIPTED.wave(m),
    "checkpoint": lambda m, w: checkpoint(lambda a, b: a * b, m, w[:, :1], use_reentrant=False),
    "checkpoint of a closure": lambda m, w: checkpoint(
        lambda: (m * w[:, :1]).sin(), use_reentrant=False
    ),
    **{f.__name__: f for f in (without_grad, detached_product, written_through_view)},
    **{f.__name__: f for f in (written_after_use, written_without_rebinding)},
    "hooked later": lambda m, w: hooked_later(m, w) if m.requires_grad else m.sin(),
}
OPERATIONS = ORDINARY | AWKWARD


def chained(names, start="x_j"):
    def rule(layer, x_j, x_i, w):
        m = x_j if start == "x_j" else x_i
        for name in names:
            m = OPERATIONS[name](m, w)
        return m

    return rule


@pytest.mark.parametrize("name", OPERATIONS)
def test_each_operation(name):
    agree(Own(chained([name])), *drawn(), fused=name in ORDINARY, second=True, tolerance=1e-6)


@settings(max_examples=5 * settings().max_examples)
@given(
    names=st.lists(st.sampled_from([*ORDINARY, *OPERATIONS]), max_size=4),
    start=st.sampled_from(["x_j", "x_j", "x_i"]),
    aggr=st.sampled_from(["sum", "sum", "mean", "max", ["sum", "std"]]),
    flow=st.sampled_from(["source_to_target", "target_to_source"]),
    kernel=st.sampled_from(["auto", "framework"]),
    learnable=st.tuples(st.booleans(), st.booleans()),
    seed=st.integers(0, 99),
)
def test_any_message(names, start, aggr, flow, kernel, learnable, seed):
    torch.manual_seed(seed)
    x, edges, w = drawn()
    x, w = x.requires_grad_(learnable[0]), w.requires_grad_(learnable[1])
    fused = True if set(names) <= set(ORDINARY) and aggr in ("sum", "mean") else None
    with gcn_ext.use_kernel(kernel):
        layer = Own(chained(names, start), aggr=aggr, flow=flow)
        agree(layer, x, edges, w, fused=fused, second=True, tolerance=1e-5)


class Heads(Own):
    def message(self, x_j, w):
        return w * x_j


@pytest.mark.parametrize("kernel", ["auto", "framework"])
@pytest.mark.parametrize(
    ("shape", "factor", "node_dim"),
    [
        ((N,), (E,), 0),
        ((N, 1), (E, 1), -2),
        ((2, N, W), (E, 1), -2),
        ((2, N, W), (2, E, 1), -2),
        ((2, 3, N, W), (2, 1, E, 1), -2),
        ((N, 3, 2), (E, 3, 1), 0),
        ((N, 3, 2), (E, 1, 1), 0),
        ((N, 3, 2, 4), (E, 1, 2, 1), 0),
        ((2, N, 3, 2), (2, E, 3, 1), 1),
        ((2, N, 3, 2), (E, 3, 1), 1),
        ((W, N), (E,), -1),
    ],
)
def test_batch_dimensions_and_heads(device, kernel, shape, factor, node_dim):
    x, edges, _ = drawn(shape=shape, device=device)
    w = torch.randn(factor).to(x).requires_grad_()
    with gcn_ext.use_kernel(kernel):
        agree(Heads(node_dim=node_dim, aggr="mean"), x, edges, w, fused=True, second=True)


BUILTINS = {
    "SAGEConv": lambda: pyg.SAGEConv(W, 4),
    "GINConv": lambda: pyg.GINConv(nn.Linear(W, 4), train_eps=True),
    "GraphConv": lambda: pyg.GraphConv(W, 4),
    "GATConv": lambda: pyg.GATConv(W, 4, heads=2, dropout=0.3),
}
each_builtin = pytest.mark.parametrize("make", BUILTINS.values(), ids=BUILTINS)


@each_builtin
@pytest.mark.parametrize("form", ["pair", "EdgeIndex", "transposed"])
def test_pairs_and_forms_of_edge_index(device, make, form):
    x, edges, _ = drawn(device=device)
    layer = make().to(x)
    if form == "pair":
        x, edges[1] = (x, torch.randn(5, W).to(x)), edges[1] % 5
    edges = {
        "EdgeIndex": EdgeIndex(edges, sparse_size=(N, N)),
        "transposed": edges.T.contiguous().T,
    }.get(form, edges)
    agree(layer, x, edges, fused=True, second=True)


@each_builtin
def test_no_tensor_has_a_row_of_features_for_each_edge(make):
    x, edges, _ = drawn()
    layer = make().double()
    for model, wanted in (layer, True), (converted(layer), False):
        with Tally() as tally:
            step(model, x, edges)
        assert (
            any(t.ndim > 1 and len(t) >= E - 8 and t[0].numel() >= W for t in tally.made) == wanted
        )


@pytest.mark.parametrize("name", ["GraphSAGE", "GIN", "GAT"])
@pytest.mark.parametrize("hetero", [False, True])
def test_pygs_models(name, hetero):
    x, edges, _ = drawn()
    options = {"add_self_loops": False, "heads": 2} if name == "GAT" else {}
    model = getattr(pyg, name)(W, 8, 2, 4, dropout=0.2, **options).double()
    if not hetero:
        agree(model, x, edges, fused=True)
        return
    relations = [("a", "to", "b"), ("b", "to", "a")]

    class Whole(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = pyg.to_hetero(model, (["a", "b"], relations))
            self.last = pyg.HeteroConv({key: pyg.SAGEConv(4, 2).double() for key in relations})

        def forward(self, x, edges):
            graphs = dict(zip(relations, [edges, edges.flip(0)]))
            return self.last(self.first({"a": x, "b": x.cos()}, graphs), graphs)["a"]

    agree(Whole(), x, edges, fused=True)


def test_to_hetero_after_convert():
    x, edges, _ = drawn()
    relation = "a", "to", "a"
    model = pyg.to_hetero(converted(pyg.GraphSAGE(W, 4, 2).double()), (["a"], [relation]))
    with hooks.outcomes() as outcomes:
        model({"a": x}, {relation: edges})
    assert list(outcomes.values()) == [[None], [None]]


class Summing(Own):
    def aggregate(self, inputs, index, dim_size):
        return inputs.new_ones(dim_size, W).index_add(0, index, inputs)

    def update(self, out, x):
        return out + Squared.apply(x) + x.size(0)


@pytest.mark.parametrize("ids", [torch.int64, torch.int32])
def test_a_layers_own_aggregate_and_update(ids):
    x, edges, w = drawn()
    agree(Summing(), x, edges.to(ids), w, fused=True, second=True)


class ByKeyword(Own):
    def aggregate(self, inputs, index, dim_size):
        return inputs.new_zeros(dim_size, W).index_add_(dim=0, index=index, source=inputs)


class GatheredFactor(Own):
    def forward(self, x, edges, w):
        return self.propagate(edges, x=x, scale=w[:N, :1])

    def message(self, x_j, scale_i, scale_j):
        return scale_j * x_j / scale_i


class OwnFeatures(Own):
    def message(self, x_i, w):
        return x_i * w[:, :1]


class Nested(Own):
    def __init__(self):
        super().__init__()
        self.inner = pyg.SAGEConv(W, W).double()

    def update(self, out, x, edge_index):
        return torch.cat(namedtuple("Parts", "a b c")(out, x, self.inner(x, edge_index)), 1)


@pytest.mark.parametrize("make", [ByKeyword, GatheredFactor, OwnFeatures, Nested])
@pytest.mark.parametrize("form", [torch.clone, EdgeIndex])
def test_other_ways_to_write_a_layer(make, form):
    x, edges, w = drawn()
    agree(make(), x, form(edges), w, fused=True, second=True)


def test_update_returns_and_keeps_the_callers_own_features():
    class Keeping(Own):
        def update(self, out, x):
            self.x = x
            return out * x.scale, x

    layer, (x, edges, w) = converted(Keeping()), drawn()
    x.scale = 2
    assert layer(x, edges, w)[1] is layer.x is x


@pytest.mark.parametrize("in_dict", [False, True])
def test_a_gradient_reaches_messages_that_the_layer_keeps(in_dict):
    def rule(layer, x_j, x_i, w):
        m = x_j * w[:, :1]
        layer.kept = {"m": m} if in_dict else m
        return m

    layer, (x, edges, w) = converted(Own(rule)), drawn()
    out = layer(x, edges, w)
    (grad,) = torch.autograd.grad(out.square().sum(), layer.kept["m"] if in_dict else layer.kept)
    assert torch.equal(grad, 2 * out[edges[1]])


@pytest.mark.skipif(private._forbid_access is None, reason="this torch cannot forbid it")
@pytest.mark.parametrize("how", ["dlpack", "data"])
def test_reading_the_memory_directly_says_what_to_do(how):
    def read(m):
        if how == "dlpack":
            return torch.from_dlpack(torch.utils.dlpack.to_dlpack(m)) * 1
        (buffer := torch.empty(0, dtype=m.dtype)).data = m
        return buffer * 1

    inputs = [t.detach() for t in drawn()]
    with pytest.raises(RuntimeError, match=r"x_j.clone\(\)"):
        converted(Own(lambda _, x_j, x_i, w: read(x_j)))(*inputs)
    agree(Own(lambda _, x_j, x_i, w: read(x_j.clone())), *inputs)


def test_a_tiny_divisor():
    x, edges, w = drawn(torch.float32)
    x.data[:], w.data[3] = 0, 1e-20
    agree(Own(lambda _, x_j, x_i, w: x_j / w[:, :1]), x, edges, w, tolerance=1e-4)


def test_the_layers_that_convert_leaves_and_subclasses():
    class Mine(pyg.GCNConv):
        pass

    x, edges, _ = drawn()
    for layer in pyg.GCNConv(W, 4, improved=True), Mine(W, 4), pyg.APPNP(2, 0.1, dropout=0.5):
        with pytest.warns(UserWarning, match="in their own class"):
            assert type(gcn_ext.convert(copy.deepcopy(layer))) is type(layer)
        agree(layer.double(), x, edges, fused=True)


def test_a_layer_that_becomes_ours_loses_its_hooks():
    layer = gcn_ext.convert(converted(pyg.GCNConv(W, 4, improved=True)), force=True)
    assert not layer._propagate_forward_pre_hooks


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 0.0])
@pytest.mark.parametrize("where", [0, 2])
@pytest.mark.parametrize("rule", [None, lambda _, x_j, x_i, w: x_j / w[:, :1]])
def test_nan_and_infinity_go_where_they_went(value, where, rule):
    inputs = drawn()
    inputs[where].data[3, 0] = value
    agree(Own(rule), *inputs)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("factor", [torch.float32, None])
def test_half_precision(device, dtype, factor):
    x, edges, w = drawn(dtype, device=device)
    w = w.detach().to(factor or dtype).requires_grad_()
    agree(Own(aggr="mean"), x, edges, w, fused=True, tolerance=0.06)


@each_builtin
def test_autocast(device, make):
    x, edges, _ = drawn(torch.float32, device=device)
    with torch.autocast(device, torch.bfloat16):
        agree(make().to(device), x, edges, fused=True, tolerance=0.2)


@each_builtin
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(make, reentrant):
    x, edges, _ = drawn()
    layer, found = make().double(), []
    for model in converted(layer), layer:
        torch.manual_seed(0)
        checkpoint(model, x, edges, use_reentrant=reentrant).square().sum().backward()
        found.append([x.grad, *[p.grad for p in model.parameters()]])
        x.grad = None
    torch.testing.assert_close(*found)


def test_a_reentrant_checkpoint_inside_message():
    layer = Own(lambda _, x_j, x_i, w: checkpoint(torch.mul, x_j, w[:, :1], use_reentrant=True))
    (x, edges, w), found = drawn(), []
    for model in converted(layer), layer:
        model(x, edges, w).square().sum().backward()
        found.append([x.grad, w.grad])
        x.grad = w.grad = None
    torch.testing.assert_close(*found)


def test_the_input_may_be_written_to_after_the_call():
    class Residual(Own):
        def forward(self, x, edges, w):
            h = x.clone()
            h += self.propagate(edges, x=h, w=w)
            return h

    agree(Residual(), *drawn(), fused=True)


def test_a_write_inside_message_does_not_reach_what_was_gathered_or_scaled():
    class Writing(Own):
        def forward(self, x, edges, w):
            self.h, self.edges = x.clone(), edges.clone()
            return self.propagate(self.edges, x=self.h, w=w.clone())

        def message(self, x_j, w):
            out = x_j * w[:, :1]
            self.h.zero_(), w.zero_(), self.edges[0].zero_()
            return out

    agree(Writing(), *[t.detach() for t in drawn()], fused=True)


class Returning(Own):
    def aggregate(self, inputs):
        return inputs


def test_messages_that_are_returned_are_plain_tensors():
    assert agree(Returning(), *drawn(), second=True) == ["it returns or keeps its messages"]


@pytest.mark.parametrize("as_attribute", [True, False])
def test_messages_that_are_kept_have_their_values(as_attribute):
    kept = []

    def rule(layer, x_j, x_i, w):
        setattr(layer, "last", x_j) if as_attribute else kept.append(x_j)
        return x_j

    layer, (x, edges, w) = converted(Own(rule)), drawn()
    layer(h := x.clone(), edges, w)
    last = layer.last if as_attribute else kept[0]
    assert type(last) is torch.Tensor
    h.zero_()
    assert torch.equal(torch.from_dlpack(torch.to_dlpack(last.detach())), x[edges[0]])
    (grad,) = torch.autograd.grad(last.sum(), x)
    assert torch.equal(grad[:, 0], edges[0].bincount(minlength=N).double())


@pytest.mark.parametrize("name", ["SAGEConv", "GraphConv"])  # they keep `x_j`, or `w * x_j`
@pytest.mark.parametrize("generated", [True, False])
def test_messages_that_a_closure_keeps_are_real_when_the_call_ends(name, generated):
    layer, (x, edges, w), kept = converted(getattr(pyg, name)(W, W).double()), drawn(), []
    if not generated:
        layer.propagate = pyg.MessagePassing.propagate.__get__(layer)
    weights = [w[:, 0]] * (name == "GraphConv")
    with hooks.outcomes() as outcomes:
        layer(x, edges, *weights)
        layer.message = lambda *args, own=layer.message, **kwargs: (
            kept.append(own(*args, **kwargs)) or kept[0]
        )
        layer(x, edges, *weights)
    assert outcomes[layer] == [None, "it returns or keeps its messages"]
    assert type(kept[0]) is torch.Tensor
    assert torch.equal(kept[0], x[edges[0]] * (w[:, :1] if weights else 1))


def test_retain_grad_inside_message():
    def rule(layer, x_j, x_i, w):
        x_j.retain_grad()
        layer.last = x_j
        return x_j * w[:, :1]

    layer, (x, edges, w) = converted(Own(rule)), drawn()
    layer(x, edges, w).sum().backward()
    assert torch.equal(layer.last.grad, w[:, :1].expand(E, W))


@pytest.mark.parametrize("row", [0, 1])
@pytest.mark.parametrize("bad", [-1, N])
@pytest.mark.parametrize("make", [Own, Heads])
def test_a_bad_node_id_raises_the_layers_own_error(make, row, bad):
    x, edges, w = drawn()
    edges[row, 5], layer, errors = bad, make(), []
    for model in layer, converted(layer):
        with pytest.raises((IndexError, ValueError, RuntimeError)) as caught:
            model(x, edges, w[:, :1])
        errors.append((caught.type, str(caught.value)))
    assert errors[0] == errors[1]


@pytest.mark.parametrize(
    "rule", [lambda m, w: m * w, lambda m, w: m.view(E, 5, -1), lambda m, w: m * "text"]
)
def test_a_mistake_in_message_raises_the_layers_own_error(rule):
    layer, errors = Own(lambda _, x_j, x_i, w: rule(x_j, w)), []
    for model in layer, converted(layer):
        with pytest.raises((RuntimeError, TypeError)) as caught:
            model(*drawn())
        errors.append((caught.type, str(caught.value)))
    assert errors[0] == errors[1]


@each_builtin
@pytest.mark.parametrize("nodes", [0, N])
def test_an_empty_graph(make, nodes):
    x = torch.randn(nodes, W, dtype=torch.float64, requires_grad=True)
    agree(make().double(), x, torch.zeros(2, 0, dtype=torch.long))


def test_a_write_to_the_graph_is_seen():
    layer, (x, edges, w) = Own(), drawn()
    twin = converted(layer)
    for row in 0, 1, 0:
        torch.testing.assert_close(twin(x, edges, w), layer(x, edges, w))
        edges.numpy()[row, :9] = 3 + row


def test_a_graph_that_a_layer_rebuilds_is_not_copied_at_each_call():
    layer, (x, edges, _) = pyg.GATConv(W, 4).double(), drawn()
    twin = converted(layer)
    with mock.patch.object(scaled_gather, "copy", wraps=ids.copy) as copies:
        for _ in range(5):
            twin(x, edges)
    assert copies.call_count == 2
    for other in x, torch.cat([x, x]):
        torch.testing.assert_close(twin(other, edges.flip(0)), layer(other, edges.flip(0)))


def test_the_same_ids_among_more_nodes():
    layer, (x, edges, w) = Own(), drawn()
    twin = converted(layer)
    for h in x, x, x, torch.cat([x, x]):
        torch.testing.assert_close(twin(h, edges.clone(), w), layer(h, edges, w))


@each_builtin
def test_it_holds_neither_a_layer_nor_its_graph(make):
    gcn_ext.clear_cache()
    layer, (x, edges, _) = converted(make().double()), drawn()
    gc.collect()
    gc.disable()
    try:
        for _ in range(3):
            layer(x, edges).sum().backward()
        reference = weakref.ref(layer)
        del layer, edges
        assert reference() is None
        assert not cache._entries
    finally:
        gc.enable()


@each_builtin
def test_copies_pickles_and_revert(make):
    layer, (x, edges, _) = make().double().eval(), drawn()
    twin, file = converted(layer), io.BytesIO()
    assert list(twin.state_dict()) == list(layer.state_dict())
    torch.save(twin, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for other in copy.copy(twin), copy.deepcopy(twin), loaded, gcn_ext.convert(twin):
        with hooks.outcomes() as outcomes:
            torch.testing.assert_close(other(x, edges), layer(x, edges))
        assert outcomes == {other: [None]}
    assert b"gcn_ext" not in pickle.dumps(gcn_ext.revert(loaded))


@each_builtin
@pytest.mark.parametrize(
    "how", ["script", "trace", "compile", "export", "vmap", "jvp", "inference"]
)
def test_torchs_other_modes(make, how):
    layer, (x, edges, _) = make().double().eval(), drawn()
    x, other = x.detach(), edges.flip(0)

    def run(model):
        if how == "inference":
            with torch.inference_mode():
                return model(x.clone(), other.clone())
        return {
            "script": lambda: torch.jit.script(model)(x, other),
            "trace": lambda: torch.jit.trace(model, (x, edges), check_trace=False)(x, other),
            "compile": lambda: torch.compile(model, backend="eager", fullgraph=True)(x, other),
            "export": lambda: torch.export.export(model, (x, edges)).module()(x, other),
            "vmap": lambda: torch.vmap(lambda h: model(h, other))(x[None]),
            "jvp": lambda: torch.func.jvp(lambda h: model(h, other), (x,), (x,))[1],
        }[how]()

    torch.compiler.reset()
    try:
        wanted = run(layer)
    except Exception:
        pytest.skip("the built-in cannot do this either")
    torch.testing.assert_close(run(converted(layer)), wanted)


def test_hooks_and_explainers_see_the_real_messages():
    layer, (x, edges, _), seen = converted(pyg.SAGEConv(W, 4).double()), drawn(), []
    with layer.register_message_forward_hook(lambda *call: seen.append(type(call[2]))):
        wanted = layer(x, edges)
    assert seen == [torch.Tensor]
    set_masks(layer, mask := torch.ones(E, dtype=torch.float64, requires_grad=True), edges, False)
    assert torch.autograd.grad(layer(x, edges).sum(), mask)[0].any()
    clear_masks(layer)
    with hooks.outcomes() as outcomes:
        torch.testing.assert_close(layer(x, edges), wanted)
    assert outcomes == {layer: [None]}


def test_threads_share_a_layer():
    layer, calls = Own(), [drawn() for _ in range(4)] * 10
    twin = converted(layer)

    def run(model, x, edges, w):
        return torch.autograd.grad(model(x, edges, w).square().sum(), [x, w])

    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(lambda call: run(twin, *call), calls))
    torch.testing.assert_close(actual, [run(layer, *call) for call in calls])


def test_distributed_data_parallel(tmp_path):
    model, (x, edges, _) = pyg.GAT(W, 4, 2, heads=2).double(), drawn()
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/group", world_size=1, rank=0)
    try:
        twin = nn.parallel.DistributedDataParallel(converted(model), find_unused_parameters=True)
        with hooks.outcomes() as outcomes:
            for each in model, twin, model, twin:
                each(x, edges).square().sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    assert list(outcomes.values()) == [[None, None]] * 2
    torch.testing.assert_close(*[[p.grad for p in m.parameters()] for m in (model, twin)])


def large(nodes=2000, edges=60_000, width=64):
    return torch.randn(nodes, width, requires_grad=True), torch.randint(nodes, (2, edges))


@pytest.mark.parametrize(
    ("sizes", "reason"),
    [
        ((2000, 60_000, 64), None),
        ((20, 60, 64), "small"),
        ((2000, 6000, 16), "small"),
        ((60_000, 30_000, 64), "low degree"),
        ((2000, 60_000, 2), "few features"),
    ],
)
def test_it_fuses_only_where_that_pays(real_costs, sizes, reason):
    (found,) = agree(pyg.SimpleConv(), *large(*sizes), tolerance=1e-3)
    assert found is None if reason is None else reason in found


def test_a_step_takes_a_fraction_of_the_memory(real_costs):
    model, (x, edges) = pyg.GraphSAGE(64, 64, 2), large(edges=120_000)
    before, after = (
        measure.peak_bytes(lambda m=m: m(x, edges).sum().backward(), x.device)
        for m in (model, converted(model))
    )
    assert after < before / 3


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.gcn, self.sage = pyg.GCNConv(64, 64), pyg.SAGEConv(64, 8)
        self.highest, self.edge = (
            pyg.SAGEConv(8, 8, aggr="max"),
            pyg.EdgeConv(nn.Linear(16, 8), "sum"),
        )
        self.tiny, self.idle = pyg.SimpleConv(), pyg.SimpleConv()

    def forward(self, x, edges):
        x = self.highest(self.sage(self.gcn(x, edges), edges), edges)
        return self.tiny(self.edge(x, edges), edges[:, :9])


def test_compare_names_what_was_fused_and_why_the_rest_was_not(real_costs):
    model = Mixed()
    with mock.patch.object(measure, "once", lambda *_: 1e-3):
        report = gcn_ext.compare(model, *large())
    assert (report.layers, report.fused) == (("gcn", "sage"), ("sage",))
    words = {"highest": "maximum", "edge": "not a scaled", "tiny": "small", "idle": "not called"}
    assert list(report.unchanged) == list(words)
    for name, reason in report.unchanged.items():
        assert words[name] in reason
    assert "highest: it takes a maximum" in str(report)
    assert report.max_abs_diff < 1e-4
    assert not model.sage._propagate_forward_pre_hooks


@pytest.mark.parametrize("method", ["propagate", "_index_select"])
def test_a_pyg_that_goes_another_way_runs_as_before_and_compare_says_so(method):
    def propagate(self, edges, x, w):
        return scatter(self.message(x[edges[0]], None, w), edges[1], 0, len(x))

    methods = {"propagate": propagate, "_index_select": lambda self, x, index: x[index]}
    report = gcn_ext.compare(type("Later", (Own,), {method: methods[method]})(), *drawn())
    assert (report.layers, report.share, report.max_abs_diff) == ((), 0, 0)
    assert "PyG" in report.unchanged[""]


def test_a_torch_without_wrapper_subclasses_runs_as_before():
    with mock.patch.multiple(private, make_wrapper=None, CAN_STAND_IN=False):
        (reason,) = agree(Own(), *drawn())
    assert "release of PyG or torch" in reason


def test_a_layer_that_was_stored_whole_still_has_fused_messages():
    file = Path(__file__).parent / "checkpoints" / "whole" / "0.3.0-pyg.pt"
    layer, x, _ = torch.load(file, weights_only=False)["fused SAGEConv"]
    with gcn_ext.use_kernel("framework"), hooks.outcomes() as found:
        layer(x, torch.tensor([[0, 1], [1, 2]]))
    assert found == {layer: [None]}
