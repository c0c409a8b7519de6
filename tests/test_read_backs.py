"""What a step would ask of a GPU, seen by running the GPU's route on the CPU."""

import contextlib
import contextvars
import copy
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import xxhash
from adapters import Adapter, close, same_function
from test_device import E, N, adapters, agree, build, call, cases, drawn, step
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import gcn_ext
from gcn_ext import Graph, measure
from gcn_ext.graph.shard import Plan, Shard
from gcn_ext.kernels.sparse import csr
from gcn_ext.kernels.sparse.backend import Positions
from gcn_ext.runtime.autocast import autocast_dtype
from gcn_ext.runtime.mode import find_mode

# Their result is a Python value, or has a size that depends on the data. The last is
# `torch.tensor`, whose copy to a GPU waits too.
WAITS = {"_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "bincount"}
WAITS |= {"_unique", "_unique2", "unique_dim", "unique_consecutive", "_coalesce", "_to_sparse"}
WAITS |= {"_to_sparse_csr", "_to_sparse_csc", "lift_fresh"}
PRODUCTS = {"mm", "addmm", "bmm", "baddbmm"}
MODELS = "GCN", "ChebNet", "ChebNetII", "GraphClassifier"
SUMS = {"index_add", "scatter_add", "sparse_sampled_addmm"}

each_adapter = adapters("cpu", "gpu")
each_fixed_layer = cases("cpu", "gpu", without=["GraphClassifier"])


class Tally(TorchDispatchMode):
    """Records operators, and those that would make the host wait. DGL's own kernels are unseen."""

    def __init__(self):
        super().__init__()
        self.operators, self.waits, self.made = [], [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name, kwargs = op.overloadpacket.__name__, kwargs or {}
        if op.namespace == "gcn_ext":  # look inside
            with self:
                return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)
        masks = args[1] if name in ("index", "index_put", "index_put_", "_index_put_impl_") else []
        if (
            name in WAITS
            or any(mask is not None and mask.dtype == torch.bool for mask in masks)
            or (name == "repeat_interleave" and kwargs.get("output_size") is None)
        ):
            self.waits.append(name)
        out = op(*args, **kwargs)
        if not op.is_view:
            inputs = [t for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor)]
            self.operators.append((name, inputs))
            if not op._schema.is_mutable and name != "_unsafe_view":
                outputs = [t for t in tree_leaves(out) if isinstance(t, Tensor)]
                self.made += [t for t in outputs if t.layout == torch.strided]
        return out

    @contextlib.contextmanager
    def counting(self):
        """Also count the ways to the host that are no operator on the CPU."""

        def counted(owner, name):
            def spy(*args, plain=getattr(owner, name), **kwargs):  # noqa: B008
                self.waits.append(name)
                return plain(*args, **kwargs)

            return mock.patch.object(owner, name, spy)

        with counted(Tensor, "tolist"), counted(Tensor, "numpy"), counted(Tensor, "cpu"):
            with counted(xxhash, "xxh3_128_digest"), self:
                yield self

    @property
    def fused(self):
        """Whether no [edges, features] tensor was made."""
        return not any(t.ndim > 1 and t.size(-2) > E / 2 and t.size(-1) > 1 for t in self.made)


def tally(function, *args, **kwargs):
    with Tally().counting() as found:
        function(*args, **kwargs)
    return found


def capture(function, *args, **kwargs):
    """Call it as under CUDA graph capture, where waiting is an error and nothing is computed.

    Returns the tally, and the results as a replay would give them.
    """
    found = Tally()
    try:
        with mock.patch("gcn_ext.runtime.mode.is_capturing", lambda _: True), found.counting():
            results = function(*args, **kwargs)
    finally:
        assert not found.waits
    results = copy.deepcopy(results)
    for t in found.made:
        t.data.fill_(torch.nan if t.is_floating_point() else 0)
    return found, results


@pytest.fixture(autouse=True)
def gpu_route(request, monkeypatch):
    """Outside `TestSmallGraphs`, the threshold is moved so that every graph counts as large."""
    if request.cls is None:
        monkeypatch.setattr("gcn_ext.runtime.mode.GPU_FUSES_FROM", 0)
    with gcn_ext.use_kernel("gpu"):
        yield


def test_the_tally_sees_each_way_to_wait():
    t = torch.tensor([1, 0, 2])
    ways = [t[0].item, t.tolist, t.nonzero, t.unique, t.bincount, t.cpu, t.numpy]
    ways = [lambda way=way: getattr(way.__self__, way.__name__)() for way in ways]
    ways += [lambda: bool(t[0]), lambda: t.equal(t), lambda: t[t > 0], lambda: torch.tensor([1])]
    for way in [*ways, lambda: t.repeat_interleave(t)]:
        assert len(tally(way).waits) == 1
    assert not tally(lambda: t.repeat_interleave(t, output_size=3)[t]).waits


def counts(adapter, name, weights, builtin=False):
    """The tallies of a step on a fresh graph, and of the next one."""
    (layer, x), (edges, weight) = build(adapter, name), drawn()
    weight = weight.requires_grad_(weights == "learnable") if weights else None
    if builtin:
        gcn_ext.revert(layer)
    options = (
        {"lambda_max": [2.0]} if builtin and (adapter.name, name) == ("dgl", "ChebConv") else {}
    )
    if options:
        weight = None  # DGL's takes none
    graph = adapter.graph(edges, N)
    return [tally(step, adapter, layer, x, graph, weight, **options) for _ in range(2)]


@each_adapter
@pytest.mark.parametrize("weights", [None, "constant", "learnable"])
@pytest.mark.parametrize("kind", ["GCN", "Chebyshev"])
def test_a_frameworks_own_graph_waits_no_more_than_with_the_builtin(adapter, kind, weights):
    name = "ChebConv" if kind != "GCN" else "GCNConv" if adapter.name == "pyg" else "GraphConv"
    fresh, warm = counts(adapter, name, weights)
    assert len(fresh.waits) <= len(counts(adapter, name, weights, builtin=True)[0].waits)
    assert len(fresh.waits) == 1 + (name == "GraphConv")  # which looks for unreached nodes
    assert len(warm.waits) == 1
    assert fresh.fused
    assert warm.fused


@each_fixed_layer
def test_a_held_graph_never_waits_and_is_captured_fused(adapter, name):
    (layer, x), (edges, weight) = build(adapter, name), drawn()
    for graph in Graph(edges, num_nodes=N), Graph(edges, weight, num_nodes=N):
        wanted = step(adapter, layer, x, graph)
        warm = tally(step, adapter, layer, x, graph)
        captured, results = capture(step, adapter, layer, x, graph)
        assert not warm.waits
        assert warm.fused
        assert captured.fused
        agree([*results, *step(adapter, layer, x, graph)], wanted * 2)


@each_adapter
def test_dropping_edges_of_a_held_graph_never_waits(adapter):
    name, option = ("APPNP", "dropout") if adapter.name == "pyg" else ("APPNPConv", "edge_drop")
    (layer, x), graph = build(adapter, name, variant="sym", **{option: 0.5}), Graph(*drawn())
    step(adapter, layer, x, graph)
    assert not tally(step, adapter, layer, x, graph).waits
    capture(step, adapter, layer, x, graph)


@pytest.mark.parametrize("coefficients", [[1.0, 0.5, 0.2], torch.tensor([1.0, 0.5, 0.2])])
def test_a_held_operator_never_waits_and_is_captured_fused(coefficients):
    M, x = Graph(*drawn()).operator(), torch.randn(N, 4, requires_grad=True)

    def filtered():
        return torch.autograd.grad(gcn_ext.polynomial(M, M @ x, coefficients).square().sum(), x)

    wanted = filtered()
    assert not tally(filtered).waits
    captured, results = capture(filtered)
    assert captured.fused
    agree(results, wanted)


@each_adapter
def test_learnable_weights_on_a_held_graph_wait_once(adapter):
    (edges, weight), (layer, x) = drawn(), build(adapter, "ChebConv")
    graph = Graph(edges, weight.requires_grad_())
    assert len(tally(step, adapter, layer, x, graph).waits) == 1
    step(adapter, layer, x, graph, lambda_max="exact")
    waits = tally(step, adapter, layer, x, graph, lambda_max="exact").waits
    assert waits == ["equal", "_local_scalar_dense"]  # λ is remembered, so no tensor is sent


@pytest.mark.skipif(torch.__version__ < "2.11", reason="only eager use is tested on old torch")
@each_adapter
def test_a_compiled_step_on_a_held_graph_is_fused_and_never_waits(adapter):
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    (layer, x), graph, tallies = build(adapter, "ChebConv"), Graph(*drawn()), []

    def compiler(module, _):
        def run(*args):
            with Tally().counting() as found:
                tallies.append(found)
                return module(*args)

        return make_boxed_func(run)

    wanted = step(adapter, layer, x, graph)
    torch.compiler.reset()
    layer.compile(backend=aot_autograd(fw_compiler=compiler), fullgraph=True)
    for _ in range(2):
        agree(step(adapter, layer, x, graph), wanted)
    assert len(tallies) == 4
    for found in tallies[2:]:  # the second step's two passes
        assert not found.waits
        assert found.fused
        assert any(t.layout == torch.sparse_csr for _, inputs in found.operators for t in inputs)


@each_adapter
@pytest.mark.parametrize("form", ["own", "held", "dense", "beside", "sparse x", "learnable λ"])
def test_a_first_call_can_be_captured_and_stores_nothing(adapter, form):
    (layer, x), (edges, weight) = build(adapter, "ChebConv", variant="laplacian"), drawn()
    x = x.detach().relu().to_sparse() if form == "sparse x" else x
    options = {"lambda_max": torch.tensor(9.0, requires_grad=True)} if "λ" in form else {}

    def inputs():
        if form == "dense":
            return [Graph.from_matrix(Graph(edges, weight).operator("sum").to_dense())]
        if form == "own":
            return [adapter.graph(edges.clone(), N), weight]
        if form == "beside":
            return [Graph(edges.clone()), weight.clone().requires_grad_()]
        return [Graph(edges[:, edges[0] != edges[1]])]

    wanted, given = step(adapter, layer, x, *inputs(), **options), inputs()
    agree(capture(step, adapter, layer, x, *given, **options)[1], wanted)
    agree(step(adapter, layer, x, *given, **options), wanted)


def test_capturing_a_held_operator_in_a_new_dtype_stores_nothing():
    M, x = Graph(*drawn()).operator(), torch.randn(N, 4, dtype=torch.float64)
    wanted = M.to_dense().double() @ x
    close(capture(M.matmul, x)[1], wanted, 1e-6)
    close(M @ x, wanted, 1e-6)


UNCAPTURABLE = {
    "exact λ": ("ChebConv", {"lambda_max": "exact"}),
    "a list of λ": ("ChebConv", {"lambda_max": [2.0, 3.0]}),
    "coarsening": ("GraphClassifier", {}),
    "counting graphs": ("GraphClassifier", {"pool_levels": 0}),
}


@each_adapter
@pytest.mark.parametrize("what", UNCAPTURABLE)
def test_what_cannot_be_captured_is_our_error(adapter, what):
    name, options = UNCAPTURABLE[what]
    layer, x = build(adapter, name, **options)
    batch = torch.zeros(N, dtype=torch.long) if what in ("counting graphs", "a list of λ") else None
    with pytest.raises(ValueError, match="cannot be captured in a CUDA graph"):
        capture(step, adapter, layer, x, Graph(*drawn(), batch=batch))


@pytest.mark.pyg
@pytest.mark.parametrize("what", ["a hook", "dropout of uncoalesced features"])
def test_a_rarer_call_is_captured_without_waiting_or_is_our_error(what):
    from gcn_ext.pyg import GCN

    model, x, graph = GCN(4, 4, 1, input_dropout=0.5), torch.randn(N, 4), Graph(*drawn())
    if what == "a hook":
        model.convs[0].register_message_forward_hook(lambda *_: None)
    else:
        x = torch.sparse_coo_tensor([[0, 0], [1, 1]], [1.0, 2.0], (N, 4), check_invariants=True)
    model(x, graph)
    try:
        capture(lambda: model(x, graph).detach())
    except ValueError as error:
        assert "cannot be captured in a CUDA graph" in str(error)


@pytest.mark.pyg
@pytest.mark.parametrize("variant", [None, "sym", "laplacian_sym"])
def test_the_route_of_mps_asks_for_nothing_that_mps_refuses(variant):
    from gcn_ext.pyg import GCNConv

    edges, weight = drawn()
    graph = Graph(edges, weight.requires_grad_())
    with Tally().counting() as found, gcn_ext.use_kernel("per_edge"):
        GCNConv(4, 4, variant=variant)(torch.randn(N, 4), graph).sum().backward()
    assert torch.float64 not in {t.dtype for t in found.made}
    sources = {inputs[-1].dtype for name, inputs in found.operators if name == "index_add"}
    assert torch.int64 not in sources


# GCNII's weight must meet a sum, which may lie outside float16's range. The others have no weight.
@cases("cpu", "gpu", ["GCN2Conv", "ChebIIConv", "APPNP", "APPNPConv", "LGConv"])
def test_float16_autocast_multiplies_in_float16_and_sums_in_float32(adapter, name):
    (layer, x), graph = build(adapter, name), Graph(*drawn())
    wanted = call(adapter, layer, x, graph)
    with Tally().counting() as found:
        with torch.autocast("cpu", torch.float16):
            out = call(adapter, layer, x, graph)
        out.sum().backward()
    dense, sums = set(), set()
    for operator, inputs in found.operators:
        if operator in PRODUCTS | SUMS:
            is_sum = operator in SUMS or any(t.layout != torch.strided for t in inputs)
            (sums if is_sum else dense).update(t.dtype for t in inputs if t.is_floating_point())
    assert dense == {torch.float16}
    assert torch.float16 not in sums
    close(out, wanted, 1e-2)


@pytest.mark.dgl
def test_dgls_kernels_get_float32_under_autocast(monkeypatch):
    import dgl

    from gcn_ext.dgl import GraphConv

    def spy(name, plain):
        """On CUDA, each casts its inputs whenever autocast is on, in a backward pass too."""

        def kernel(*args):
            dtypes = [t.dtype for t in args if isinstance(t, Tensor)]
            seen.add((name, *dtypes, (torch.ones(1, 1) @ torch.ones(1, 1)).dtype))
            return plain(*args)

        monkeypatch.setattr(dgl.ops, name, kernel)

    seen, (edges, weight) = set(), drawn()
    for name in "gspmm", "gsddmm":
        spy(name, getattr(dgl.ops, name))
    with torch.autocast("cpu", torch.float16):
        out = GraphConv(4, 4)(Graph(edges, weight.requires_grad_()), torch.randn(N, 4))
        out.sum().backward()
    assert seen == {(name, *[torch.float32] * 3) for name in ("gspmm", "gsddmm")}
    assert weight.grad.dtype == torch.float32


@each_adapter
@pytest.mark.parametrize("held", [False, True])
def test_a_gpu_goes_per_edge_in_deterministic_mode(request, adapter, held):
    (layer, x), (edges, weight) = build(adapter, "ChebConv"), drawn()
    graph = Graph(edges, num_nodes=N) if held else adapter.graph(edges, N)
    call = adapter, layer, x, graph, weight
    with gcn_ext.use_kernel("gpu"):
        wanted = step(*call)
        assert tally(step, *call).fused
        request.getfixturevalue("deterministic")
        assert not tally(step, *call).fused
        agree(step(*call), wanted)
    with gcn_ext.use_kernel("framework"):
        assert tally(step, *call).fused


def test_an_operator_goes_per_edge_there_too(deterministic):
    M, x = Graph(*drawn()).operator(), torch.randn(N, 4, requires_grad=True)
    for kernel in "gpu", "auto":
        with gcn_ext.use_kernel(kernel):
            assert tally(lambda: (M @ x).sum().backward()).fused == (kernel == "auto")


@each_adapter
def test_what_was_summed_in_any_order_is_not_reused_in_deterministic_mode(request, adapter):
    (layer, x), graph = build(adapter, "ChebConv"), Graph(*drawn())
    step(adapter, layer, x, graph)
    request.getfixturevalue("deterministic")
    first, second = (
        [name for name, _ in tally(step, adapter, layer, x, graph).operators] for _ in "ab"
    )
    assert "pow" in first
    assert "pow" not in second


def test_an_operator_from_before_deterministic_mode_sums_its_degrees_again(request):
    M, x = Graph(*drawn()).operator(), torch.randn(N, 4)
    wanted = M @ x
    request.getfixturevalue("deterministic")
    assert "pow" in [name for name, _ in tally(M.matmul, x).operators]
    close(M @ x, wanted, 1e-6)


@pytest.mark.parametrize("samples", [(), (2,)])
def test_deterministic_mode_makes_a_large_graphs_messages_in_pieces(
    samples, deterministic, monkeypatch
):
    monkeypatch.setattr("gcn_ext.operator.routes._PIECE", 300)
    M = Graph(drawn()[0], torch.rand(*samples, E)).operator("rw")
    x = torch.randn(*samples, N, 4, requires_grad=True)
    for each in M, M.T:
        same_function(each @ x, each.to_dense() @ x, [x], 1e-5)
        assert tally(lambda each=each: (each @ x).sum().backward()).fused


@each_adapter
def test_weights_per_sample_on_a_held_graph_are_captured_fused(adapter):
    (layer, _), (edges, weight) = build(adapter, "ChebConv"), drawn()
    graph = Graph(edges, torch.stack([weight, weight.flip(0)]), num_nodes=N)
    x = torch.randn((2, N, 4) if adapter.name == "pyg" else (N, 2, 4), requires_grad=True)
    wanted = step(adapter, layer, x, graph)
    captured, results = capture(step, adapter, layer, x, graph)
    assert captured.fused
    agree(results, wanted)


@pytest.mark.dgl
@pytest.mark.parametrize(
    ("name", "variant"), [("GraphConv", None), ("GraphConv", "sym"), ("ChebConv", None)]
)
def test_dgls_kernel_gets_no_weights_on_an_unweighted_graph(name, variant):
    import dgl

    adapter = Adapter("dgl")
    (layer, x), (edges, weight) = build(adapter, name, variant=variant), drawn()
    for given, operation in (None, "copy_lhs"), (weight, "mul"):
        with mock.patch.object(dgl.ops, "gspmm", wraps=dgl.ops.gspmm) as gspmm:
            step(adapter, layer, x, adapter.graph(edges, N), given)
        assert [made.args[1] for made in gspmm.call_args_list] == [operation] * (
            4 if name == "ChebConv" else 2
        )


@pytest.mark.pyg
def test_a_product_takes_one_buffer_and_a_layout_under_34_bytes_per_entry():
    ids, x = torch.randint(2000, (2, 100_000)), torch.randn(2000, 256)
    positions = Positions(*ids.int(), (2000, 2000), 2000, False)
    assert measure.peak_bytes(lambda: csr.CsrLayout(positions), x.device) < 34 * 102_000
    layer, graph = gcn_ext.pyg.LGConv(), Graph(ids)
    layer(x, graph)
    assert measure.peak_bytes(lambda: layer(x, graph), x.device) < 1.5 * x.nbytes


@pytest.mark.pyg
def test_a_sampled_graphs_degrees_and_large_dense_products_are_chosen_as_on_a_gpu():
    layer, edges = gcn_ext.pyg.GCNConv(512, 512, variant="sym"), drawn()[0]
    x, degree = torch.randn(1024, 512), torch.full((1024,), 100.0)
    with mock.patch("gcn_ext.kernels.dense.large.linear", side_effect=AssertionError):
        assert tally(layer, x, edges, degree=degree).waits == ["equal", "_local_scalar_dense"]


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older torch does not pass the context on")
def test_the_thread_of_a_gpus_backward_pass_sees_the_choice_of_kernel():
    x, found = torch.ones(1, requires_grad=True), []
    ask = lambda: find_mode(torch.device("meta")).forced  # noqa: E731
    x.register_hook(lambda _: found.append(contextvars.Context().run(ask)))
    with gcn_ext.use_kernel("framework"):
        x.sum().backward()
    x.sum().backward()
    assert found == [True, False]


@pytest.mark.skipif(torch.__version__ < "2.4", reason="older torch does not ask by device")
def test_a_torch_without_autocast_on_mps_is_not_asked_if_it_is_on():
    on_mps = SimpleNamespace(is_cpu=False, is_cuda=False, is_meta=False, device=torch.device("mps"))
    with mock.patch.object(torch.amp, "is_autocast_available", return_value=False):
        with mock.patch.object(torch, "is_autocast_enabled", side_effect=RuntimeError):
            assert autocast_dtype(on_mps) is None


class TestSmallGraphs:
    @cases("cpu", "gpu", [*MODELS, "ChebIIConv", "TemporalChebConv"])
    @pytest.mark.parametrize("weights", [None, "constant", "learnable"])
    def test_one_that_is_not_held_is_not_sorted_and_waits_no_more(self, adapter, name, weights):
        ours, theirs = counts(adapter, name, weights), counts(adapter, name, weights, builtin=True)
        for found, builtin in zip(ours, theirs):
            assert len(found.waits) <= len(builtin.waits)
            assert "sort" not in [operator for operator, _ in found.operators]
            assert not found.fused

    @each_adapter
    def test_without_normalisation_nothing_waits(self, adapter):
        options = {"norm": "none", "allow_zero_in_degree": True}
        name, options = (
            ("GraphConv", options) if adapter.name == "dgl" else ("GCNConv", {"normalize": False})
        )
        (layer, x), (edges, weight) = build(adapter, name, **options), drawn()
        assert not tally(step, adapter, layer, x, adapter.graph(edges, N), weight).waits

    @pytest.mark.pyg
    @pytest.mark.parametrize("normalize", [False, True])
    def test_cached_waits_only_to_spare_normalising_again(self, normalize):
        adapter = Adapter("pyg")
        (layer, x), edges = build(adapter, "GCNConv", cached=True, normalize=normalize), drawn()[0]
        step(adapter, layer, x, edges)
        assert len(tally(step, adapter, layer, x, edges).waits) == normalize

    @pytest.mark.pyg
    @pytest.mark.parametrize("flow", ["source_to_target", "target_to_source"])
    @pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
    @pytest.mark.parametrize(
        ("options", "weighted"),
        [
            ({}, False),
            ({}, True),
            ({"normalize": False}, False),
            ({"normalize": False}, True),
            ({"add_self_loops": False}, True),
        ],
        ids=str,
    )
    def test_the_usual_call_takes_the_shortcut(self, device, options, weighted, dtype, flow):
        theirs = gcn_ext.revert(gcn_ext.pyg.GCNConv(4, 4, flow=flow, **options).to(device))
        ours = gcn_ext.convert(copy.deepcopy(theirs))
        edges, weight = (t.to(device) for t in drawn())
        edges, weight = edges.to(dtype), weight.requires_grad_() if weighted else None
        x = torch.randn(N, 4, device=device, requires_grad=True)
        with mock.patch("gcn_ext.operator.bound.prepare", side_effect=AssertionError):
            with torch.inference_mode():  # what this call keeps must serve the training steps
                ours(x, edges, weight)
            for shift in 1, 2:  # writes that torch does not notice
                edges.data[0, :20] = (edges[1, :20] + shift) % N
                wanted = theirs(x, edges.long(), weight)
                same_function(ours(x, edges, weight), wanted, [x, weight], 1e-4)

    @pytest.mark.pyg
    @pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
    def test_constant_weights_are_kept_until_they_or_the_loops_change(self, device, dtype):
        theirs = gcn_ext.revert(gcn_ext.pyg.GCNConv(4, 4).to(device))
        ours, (edges, weight) = gcn_ext.convert(copy.deepcopy(theirs)), drawn(device)
        x, weight = torch.randn(N, 4, device=device, requires_grad=True), weight.to(dtype)
        for index, value in ((0, N), 1), ((0, N), 0), (N, 7.0), (N, -0.01):
            (weight if index == N else edges).data[index] = value  # edge N ends at node 0
            same_function(ours(x, edges, weight), theirs(x, edges, weight.float()), [x], 1e-4)
            if value >= 0:
                again = tally(ours, x, edges, weight)
                assert len(again.waits) == 1
                assert "pow" not in dict(again.operators)

    @pytest.mark.pyg
    @pytest.mark.parametrize("learnable", [False, True])
    def test_bad_ids_and_weights_are_our_errors(self, device, learnable):
        layer, x = gcn_ext.pyg.GCNConv(4, 4).to(device), torch.randn(N, 4, device=device)
        edges, weight = drawn(device)
        with pytest.raises(IndexError, match=f"node {N}"):
            layer(x, edges + 1, weight.requires_grad_(learnable))
        with pytest.raises(ValueError, match="edge_weight"):
            layer(x, edges, weight / 0)

    @pytest.mark.pyg
    def test_without_self_loops_their_weights_are_not_looked_for(self):
        layer, x, (edges, weight) = gcn_ext.pyg.GCNConv(4, 4), torch.randn(N, 4), drawn()
        assert "scatter_reduce" in dict(tally(layer, x, edges, weight).operators)
        edges[0, N] = 1
        assert "scatter_reduce" not in dict(tally(layer, x, edges, weight).operators)

    @pytest.mark.pyg
    @pytest.mark.parametrize("name", ["SGConv", "ChebConv", "MixHopConv"])
    def test_a_hook_that_makes_the_messages_wide_does_not_make_them_large(self, name, monkeypatch):
        monkeypatch.setattr("gcn_ext.runtime.mode.GPU_FUSES_FROM", 10 * E)
        layer = getattr(gcn_ext.pyg, name)(20, 1, [0, 1] if name == "MixHopConv" else 2)
        for lin in getattr(layer, "lins", None) or [layer.lin]:
            lin.register_forward_hook(lambda *_: None)
        assert tally(layer, torch.randn(N, 20), drawn()[0]).fused

    @each_adapter
    @pytest.mark.parametrize("weights", ["constant", "learnable"])
    @pytest.mark.parametrize("kind", ["GCN", "D - A"])
    def test_a_second_step_waits_once(self, adapter, kind, weights):
        options = {"normalization": None} if adapter.name == "pyg" else {"variant": "laplacian"}
        gcn = "GCNConv" if adapter.name == "pyg" else "GraphConv"
        layer, x = build(adapter, gcn) if kind == "GCN" else build(adapter, "ChebConv", **options)
        edges, weight = drawn()
        given = adapter.graph(edges, N), weight.requires_grad_(weights == "learnable")
        step(adapter, layer, x, *given)
        assert len(tally(step, adapter, layer, x, *given).waits) == 1

    @pytest.mark.skipif(torch.__version__ < "2.8", reason="it cannot tell a checkpoint's call")
    @pytest.mark.pyg
    @pytest.mark.parametrize("learnable", [False, True])
    @pytest.mark.parametrize(("share", "unsorted_steps"), [(2, 7), (8, 31), (9, 40)])
    def test_one_that_keeps_coming_is_sorted_unless_it_is_tiny(
        self, device, learnable, share, unsorted_steps, monkeypatch
    ):
        monkeypatch.setattr("gcn_ext.runtime.mode.GPU_FUSES_FROM", share * E * 4)
        adapter = Adapter("pyg", device)
        (layer, x), (edges, weight) = build(adapter, "GCNConv"), drawn(device)
        given = adapter, layer, x, edges, weight.requires_grad_(learnable)
        wanted, fused = step(*given), []
        for _ in range(39):
            fused.append(tally(step, *given).fused)
        assert fused == [i >= unsorted_steps for i in range(1, 40)]
        agree(step(*given), wanted)

    @pytest.mark.pyg
    def test_a_checkpoints_two_runs_take_one_route_however_often_it_has_come(self, monkeypatch):
        monkeypatch.setattr("gcn_ext.runtime.mode.GPU_FUSES_FROM", 2 * E * 4)
        for earlier in range(10):
            (layer, x), edges = build(Adapter("pyg"), "GCNConv"), drawn()[0]
            for _ in range(earlier + 1):
                wanted = layer(x, edges)
            same_function(checkpoint(layer, x, edges, use_reentrant=False), wanted, [x], 1e-4)

    @pytest.mark.skipif(torch.__version__ < "2.3", reason="no float16 autocast on the CPU")
    @pytest.mark.pyg
    @pytest.mark.parametrize("normalize", [False, True])
    def test_under_float16_autocast_it_applies_the_weight_first_and_sums_in_place(self, normalize):
        layer = gcn_ext.pyg.GCNConv(4, 8, normalize=normalize)
        with mock.patch("gcn_ext.operator.bound.prepare", side_effect=AssertionError):
            with torch.autocast("cpu", torch.float16):
                found = dict(tally(layer, torch.randn(N, 4), drawn()[0]).operators)
        assert {t.dtype for t in found["mm"]} == {torch.float16}
        assert found["scatter_add_"][-1].dtype == torch.float32
        assert "scatter_add" not in found

    @pytest.mark.pyg
    def test_a_hook_adds_no_wait_for_a_second_reading(self):
        layer, given = gcn_ext.pyg.GCNConv(4, 4), (torch.randn(N, 4), drawn()[0])
        layer.register_message_forward_hook(lambda *_: None)
        layer(*given)
        assert len(tally(layer, *given).waits) == 1

    @pytest.mark.pyg
    def test_a_bad_id_is_our_error_if_a_wait_is_free_and_otherwise_torchs(self):
        x, edges = torch.randn(3, 2), torch.tensor([[0, 1], [1, -1]])
        with pytest.raises(IndexError, match="refers to node -1"):
            gcn_ext.pyg.GCNConv(2, 2)(x, edges)
        with pytest.raises(RuntimeError, match="out of bounds"):
            gcn_ext.pyg.GCNConv(2, 2, normalize=False)(x, edges)

    @pytest.mark.dgl
    @pytest.mark.parametrize("name", ["GraphConv", "SGConv", "TAGConv", "GCN2Conv", "APPNPConv"])
    def test_weights_are_checked_where_dgl_waits_too(self, name):
        adapter = Adapter("dgl")
        (layer, x), (edges, weight) = build(adapter, name), drawn()
        with pytest.raises(ValueError, match="edge_weight"):
            call(adapter, layer, x, adapter.graph(edges, N), weight * torch.nan)

    @pytest.mark.pyg
    @pytest.mark.parametrize("dtype", [torch.long, torch.int16])
    def test_the_size_is_that_of_the_narrow_side(self, dtype, monkeypatch):
        monkeypatch.setattr("gcn_ext.runtime.mode.GPU_FUSES_FROM", 10 * E)
        layer = gcn_ext.pyg.GCNConv(100, 4, normalize=False)
        assert not tally(layer, torch.randn(N, 100), drawn()[0].to(dtype)).waits

    @each_adapter
    def test_beside_a_fused_builtin_we_fuse_sooner(self, adapter, monkeypatch):
        monkeypatch.setattr("gcn_ext.runtime.mode.GPU_FUSES_FROM", 10 * E)
        (layer, x), edges = build(adapter, "TAGConv"), drawn()[0]
        graph = adapter.graph(edges, N)
        assert tally(step, adapter, layer, x, graph).fused == (adapter.name == "dgl")
        if adapter.name == "pyg":
            matrix = torch.sparse_coo_tensor(edges, torch.ones(E), check_invariants=True)
            assert tally(step, adapter, layer, x, matrix).fused

    @pytest.mark.dgl
    def test_nodes_without_in_edges_are_still_refused(self):
        adapter = Adapter("dgl")
        graph = adapter.graph(torch.tensor([[0], [1]]), 2)
        with pytest.raises(ValueError, match="without in-edges"):
            gcn_ext.dgl.GraphConv(2, 2, norm="none")(graph, torch.randn(2, 2))

    @each_adapter
    def test_a_held_one_is_fused_but_holding_it_does_not_change_other_calls(self, adapter):
        (layer, x), edges = build(adapter, "ChebConv"), drawn()[0]
        own = adapter.graph(edges, N)
        held = Graph(edges, num_nodes=N) if adapter.name == "pyg" else Graph.from_dgl(own)
        assert tally(step, adapter, layer, x, held).fused
        assert not tally(step, adapter, layer, x, own).fused


@pytest.mark.parametrize(
    ("backends", "device"), [("cpu:gloo,cuda:nccl", "cpu"), ("cuda:nccl", "meta")]
)
def test_ranks_agree_on_the_cpu_if_their_group_can(backends, device):
    ids = torch.zeros(0, dtype=torch.int32, device="meta")
    shard = Shard(ids, ids, 0, Plan(ids, [0], [0], None))
    with mock.patch("torch.distributed.get_backend_config", return_value=backends):
        with mock.patch("torch.distributed.all_reduce", side_effect=InterruptedError) as reduce:
            with pytest.raises(InterruptedError):
                shard.barrier()
    assert reduce.call_args.args[0].device.type == device
