"""Every layer and tool in float32, on the device that is here: CUDA, MPS or else the CPU.

On the CPU they make a GPU's choices. GCN_EXT_DEVICE names another device.
"""

import contextlib
import copy
import os
import runpy
import sys
from pathlib import Path

import pytest
import torch
from adapters import Adapter, close, expected, same_function
from strategies import LAPLACIANS, VARIANTS, joined, random_graph

import gcn_ext
from gcn_ext import Graph, reference

FOUND = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else ""
DEVICE = os.environ.get("GCN_EXT_DEVICE") or FOUND or "cpu"
ROUTE = "gpu"
TOLERANCE = 1e-4
N, E, WIDTH = 24, 400, 4

# Each layer's arguments in PyG and in DGL. Those that can widen their features do.
LAYERS = {
    "GCNConv": ((4, 6), None),
    "GraphConv": (None, (4, 6)),
    "ChebConv": ((4, 6, 3), (4, 6, 3)),
    "ChebIIConv": ((4,), (4,)),
    "TemporalChebConv": ((4, 6, 3), (4, 6, 3)),
    "SGConv": ((4, 6, 2), (4, 6, 2)),
    "SSGConv": ((4, 6, 0.1, 2), None),
    "APPNP": ((3, 0.1), None),
    "APPNPConv": (None, (3, 0.1)),
    "TAGConv": ((4, 6, 2), (4, 6, 2)),
    "GCN2Conv": ((4, 0.1, 0.5, 1), (4, 1)),
    "LGConv": ((), None),
    "ARMAConv": ((4, 6, 2, 2), None),
    "MixHopConv": ((4, 6), None),
    "GCN": ((4, 6, 2), (4, 6, 2)),
    "ChebNet": ((4, 6, 2), (4, 6, 2)),
    "ChebNetII": ((4, 6, 2), (4, 6, 2)),
    "GraphClassifier": ((4, 6, 2, 3), (4, 6, 2, 3)),
}


def cases(device, route, without=()):
    """Runs a test on each adapter with the name of each of its layers and models."""
    found = [
        pytest.param(
            Adapter(a, device, route), name, marks=getattr(pytest.mark, a), id=f"{a}-{name}"
        )
        for name, pair in LAYERS.items()
        for a, arguments in zip(("pyg", "dgl"), pair)
        if arguments is not None and name not in without
    ]
    return pytest.mark.parametrize(("adapter", "name"), found)


def adapters(device, route):
    names = "pyg", "dgl"
    found = [pytest.param(Adapter(a, device, route), marks=getattr(pytest.mark, a)) for a in names]
    return pytest.mark.parametrize("adapter", found, ids=names)


def build(adapter, name, **options):
    """A float32 layer, and features for it."""
    layer = getattr(adapter.module, name)(*LAYERS[name][adapter.name == "dgl"], **options)
    if name.startswith("Cheb") and name.endswith(("II", "IIConv")):  # or it is the identity
        getattr(layer, "filter", layer).weight.data.uniform_(0.5, 1.5)
    x = torch.randn((2, N, WIDTH, 3) if name == "TemporalChebConv" else (N, WIDTH))
    return layer.to(adapter.device), x.to(adapter.device).requires_grad_()


def call(adapter, layer, x, graph, weight=None, **options):
    features = [x, x] if type(layer).__name__ == "GCN2Conv" else [x]
    if adapter.name == "pyg":
        return layer(*features, graph, weight, **options)
    if weight is not None:
        options["eweight" if hasattr(layer, "num_layers") else "edge_weight"] = weight
    return layer(graph, *features, **options)


def step(adapter, layer, x, graph, weight=None, **options):
    """The output and the gradients of one forward and backward pass."""
    sources = [t for t in (x, weight, *layer.parameters()) if t is not None and t.requires_grad]
    out = call(adapter, layer, x, graph, weight, **options)
    return [out.detach(), *torch.autograd.grad(out, sources, out.detach().cos())]


def agree(actual, wanted, tolerance=TOLERANCE):
    for pair in zip(actual, wanted, strict=True):
        close(*pair, tolerance)


def drawn(device="cpu"):
    """Directed edges with a loop and duplicates, into and out of every node, and their weights."""
    _, edges, weight = random_graph(N, E)
    edges[0, -N:] = torch.arange(N)
    edges[1, edges[0] == edges[1]] += 1  # PyG's gradient is wrong for a node's second loop
    edges %= N
    edges[:, N] = 0
    return edges.to(device), weight.float().to(device)


@pytest.fixture(autouse=True, params=["small", "large"])
def route(request, monkeypatch):
    """The graphs here are small, so the threshold is moved to reach the route of large ones."""
    if request.param == "large":
        monkeypatch.setattr("gcn_ext.runtime.mode.GPU_FUSES_FROM", 0)
    with gcn_ext.use_kernel(ROUTE):
        yield request.param


each_adapter = adapters(DEVICE, ROUTE)
each_layer = cases(DEVICE, ROUTE)
each_fixed_layer = cases(DEVICE, ROUTE, without=["GraphClassifier"])


@each_adapter
@pytest.mark.parametrize("weights", [None, "constant", "learnable"])
def test_every_variant_against_the_reference(adapter, weights):
    (edges, weight), x = drawn(), torch.randn(N, 3, requires_grad=True)
    weight = weight.requires_grad_(weights == "learnable") if weights else None
    layers = [adapter.gcn(3, 5, torch.float32, variant=variant) for variant in VARIANTS] + [
        adapter.cheb(3, 2, 3, torch.float32, variant=variant, lambda_max=λ)
        for variant in LAPLACIANS
        for λ in (None, "exact")
    ]
    for layer in layers:
        actual, wanted = adapter(layer, x, edges, weight), expected(layer, x, edges, weight)
        assert actual.dtype == torch.float32
        same_function(actual, wanted, [x, weight, *layer.parameters()], 1e-3)


@each_layer
def test_every_layer_against_float64_on_the_cpu(adapter, name):
    """The twin is the built-in where that takes the same input, and else runs edge by edge."""
    (layer, x), (edges, weight) = build(adapter, name), drawn()
    host, twin = Adapter(adapter.name), copy.deepcopy(layer).cpu().double()
    if not name.startswith(("Cheb", "Temporal", "APPNPConv")) and not hasattr(layer, "convs"):
        gcn_ext.revert(twin)

    def wanted(weight):
        with gcn_ext.use_kernel("per_edge"):
            return step(host, twin, x.cpu().double(), host.graph(edges, N), weight)

    graph, moved = adapter.graph(edges, N), weight.to(DEVICE)
    agree(step(adapter, layer, x, graph), wanted(None))
    held = Graph(edges, weight, num_nodes=N).to(DEVICE)
    agree(step(adapter, layer, x, held), wanted(weight.double()))
    found = step(adapter, layer, x, graph, moved.clone().requires_grad_())
    agree(found, wanted(weight.double().requires_grad_()), 1e-3)
    assert {(t.device, t.dtype) for t in found} == {(x.device, torch.float32)}


@each_adapter
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_sparse_features(adapter, layout):
    layer, (edges, _) = adapter.gcn(9, 2, torch.float32, variant="sym"), drawn()
    x = torch.randn(N, 9).relu()
    try:
        sparse = x.to_sparse(layout=layout).to(DEVICE)
    except NotImplementedError:
        pytest.skip(f"this torch has no {layout} on {DEVICE}")
    out = adapter.call(layer, sparse, adapter.graph(edges, N))
    same_function(out, expected(layer, x, edges), list(layer.parameters()), TOLERANCE)


@each_adapter
def test_each_graph_of_a_batch_has_its_own_lambda(adapter):
    parts = [random_graph(5, 12), random_graph(8, 30)]
    (n, edges, weight), sizes = joined(parts)
    layer, x = adapter.cheb(3, 2, 3, torch.float32, variant="laplacian"), torch.randn(n, 3)
    for λ in None, "exact", [9.0, 20.0], torch.tensor([9.0, 20.0]):
        each = [λ, λ] if λ is None or isinstance(λ, str) else λ
        wanted = [expected(layer, h, *p[1:], one) for h, p, one in zip(x.split(sizes), parts, each)]
        out = adapter(layer, x, edges, weight.float(), sizes, lambda_max=λ)
        close(out, torch.cat(wanted), 1e-3)


@each_adapter
def test_a_changed_or_bad_graph_is_noticed(adapter):
    layer, x = build(adapter, "GCN", variant="rw")
    edges, weight = drawn(DEVICE)
    graph = adapter.graph(edges, N)
    for _ in range(2):
        out = call(adapter, layer, x, graph, weight)
        hidden = expected(layer.convs[0], x.cpu(), edges.cpu(), weight.cpu()).relu()
        close(out, expected(layer.convs[1], hidden, edges.cpu(), weight.cpu()), TOLERANCE)
        weight.data[::2] *= 3
    weight[0] = torch.nan
    with pytest.raises(ValueError, match="edge_weight"):
        call(adapter, layer, x, graph, weight)
    edges[1, 0] = N  # a kernel that met it would leave CUDA unusable
    with pytest.raises(IndexError, match=f"node {N}"):
        Graph(edges, num_nodes=N)


@each_adapter
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_sums_beyond_the_range_of_float16(adapter, dtype):
    try:
        autocast = torch.autocast(torch.device(DEVICE).type, dtype)
    except RuntimeError:
        pytest.skip(f"there is no autocast to {dtype} on {DEVICE}")
    layer, (edges, weight) = adapter.gcn(3, 5, torch.float32, variant="sum"), drawn()
    x, weight = torch.randn(N, 3), 1e5 * weight
    with autocast:
        out = adapter(layer, x, edges, weight)
    close(out, expected(layer, x, edges, weight), 2e-2)


@pytest.mark.parametrize("learnable", [False, True])
@pytest.mark.parametrize("form", ["edges", "per sample", "dense"])
def test_operators_and_polynomials(form, learnable):
    (edges, weight), x = drawn(), torch.randn(2, N, 3, requires_grad=True)
    weight = torch.stack([weight, weight.flip(0)]) if form == "per sample" else weight
    weight.requires_grad_(learnable)
    if form == "dense":
        adjacency = reference.adjacency(edges, weight, num_nodes=N)
        graph = Graph.from_matrix(adjacency.float().to(DEVICE))
    else:
        graph = Graph(edges.to(DEVICE), weight.to(DEVICE), num_nodes=N)
    M, L = (
        torch.stack(
            [reference.matrix(edges, w, num_nodes=N, variant=v) for w in weight.view(-1, E)]
        )
        for v in ("sym", "laplacian_sym")
    )
    heat = gcn_ext.chebyshev_coefficients(lambda t: torch.exp(-t), 12)
    for actual, matrix in [
        (graph.operator() @ x.to(DEVICE), M),
        (graph.operator().T @ x.to(DEVICE), M.mT),
        (graph.operator().to_dense() @ x.to(DEVICE), M),
        (gcn_ext.polynomial(graph.operator(), x.to(DEVICE), [0, 1, 2], "monomial"), M + 2 * M @ M),
        (gcn_ext.polynomial(graph.scaled_laplacian(), x.to(DEVICE), heat), (-L).matrix_exp()),
    ]:
        same_function(actual, matrix @ x.double(), [x, weight], TOLERANCE)


@pytest.mark.parametrize("width", [0, 1, 3])
@pytest.mark.parametrize("count", [0, 1, 40])
def test_products_on_two_nodes_with_no_edge_or_many_duplicates(count, width):
    edges, weight = torch.randint(2, (2, count)), torch.rand(count, requires_grad=True)
    x = torch.randn(2, width, requires_grad=True)
    M = Graph(edges.to(DEVICE), weight.to(DEVICE), num_nodes=2).operator("sum")
    wanted = reference.adjacency(edges, weight, num_nodes=2) @ x.double()
    same_function(M @ x.to(DEVICE), wanted, [x, weight], TOLERANCE)


def test_lambda_max_and_degree():
    edges, weight = drawn(DEVICE)
    laplacian = reference.matrix(edges.cpu(), weight.cpu(), num_nodes=N, variant="laplacian_sym")
    loops = reference.matrix(edges.cpu(), weight.cpu(), num_nodes=N, variant="self_loop")
    found = [gcn_ext.lambda_max(edges, weight), gcn_ext.degree(edges, weight)]
    agree(found, [reference.spectral_radius(laplacian), loops.sum(1)])
    assert {t.device for t in found} == {edges.device}


@each_adapter
def test_response(adapter):
    layer, points = build(adapter, "ChebConv")[0], torch.linspace(0, 1, 5)
    close(layer.response(points.to(DEVICE)), layer.cpu().response(points), TOLERANCE)


@pytest.mark.pyg
def test_compare():
    layer, x = build(Adapter("pyg", DEVICE), "GCNConv")
    report = gcn_ext.compare(gcn_ext.revert(layer), x, drawn(DEVICE)[0])
    assert max(report.max_abs_diff, report.max_grad_diff) < TOLERANCE
    assert min(report.seconds, report.peak_bytes) > 0


def crowded():
    """So many edges into so few nodes that a GPU would hardly add them in one order twice."""
    edges, weight = torch.randint(N, (2, 50_000), device=DEVICE), torch.rand(50_000, device=DEVICE)
    return edges[:, edges[0] != edges[1]], weight[edges[0] != edges[1]]


FUSED = {"SAGEConv": {}, "GraphConv": {}, "GATConv": {"heads": 2}}


@pytest.mark.pyg
@pytest.mark.parametrize("name", FUSED)
@pytest.mark.skipif(torch.__version__ < "2.3", reason="fused messages need torch 2.3")
def test_fused_messages(name, route):
    import torch_geometric.nn as pyg

    from gcn_ext.pyg.fusion.hooks import outcomes

    layer, adapter = getattr(pyg, name)(8, 8, **FUSED[name]).to(DEVICE), Adapter("pyg", DEVICE)
    (edges, weight), x = crowded(), torch.randn(N, 8, device=DEVICE, requires_grad=True)
    inputs = x, edges, weight.requires_grad_() if name == "GraphConv" else None
    wanted = step(adapter, layer, *inputs)
    with outcomes() as found:
        agree(step(adapter, gcn_ext.convert(layer), *inputs), wanted, 1e-3)
    assert (found[layer] == [None]) == (route == "large" and DEVICE != "mps")


def repeats(function):
    """Whether new calls give the first one's bits, with its matrices and without."""
    first = function()
    later = [function(), gcn_ext.clear_cache() or function(), gcn_ext.clear_cache() or function()]
    return all(torch.equal(a, b) for found in later for a, b in zip(found, first, strict=True))


@pytest.mark.skipif(DEVICE == "mps", reason="torch has no deterministic scatter there")
class TestDeterministicMode:
    @each_adapter
    @pytest.mark.parametrize("name", ["GCN", "ChebConv"])
    @pytest.mark.parametrize("learnable", [False, True])
    def test_layers(self, request, adapter, name, learnable):
        (layer, x), (edges, weight) = build(adapter, name), crowded()
        inputs = x, adapter.graph(edges, N), weight.requires_grad_(learnable)
        step(adapter, layer, *inputs)  # what this prepares must not be used in deterministic mode
        request.getfixturevalue("deterministic")
        assert repeats(lambda: step(adapter, layer, *inputs))

    def test_an_operator(self, deterministic):
        (edges, weight), x = crowded(), torch.randn(N, 4, device=DEVICE, requires_grad=True)

        def product():
            out = Graph(edges, weight).operator() @ x
            return out, *torch.autograd.grad(out.sin().sum(), x)

        assert repeats(product)

    @pytest.mark.parametrize("width", [1, 4, 64])
    def test_a_fused_product_ignores_the_nans_that_fill_new_memory(self, width, deterministic):
        M = Graph(*drawn(DEVICE), num_nodes=N + 5).operator("sum")
        x = torch.randn(N + 5, width, device=DEVICE)
        with gcn_ext.use_kernel("framework"):
            close(M @ x, M.to_dense() @ x, TOLERANCE)

    @pytest.mark.pyg
    @pytest.mark.parametrize("name", FUSED)
    def test_fused_messages_give_the_builtins_bits(self, name, deterministic):
        import torch_geometric.nn as pyg

        layer, adapter = getattr(pyg, name)(8, 8, **FUSED[name]).to(DEVICE), Adapter("pyg", DEVICE)
        inputs = torch.randn(N, 8, device=DEVICE, requires_grad=True), crowded()[0]
        wanted = step(adapter, layer, *inputs)
        agree(step(adapter, gcn_ext.convert(layer), *inputs), wanted, 0)


@contextlib.contextmanager
def side_stream():
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        yield
    torch.cuda.current_stream().wait_stream(stream)


@pytest.mark.skipif(not DEVICE.startswith("cuda"), reason="needs CUDA")
class TestCuda:
    @pytest.fixture(autouse=True)
    def current_device(self):
        with torch.cuda.device(DEVICE):
            yield

    @each_fixed_layer
    def test_a_step_on_a_held_graph_never_waits(self, adapter, name):
        (layer, x), graph = build(adapter, name), Graph(*drawn(DEVICE), num_nodes=N)
        wanted = step(adapter, layer, x, graph)
        torch.cuda.set_sync_debug_mode("error")
        try:
            found = step(adapter, layer, x, graph)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        agree(found, wanted)

    @each_fixed_layer
    def test_a_captured_step_follows_its_features(self, adapter, name):
        (layer, x), graph = build(adapter, name), Graph(*drawn(DEVICE), num_nodes=N)
        with side_stream():
            for _ in range(3):
                step(adapter, layer, x, graph)
        with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
            found = step(adapter, layer, x, graph)
        for _ in range(2):
            x.data.normal_()
            captured.replay()
            agree(found, step(adapter, layer, x, graph))

    @each_adapter
    def test_capture_leaves_nothing_for_a_later_call(self, adapter):
        (layer, x), (edges, weight) = build(adapter, "GCN"), drawn(DEVICE)
        with side_stream():
            wanted = step(adapter, layer, x, Graph(edges.clone(), weight, num_nodes=N))
        graph = Graph(edges, weight, num_nodes=N)
        with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
            found = step(adapter, layer, x, graph)
        agree(step(adapter, layer, x, graph), wanted)
        captured.replay()
        agree(found, wanted)

    @each_adapter
    def test_capturing_an_unsolved_lambda_is_our_error(self, adapter):
        layer, x = build(adapter, "ChebConv", lambda_max="exact")
        graph = Graph(*drawn(DEVICE), num_nodes=N)
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            with pytest.raises(ValueError, match="cannot be captured"):
                call(adapter, layer, 2 * x, graph)

    @each_adapter
    def test_a_side_stream_is_followed(self, adapter):
        (layer, x), (edges, weight) = build(adapter, "GCN"), drawn(DEVICE)
        graph, busy = Graph(edges, weight, num_nodes=N), torch.ones(4096, 4096, device=DEVICE)
        wanted = step(adapter, layer, 2 * x, graph)
        for factor in 3, 2:  # the first pass leaves other numbers in this stream's free memory
            with side_stream():
                for _ in range(10):  # a kernel on another stream would now run too early
                    busy @ busy
                found = step(adapter, layer, factor * x, graph)
        agree(found, wanted)

    @pytest.mark.skipif(torch.__version__ < "2.11", reason="only eager use is tested on old torch")
    @each_adapter
    def test_a_compiled_model(self, adapter):
        (layer, x), graph = build(adapter, "GCN"), Graph(*drawn(DEVICE), num_nodes=N)
        wanted = step(adapter, layer, x, graph)
        torch.compiler.reset()
        layer.compile(backend="aot_eager")
        agree(step(adapter, layer, x, graph), wanted)


@pytest.mark.pyg
class TestReport:
    @pytest.fixture
    def route(self):
        """The command's own processes choose their routes."""

    @pytest.fixture
    def report(self, tmp_path, monkeypatch):
        """Runs the command, with a data folder that is empty. Returns its status and its report."""

        def run(*flags):
            script = str(Path(__file__).parent.parent / "benchmarks" / "device_report.py")
            out = tmp_path / "report.md"
            monkeypatch.setenv("GCN_EXT_DATA", str(tmp_path))
            monkeypatch.setattr(sys, "argv", [script, "--device", "cpu", "--out", str(out), *flags])
            with pytest.raises(SystemExit) as stop:
                runpy.run_path(script, run_name="__main__")
            return stop.value.code, out.read_text("utf-8") if out.exists() else None

        return run

    def test_it_runs_on_the_cpu_without_data_or_dgl(self, report, tmp_path, monkeypatch):
        (absent := tmp_path / "absent").mkdir()
        for name in "dgl", "matplotlib":
            (absent / f"{name}.py").write_text("raise ImportError")
        monkeypatch.setenv("PYTHONPATH", str(absent), prepend=os.pathsep)
        row = "inference on one molecule"
        status, text = report("-k", "test_lambda_max_and", "--only", row, "--seconds", "0")
        assert status == 0, text
        for part in torch.__version__, "Tests: passed", "2 passed", f"| {row}", "generated":
            assert part in text
        assert {path.name for path in tmp_path.iterdir()} == {"absent", "report.md"}

    def test_a_failure_is_reported_and_gives_a_failing_status(self, report):
        status, text = report("--minutes", "0")
        assert status == 1
        assert "Tests: FAILED" in text
        assert "Benchmark: FAILED" in text

    def test_a_missing_package_is_named(self, report, monkeypatch):
        monkeypatch.setitem(sys.modules, "hypothesis", None)
        status, text = report()
        assert "pip install hypothesis" in status
        assert text is None
