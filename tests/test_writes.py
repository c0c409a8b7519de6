"""A write to an argument or the output, at any point of a step, changes no gradient or raises."""

import pytest
import torch
from adapters import Adapter, close
from hypothesis import given, settings
from hypothesis import strategies as st
from strategies import PATH
from test_device import N, adapters, agree, build, call, cases, drawn

from gcn_ext import Graph

FORMS = ["own", "samples", "held", "beside", "dense", "coo", "csr", "sparse features"]
POINTS = ["after another call", "before the backward pass", "between two backward passes"]


def arguments(adapter, form, x, edges, weight):
    """What a layer is called with, and the caller's tensors that lie behind it."""
    if form == "samples" and x.ndim == 2:
        x, weight = torch.stack([x, -x]), torch.stack([weight, weight.exp()])
        if adapter.name == "dgl":
            x, weight = x.transpose(0, 1), weight.T.unsqueeze(-1).contiguous()
    if form == "per feature":
        weight = weight[:, None] * torch.linspace(1, 2, x.size(-1))
    behind = {"x": x, "edges": edges, "weight": weight}
    if form == "sparse features" and x.ndim == 2:
        x = x.detach().to_sparse_csr()
        behind |= {"x": x.values(), "columns": x.col_indices()}
    if form in ("held", "beside"):
        held, beside = (weight, None) if form == "held" else (None, weight)
        return (x, Graph(edges, held, num_nodes=N), beside), behind
    if form in ("dense", "coo", "csr"):
        A = torch.zeros(N, N).index_put(tuple(edges.flip(0)), weight, accumulate=True)
        if form == "dense":
            return (x, Graph.from_matrix(A), None), {"x": x, "weight": A}
        A = A.detach().to_sparse(layout=getattr(torch, f"sparse_{form}"))
        ids = A.indices() if form == "coo" else A.col_indices()
        behind = {"x": x, "edges": ids, "weight": A.values()}
        return (x, A if adapter.name == "pyg" else Graph.from_matrix(A), None), behind
    return (x, adapter.graph(edges, N), weight), behind


def write(tensor):
    tensor = tensor.detach()
    tensor.mul_(2) if tensor.is_floating_point() else tensor.copy_((tensor + 1) % 4)


def gradients(adapter, name, form, learnable, count, target=None, point=None):
    torch.manual_seed(0)
    variant = {} if form == "per feature" or "Cheb" in name else {"variant": "sum"}
    (layer, x), (edges, weight) = build(adapter, name, **variant), drawn()
    edges, weight = edges[:, :count].clone(), weight[:count].div(8).requires_grad_(learnable)
    inputs, behind = arguments(adapter, form, x * 1, edges, weight * 1)
    sources = [t for t in (x, weight, *layer.parameters()) if t.requires_grad]
    with adapter.context():
        if point == POINTS[0]:
            call(adapter, layer, *inputs).detach().mul_(3)
        out = call(adapter, layer, *inputs)
    if not out.requires_grad:
        return [out]
    seed = torch.randn(out.shape)
    if point == POINTS[2]:
        torch.autograd.grad(out, sources, seed, retain_graph=True, allow_unused=True)
    if target in behind:
        write(behind[target])
    return torch.autograd.grad(out, sources, seed, materialize_grads=True)


def unchanged_or_refused(setting, target, point):
    wanted = gradients(*setting)
    try:
        actual = gradients(*setting, target, point)
    except RuntimeError as error:
        assert "modified by an inplace operation" in str(error)
    else:
        agree(actual, wanted)


@cases("cpu", "auto")
@settings(max_examples=settings().max_examples // 2)
@given(data=st.data())
def test_a_write_to_an_argument(adapter, name, data):
    def one(*options):
        return data.draw(st.sampled_from(options))

    adapter = adapter._replace(route=one("auto", "framework", "per_edge"))
    setting = adapter, name, one(*FORMS), one(False, True), one(100, 400)
    unchanged_or_refused(setting, one("weight", "x", "edges", "columns"), one(*POINTS))


@adapters("cpu", "auto")
@pytest.mark.parametrize("route", ["auto", "framework", "per_edge"])
@pytest.mark.parametrize("point", POINTS)
def test_43_values_that_a_backward_pass_reads_again(adapter, route, point):
    adapter, name = adapter._replace(route=route), {"pyg": "GCNConv", "dgl": "GraphConv"}
    unchanged_or_refused((adapter, name[adapter.name], "sparse features", False, 100), "x", point)
    if adapter.name == "dgl":
        unchanged_or_refused((adapter, "GraphConv", "per feature", False, 100), "weight", point)


@cases("cpu", "auto")
@pytest.mark.parametrize("form", ["own", "samples", "dense", "sparse features"])
def test_49_the_output_may_be_changed_in_place(adapter, name, form):
    # As in the built-in, a ReLU at the very end needs its result.
    options = {"activation": None} if (adapter.name, name) == ("dgl", "ChebConv") else {}
    (layer, x), (edges, weight) = build(adapter, name, **options), drawn()
    sources = [x, weight.requires_grad_(), *layer.parameters()]
    inputs, _ = arguments(adapter, form, x, edges, weight)
    losses = 2 * call(adapter, layer, *inputs), call(adapter, layer, *inputs).mul_(2)
    wanted, actual = (
        torch.autograd.grad(out.sum(), sources, retain_graph=True, materialize_grads=True)
        for out in losses
    )
    agree(actual, wanted)


@pytest.mark.pyg
def test_49_with_one_stack():
    layer, x = Adapter("pyg").module.ARMAConv(1, 2), torch.tensor([[1.0], [2], [4]])
    (wanted,) = torch.autograd.grad(2 * layer(x, PATH).sum(), layer.root_weight)
    layer(x, PATH).mul_(2).sum().backward()
    close(layer.root_weight.grad, wanted, 1e-6)
