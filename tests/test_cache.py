"""The cache must never change an answer, and must not grow."""

import contextlib
import copy
import gc
import io
import pickle
import pkgutil
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from adapters import Adapter, close, expected, same_function
from conftest import DEVICES, INSTALLED
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule
from strategies import LAPLACIANS, VARIANTS, random_graph

import gcn_ext
from gcn_ext import Graph, reference
from gcn_ext.core import eigen, normalise
from gcn_ext.graph import cache
from gcn_ext.operator import assemble

NAMES = [name for name in INSTALLED if INSTALLED[name]]
WRITES = {
    "in place": lambda t, i, v: t.detach()[i].fill_(v),
    ".data": lambda t, i, v: t.data[i].fill_(v),
    "NumPy": lambda t, i, v: t.detach().numpy().put(i, v) if t.is_cpu else t.data[i].fill_(v),
    "DLPack": lambda t, i, v: torch.from_dlpack(t.detach())[i].fill_(v),
}
MODES = [torch.enable_grad, torch.no_grad, torch.inference_mode]


class Day(RuleBasedStateMachine):
    """A user who calls layers, and changes everything else between calls."""

    slots, writes = st.integers(0, 1), st.sampled_from(list(WRITES))

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.adapters = [Adapter(name, DEVICES[-1] if name == "pyg" else "cpu") for name in NAMES]
        self.layers = {
            a: [a.gcn(2, 3, variant="sym"), a.cheb(2, 1, 3, variant="laplacian")]
            for a in self.adapters
        }
        self.graphs = [{}, {}]
        self.held = {}
        for slot in 0, 1:
            self.drop_graph(slot)
            self.hold(slot, torch.enable_grad, "sym")

    def ends(self, adapter, slot):
        graph = self.graphs[slot][adapter][0]
        return tuple(graph) if adapter.name == "pyg" else graph.edges()

    def check(self, slot, route="auto", mode=torch.enable_grad, weighted=True):
        for adapter in self.adapters:
            graph, weight = self.graphs[slot][adapter]
            weight = weight if weighted else None
            for layer in self.layers[adapter]:
                dtype = next(layer.parameters()).dtype
                x = torch.randn(6, 2, dtype=dtype, requires_grad=True)
                with mode():
                    out = adapter._replace(route=route).call(
                        layer, x.to(adapter.device), graph, weight
                    )
                edges = torch.stack(self.ends(adapter, slot)).cpu()
                wanted = expected(layer, x, edges, None if weight is None else weight.cpu())
                exact = getattr(layer, "lambda_max", None) == "exact"
                tolerance = 1e-9 if dtype == torch.float64 and not exact else 1e-4
                if mode is torch.enable_grad:
                    same_function(out, wanted, [x] if exact else [x, weight], tolerance)
                else:
                    close(out, wanted, tolerance)

    @rule(slot=slots, mode=st.sampled_from(MODES), variant=st.sampled_from(VARIANTS))
    def hold(self, slot, mode, variant):
        """Keep a `Graph` and an operator, with what each of them stands for."""
        for adapter, (own, weight) in self.graphs[slot].items():
            with mode():
                pyg = adapter.name == "pyg"
                graph = Graph(own, weight, num_nodes=6) if pyg else Graph.from_dgl(own, weight)
                M = graph.operator(variant)
            edges = torch.stack(self.ends(adapter, slot)).cpu()
            dense = reference.matrix(edges, weight.detach().cpu(), num_nodes=6, variant=variant)
            weight = weight if weight.requires_grad else weight.clone()
            self.held[slot, adapter] = graph, edges, weight, M, dense

    @rule(
        slot=slots,
        route=st.sampled_from(["auto", "framework", "per_edge"]),
        mode=st.sampled_from(MODES),
        which=slots,
    )
    def call_on_held(self, slot, route, mode, which):
        for adapter in self.adapters:
            graph, edges, weight, M, dense = self.held[slot, adapter]
            layer = self.layers[adapter][which]
            x = torch.randn(6, 2, dtype=next(layer.parameters()).dtype, requires_grad=True)
            with mode(), gcn_ext.use_kernel(route):
                out = adapter._replace(route=route).call(layer, M @ x.to(adapter.device), graph)
            wanted = expected(layer, dense @ x.double(), edges, weight.cpu())
            if mode is torch.enable_grad:
                same_function(out, wanted, [x], 1e-4)
            else:
                close(out, wanted, 1e-4)

    @invariant()
    def nothing_reaches_what_is_held_but_learnable_weights(self):
        for graph, edges, weight, M, dense in self.held.values():
            close(M.to_dense(), dense)
            wanted = reference.adjacency(edges, weight.cpu(), num_nodes=6)
            close(graph.operator("sum").to_dense(), wanted)

    @rule()
    def clear_cache(self):
        gcn_ext.clear_cache()

    @rule(
        slot=slots,
        route=st.sampled_from(["auto", "framework", "per_edge"]),
        mode=st.sampled_from(MODES),
        weighted=st.booleans(),
    )
    def call(self, slot, route, mode, weighted):
        self.check(slot, route, mode, weighted)

    @rule(
        slot=slots,
        how=writes,
        end=slots,
        edge=st.integers(0, 9),
        node=st.integers(0, 5),
        route=st.sampled_from(["auto", "framework"]),
    )
    def rewire(self, slot, how, end, edge, node, route):
        self.check(slot, route)
        for adapter in self.adapters:
            WRITES[how](self.ends(adapter, slot)[end], edge, node)
        self.check(slot, route)

    @rule(
        slot=slots, how=writes, edge=st.integers(0, 9), route=st.sampled_from(["auto", "framework"])
    )
    def reweigh(self, slot, how, edge, route):
        self.check(slot, route)
        for _, weight in self.graphs[slot].values():
            WRITES[how](weight, edge, 0.5 + torch.rand(1).item())
        self.check(slot, route)

    @rule(slot=slots)
    def swap_storage(self, slot):
        for adapter, (graph, weight) in self.graphs[slot].items():
            weight.data = weight.data.flip(0)
            if adapter.name == "pyg":
                graph.set_(graph.flip(0))
            else:
                source = graph.edges()[0][:1].clone()
                graph.remove_edges([0])
                graph.add_edges(source, [5])

    @rule(slot=slots, learnable=st.booleans())
    def learn_weights(self, slot, learnable):
        for _, weight in self.graphs[slot].values():
            weight.requires_grad_(learnable)

    @rule(slot=slots)
    def drop_graph(self, slot):
        n, edges, weight = random_graph(6, 10)
        for a in self.adapters:
            self.graphs[slot][a] = a.graph(edges.clone(), n), weight.to(a.device, copy=True)

    @rule(
        gcn=st.sampled_from(VARIANTS),
        cheb=st.sampled_from(LAPLACIANS),
        lambda_max=st.sampled_from([None, 3.0, 9.0, "exact"]),
    )
    def set_options(self, gcn, cheb, lambda_max):
        for first, second in self.layers.values():
            first.variant, second.variant, second.lambda_max = gcn, cheb, lambda_max

    @rule(slot=slots, dtype=st.sampled_from([torch.float32, torch.float64]))
    def cast(self, slot, dtype):
        for layers in self.layers.values():
            layers[slot].to(dtype)

    @rule(how=st.sampled_from([copy.deepcopy, lambda layers: pickle.loads(pickle.dumps(layers))]))
    def copy_layers(self, how):
        self.layers = {adapter: how(layers) for adapter, layers in self.layers.items()}


TestDay = Day.TestCase
TestDay.settings = settings(stateful_step_count=20)


def spy(name, module=assemble):
    return mock.patch.object(module, name, wraps=getattr(module, name))


@contextlib.contextmanager
def preparations():
    """A spy on the normalising of a graph, by the general way or the shortcut for small ones."""
    with spy("with_loops", normalise) as found:
        yield found


@contextlib.contextmanager
def allocations():
    """The bytes that the block leaves allocated, and the largest tensor that it makes."""
    found = {}
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        tracemalloc.start()  # NumPy's arrays, which torch does not see
        try:
            yield found
            found["kept"] = tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()
    events = [e.nbytes() for e in profile.kineto_results.events() if e.name() == "[memory]"]
    found.update(kept=found["kept"] + sum(events), largest=max(events))


def placed(adapter, n=12, edges=40):
    """Features, graph and weights, on the adapter's device."""
    graph = random_graph(n, edges)
    x = torch.randn(n, 2, dtype=torch.float64, device=adapter.device, requires_grad=True)
    return x, adapter.graph(graph.edge_index, n), graph.weight.to(adapter.device)


def test_layers_share_one_prepared_graph(fused):
    inputs, model = placed(fused), fused.ready(fused.module.GCN(2, 2, 3))
    with preparations() as assemble:
        for _ in range(2):
            fused.call(model, *inputs).sum().backward()
        assert assemble.call_count == 1
        fused.call(fused.cheb(2, 2, 2, variant="laplacian_sym"), *inputs)
        assert assemble.call_count == 2


@pytest.mark.parametrize("learnable", [False, True])
@pytest.mark.parametrize("route", ["auto", "hooked"])
def test_exact_lambda_is_computed_once_per_graph(adapter, learnable, route):
    adapter = adapter._replace(route=route)
    x, graph, weight = placed(adapter)
    model = adapter.ready(adapter.module.ChebNet(2, 2, 3, lambda_max="exact"))
    with spy("_components", eigen) as solve:
        for _ in range(2):
            adapter.call(model, x, graph, weight.requires_grad_(learnable)).sum().backward()
    assert solve.call_count == 1


@pytest.mark.parametrize("edge", [0, 4321, -1])
def test_one_changed_number_among_many_is_noticed(fused, edge):
    x, graph, weight = placed(fused, 50, 10_000)
    layer, ends = fused.gcn(2, 2, variant="sum"), graph if fused.name == "pyg" else graph.edges()
    for tensor in weight, *ends:
        fused.call(layer, x, graph, weight)
        tensor.data[edge] = (tensor[edge] + 1) % 50
        wanted = expected(layer, x.cpu(), torch.stack(tuple(ends)).cpu(), weight.cpu())
        close(fused.call(layer, x, graph, weight), wanted)


@pytest.mark.pyg
def test_one_tensor_read_in_both_flows_and_at_two_sizes():
    edges = random_graph().edge_index
    for n, flow in (12, "source_to_target"), (12, "target_to_source"), (13, "source_to_target"):
        layer, x = Adapter("pyg").gcn(2, 2, variant="rw", flow=flow), torch.randn(n, 2).double()
        close(layer(x, edges), expected(layer, x, edges if flow[0] == "s" else edges.flip(0)))


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("lambda_max", [None, "exact"])
def test_training_after_a_first_call_in_inference_mode(fused, grad, lambda_max):
    n, edges, weight = random_graph()
    edges[:, 0] = 0  # a loop, so that the edges are split
    layer = fused.cheb(2, 2, 3, variant="laplacian", lambda_max=lambda_max)
    x, graph = torch.randn(n, 2, dtype=torch.float64, requires_grad=True), fused.graph(edges, n)
    for learnable in False, True:
        weight = weight.to(fused.device, copy=True).requires_grad_(learnable)
        with torch.inference_mode(), torch.set_grad_enabled(grad):
            fused.call(layer, x.to(fused.device), graph, weight)
        for later in fused, fused._replace(route="per_edge"):
            out = later.call(layer, x.to(fused.device), graph, weight)
            same_function(out, expected(layer, x, edges, weight.cpu()), [x, weight], 1e-6)


def test_learnable_weights_on_a_graph_whose_batch_changes(fused):
    layer, x = fused.cheb(2, 2, 3), torch.randn(5, 2, device=fused.device).double()
    graph = fused.graph(torch.tensor([[0, 1], [1, 0]]), 5)
    weight = torch.ones(2, device=fused.device, requires_grad=True)

    def call(sizes, values):
        sizes, options = torch.tensor(sizes, device=fused.device), {}
        if fused.name == "dgl":
            graph.set_batch_num_nodes(sizes)
        else:
            options["batch"] = torch.repeat_interleave(sizes)
        return fused.call(layer, x, graph, weight, lambda_max=torch.tensor(values), **options)

    close(call([2, 2, 1], [2.0, 3, 3]), call([2, 3], [2.0, 3]))
    call([2, 2, 1], [2.0, 3, 3])
    with pytest.raises(ValueError, match="2 entries"):
        call([2, 2, 1], [2.0, 3])


@pytest.mark.parametrize("busy", ["compiling", "forward mode"])
def test_what_another_thread_is_doing_changes_no_answer(adapter, busy):
    layer, graph = (
        adapter.cheb(2, 2, 3, variant="laplacian_sym", lambda_max="exact"),
        random_graph(),
    )
    x, done = graph.features(2), []

    def work():
        close(adapter(layer, x, *graph[1:]), expected(layer, x, *graph[1:]), 1e-6)
        with pytest.raises(ValueError, match="negative degree"):
            adapter(layer, x, graph.edge_index, -graph.weight)

    def meanwhile(result, *_):
        with ThreadPoolExecutor(1) as pool:
            done.append(pool.submit(work).exception())
        return result

    if busy == "forward mode":
        with torch.autograd.forward_ad.dual_level():
            meanwhile(None)
    elif torch.__version__ < "2.7":
        pytest.skip("only eager use is promised on old torch")
    else:
        torch.compile(lambda t: t.sin(), backend=meanwhile)(torch.ones(1))
    assert done == [None]


def test_changes_to_lambda_batch_and_degree_are_noticed(fused):
    x, graph, _ = placed(fused)
    edges = (graph if fused.name == "pyg" else torch.stack(graph.edges())).cpu()
    cheb, gcn = fused.cheb(2, 2, 3, variant="laplacian"), fused.gcn(2, 2, variant="sym")
    value, degree = torch.ones(1, device=fused.device), torch.full((12,), 9.0, device=fused.device)
    for number in 5.0, 7.0:
        value.data[0] = degree.data[3] = number
        close(
            fused.call(cheb, x, graph, lambda_max=value),
            expected(cheb, x.cpu(), edges, None, number),
        )
        uncached = fused._replace(route="per_edge").call(gcn, x, graph, degree=degree)
        close(fused.call(gcn, x, graph, degree=degree), uncached)

    x, edges = torch.randn(4, 2).double(), torch.tensor([[0, 1], [1, 0]])
    graph, batch = fused.graph(edges, 4), torch.zeros(4, dtype=torch.long, device=fused.device)
    for first in 2, 3:
        batch.data.copy_(torch.arange(4) >= first)
        if fused.name == "dgl":
            graph.set_batch_num_nodes(batch.bincount())
        options = {"batch": batch} if fused.name == "pyg" else {}
        out = fused.call(cheb, x.to(fused.device), graph, lambda_max=[3.0, 5.0], **options)
        close(out[first:], expected(cheb, x[first:], edges[:, :0], None, 5.0))
        close(out[:first], expected(cheb, x[:first], edges, None, 3.0))


def test_changes_to_sparse_features_are_noticed(adapter):
    graph, layer = random_graph(), adapter.gcn(3, 2, variant="sym")
    x = torch.eye(12, 3, dtype=torch.float64, device=adapter.device).to_sparse_csr()
    for change in (
        lambda: None,
        lambda: x.values().data.mul_(2),
        lambda: x.col_indices().data.zero_(),
    ):
        change()
        close(
            adapter(layer, x, graph.edge_index),
            expected(layer, x.to_dense().cpu(), graph.edge_index),
        )


def test_backward_uses_the_graph_of_its_forward(fused):
    (n, edges, weight), layer = random_graph(), fused.gcn(2, 2, variant="sum")
    x = torch.randn(n, 2, dtype=torch.float64, requires_grad=True)
    wanted, out = expected(layer, x, edges.clone(), weight.clone()), fused(layer, x, edges, weight)
    edges.zero_(), weight.zero_()
    fused(layer, x, edges, weight)
    same_function(out, wanted, [x])


@pytest.mark.parametrize("dropped", ["weight", "graph", "held"])
def test_what_is_dropped_is_let_go_without_the_garbage_collector(fused, dropped):
    fused, (n, edges, weight) = fused._replace(device="cpu"), random_graph(500, 50_000)
    layer, x = fused.cheb(2, 2, 3), torch.randn(n, 2, dtype=torch.float64, requires_grad=True)
    lasting = fused.graph(edges, n)

    def step():
        graph = lasting if dropped == "weight" else fused.graph(edges.clone(), n)
        graph = Graph(edges.clone()) if dropped == "held" else graph
        for each in weight.clone(), weight.clone().requires_grad_():
            torch.autograd.grad(fused.call(layer, x, graph, each).sum(), x)

    step()
    gc.disable()
    try:
        with allocations() as used:
            step()
            if (fused.name, dropped) == ("dgl", "graph"):
                gc.collect(0)  # a DGL graph refers to itself
    finally:
        gc.enable()
    assert used["kept"] < 50_000


@pytest.mark.parametrize("loops", [False, True])
@pytest.mark.parametrize("kind", ["gcn", "sym", "cheb"])
@pytest.mark.parametrize("n", [2000, 5000])  # the first takes the shortcut for small graphs
def test_one_unweighted_matrix_takes_under_32_bytes_per_edge(adapter, kind, loops, n):
    adapter, edges = adapter._replace(device="cpu"), random_graph(n, 10 * n).edge_index
    edges[0] = (edges[1] + torch.randint(1, n, (10 * n,))) % n
    if loops:
        edges[0, :n] = edges[1, :n]
    options = {"variant": "sym"} if kind == "sym" else {}
    layer = adapter.cheb(2, 2, 3) if kind == "cheb" else adapter.gcn(2, 2, **options)
    x, graph = torch.randn(n, 2, requires_grad=True), adapter.graph(edges, n)
    with allocations() as used:
        for _ in range(2):
            torch.autograd.grad(adapter.call(layer.float(), x, graph).sum(), x)
    assert 8 < used["kept"] / (10 * n) < 32


@pytest.mark.parametrize("variant", ["sum", "sym"])
@pytest.mark.parametrize(  # the first takes the shortcut for small graphs
    ("n", "dtype"), [(2000, torch.float32), (5000, torch.float32), (5000, torch.float64)]
)
def test_a_graph_takes_under_90_bytes_per_edge_whatever_weights_it_meets(
    adapter, variant, dtype, n
):
    adapter, (_, edges, weight) = adapter._replace(device="cpu"), random_graph(n, 10 * n)
    layer, graph = adapter.gcn(2, 2, torch.float32, variant=variant), adapter.graph(edges, n)
    x, weights = torch.randn(n, 2, requires_grad=True), [weight.to(dtype) + i for i in range(8)]
    with allocations() as used:
        for weight in None, weights.pop().requires_grad_(), *weights:
            torch.autograd.grad(adapter.call(layer, x, graph, weight).sum(), x)
    assert 8 < used["kept"] / (10 * n) < 90


@pytest.mark.dgl
@pytest.mark.parametrize("formats", [["csr", "csc"], ["csr"], ["csc"]], ids="+".join)
def test_a_dgl_graph_without_an_edge_list_is_prepared_once_and_again_after_a_write(formats):
    adapter, (n, edges, weight) = Adapter("dgl"), random_graph(1000, 500_000)
    layer, x = adapter.gcn(2, 2, variant="sum"), torch.randn(n, 2).double()
    graph = adapter.graph(edges, n).formats(formats)
    for _ in range(2):
        layer(graph, x, edge_weight=weight)
        with allocations() as used:
            out = layer(graph, x, edge_weight=weight)
        assert used["largest"] < 500_000
        close(out, expected(layer, x, edges, weight))
        created = graph.formats()["created"][0]
        _, ids, order = graph.adj_tensors(created)
        ids[7] = edges[int(created == "csr"), order[7]] = (ids[7] + 1) % n


def test_two_sets_of_weights_in_turn_are_each_prepared_once(adapter):
    adapter = adapter._replace(device="cpu")
    x, graph, weight = placed(adapter, 500, 5000)
    layer = adapter.gcn(2, 2, torch.float32, variant="sym")
    with preparations() as assemble:
        for each in [weight.float(), weight.float() + 1] * 2:
            adapter.call(layer, x.float(), graph, each).sum().backward()
    assert assemble.call_count == 2


def test_a_surplus_that_threads_have_left_goes_at_once():
    assert cache.keep_newest(kept := dict.fromkeys("abcde"), 2)
    assert list(kept) == ["d", "e"]
    assert not cache.keep_newest(kept, 2)


def test_a_batch_does_not_push_out_the_weights_of_its_graph():
    n, edges, weight = random_graph(5000, 100_000)
    batch, weight = torch.zeros(n, dtype=torch.long), weight.float()
    with preparations() as prepared:
        for _ in range(3):
            gcn_ext.Graph(edges, weight, num_nodes=n).operator()
            gcn_ext.Graph(edges, batch=batch)
    assert prepared.call_count == 1


def test_188_small_graphs_in_turn_are_each_prepared_once(adapter):
    layer, kept = adapter.gcn(2, 2), [placed(adapter, 10 + i % 19)[:2] for i in range(188)]
    with preparations() as assemble:
        for inputs in kept * 2:
            adapter.call(layer, *inputs)
    assert assemble.call_count == 188


@pytest.mark.dgl
@pytest.mark.parametrize("formats", [["coo", "csr", "csc"], ["csc"]], ids="+".join)
def test_104_relations_are_each_prepared_once(formats):
    import dgl

    ends = {("a", f"r{i}", "ab"[i % 2]): tuple(random_graph().edge_index) for i in range(104)}
    graph, x = dgl.heterograph(ends, {"a": 12, "b": 12}), {k: torch.randn(12, 2) for k in "ab"}
    model = dgl.nn.HeteroGraphConv({name: dgl.nn.GraphConv(2, 2) for name in graph.etypes})
    wanted, model, graph = model(graph, x), gcn_ext.convert(model), graph.formats(formats)
    with preparations() as assemble:
        for _ in range(2):
            torch.testing.assert_close(model(graph, x), wanted, rtol=0, atol=1e-4)
    assert assemble.call_count == 104


@pytest.mark.parametrize("batched", [False, True])
def test_making_a_graph_again_costs_only_the_content_check(batched):
    n, edges, weight = random_graph(200, 10_000)
    x, batch = torch.randn(n, 2).double(), torch.zeros(n, dtype=torch.long) if batched else None
    for _ in range(2):
        with allocations() as used:
            Graph(edges, weight, batch=batch).scaled_laplacian("laplacian") @ x
    assert used["largest"] < 10_000


def test_a_held_graph_hashes_nothing_and_outlives_the_cache(adapter):
    (n, edges, weight), model = random_graph(), adapter.ready(adapter.module.ChebNet(2, 2, 2))
    graph = Graph(edges, weight, batch=torch.zeros(n, dtype=torch.long)).to(adapter.device)
    x = torch.randn(n, 2, device=adapter.device).double()
    with preparations() as assemble, spy("digest", cache) as digest:
        for _ in range(2):
            adapter.call(model, graph.operator() @ x, graph).sum().backward()
            gcn_ext.clear_cache()
    assert (assemble.call_count, digest.call_count) == (2, 0)


def test_the_cache_is_bounded_in_bytes(adapter, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 4_000_000)
    adapter = adapter._replace(device="cpu")
    layer, kept = adapter.gcn(2, 2), [placed(adapter, 200, 5000)[:2] for _ in range(80)]
    with allocations() as used:
        for inputs in kept:
            adapter.call(layer, *inputs)
    assert 2_000_000 < used["kept"] < 5_000_000  # all of them would take 11 MB


def test_42_what_is_kept_for_each_node_counts_too(monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 8_000_000)
    x, kept = torch.randn(10_000, 1), [torch.randint(10_000, (2, 10)) for _ in range(200)]
    with allocations() as used:
        for edges in kept:
            Graph(edges, num_nodes=10_000).operator() @ x
    assert 4_000_000 < used["kept"] < 10_000_000  # all of them would take 60 MB


def test_ten_thousand_fresh_graphs_leave_memory_flat(adapter):
    import psutil

    layer, x = adapter.gcn(2, 2, variant="sym"), torch.randn(200, 2).double().to(adapter.device)
    used = []
    for count in 500, 10_000:
        for _ in range(count):
            adapter.call(layer, x, adapter.graph(torch.randint(200, (2, 2000)), 200))
        gc.collect()
        used.append(psutil.Process().memory_info().rss)
    assert used[1] - used[0] < 20e6  # keeping each graph's 32-bit ids alone would take 160 MB


def test_a_used_layer_pickles_to_the_same_size(adapter):
    layer, sizes = adapter.cheb(2, 2, 3, lambda_max="exact"), []
    for _ in range(2):
        torch.save(layer, buffer := io.BytesIO())
        sizes.append(buffer.tell())
        adapter.call(layer, *placed(adapter, 150, 2000))
    assert sizes[0] == sizes[1]


def test_many_threads_on_one_layer(fused):
    layer, drawn = fused.cheb(2, 3, 3, variant="laplacian_rw"), [random_graph() for _ in range(6)]
    placed = [(fused.graph(g.edge_index, g.n), g.weight.to(fused.device)) for g in drawn]

    def work(i):
        x = drawn[0].features(2)
        if i % 7 == 0:
            gcn_ext.clear_cache()
        out = fused.call(layer, x.to(fused.device), *placed[i % 6])
        same_function(out, expected(layer, x, *drawn[i % 6][1:]), [x])

    with ThreadPoolExecutor(8) as pool:
        assert len(list(pool.map(work, range(200)))) == 200


class _Convolved(torch.utils.data.Dataset):
    def __init__(self, adapter, layer, graph):
        self.call = lambda: adapter(
            layer, torch.ones(12, 2).double(), graph.edge_index, graph.weight
        )
        self.graph = graph

    def __len__(self):
        return 4

    def __getitem__(self, i):
        self.graph.weight.numpy()[0] = i + 1
        return self.call().detach()


def test_loader_workers_inherit_a_warm_cache(adapter):
    adapter, graph = adapter._replace(device="cpu"), random_graph()
    items = _Convolved(adapter, layer := adapter.gcn(2, 2, variant="sym"), graph)
    items[3]
    loader = torch.utils.data.DataLoader(items, None, num_workers=2, multiprocessing_context="fork")
    for i, out in enumerate(list(loader)):
        graph.weight[0] = i + 1
        close(out, expected(layer, torch.ones(12, 2), *graph[1:]))


@pytest.mark.parametrize(
    "where",
    [
        "graph.ids.EdgeList",
        "operator.assemble.assemble",
        "graph.cache._store",
        "operator.product._load",
        "operator.small_operator.normalise",
        "operator.small_operator.NumpyMatrix",
    ],
)
@pytest.mark.parametrize("nth", [1, 2])
def test_an_interrupt_while_preparing_leaves_nothing_half_done(
    fused, where, nth, request, monkeypatch
):
    if where.endswith("_load"):  # which a graph in NumPy does not reach
        monkeypatch.setattr("gcn_ext.graph.ids.NUMPY_BELOW", 0)
    if "small" not in where:
        request.getfixturevalue("no_shortcut")
    elif (fused.route, fused.device) != ("auto", "cpu"):
        pytest.skip("only the CPU's own kernel has that shortcut")
    layer, original, calls = (
        fused.gcn(2, 2, variant="rw"),
        pkgutil.resolve_name(f"gcn_ext.{where}"),
        [],
    )

    def interrupt(*args, **kwargs):
        calls.append(None)
        if len(calls) == nth:
            raise KeyboardInterrupt
        return original(*args, **kwargs)

    graphs = [random_graph(), random_graph()]
    placed = [(fused.graph(g.edge_index, g.n), g.weight.to(fused.device)) for g in graphs]
    x = graphs[0].features(2)
    monkeypatch.setattr("gcn_ext.runtime.mode.GPU_FUSES_FROM", 0)
    with mock.patch(f"gcn_ext.{where}", interrupt), pytest.raises(KeyboardInterrupt):
        for graph in placed:
            fused.call(layer, x.to(fused.device), *graph).sum().backward()
    assert torch.is_grad_enabled()
    for drawn, graph in zip(graphs, placed):
        same_function(
            fused.call(layer, x.to(fused.device), *graph), expected(layer, x, *drawn[1:]), [x]
        )
