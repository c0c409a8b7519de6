"""torch's own tools: transforms, compilation, export and checkpointing."""

from unittest import mock

import pytest
import torch
from adapters import Adapter, close, expected, same_function
from strategies import random_graph
from torch import func
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import gcn_ext
from gcn_ext import Graph
from gcn_ext.kernels.dense import large

recent = pytest.mark.skipif(
    torch.__version__ < "2.11", reason="only eager use is tested on old torch"
)
LAYERS = {
    "gcn": lambda a, **o: a.gcn(3, 2, variant="sym", **o),
    "cheb": lambda a, **o: a.cheb(3, 4, 3, variant="laplacian", **o),
    "clenshaw": lambda a, **o: a.cheb(3, 2, 4, variant="laplacian_rw", **o),
    "exact": lambda a, **o: a.cheb(3, 2, 3, variant="laplacian_sym", lambda_max="exact", **o),
}
TRANSFORMS = {
    "vmap x": lambda f, x, w: func.vmap(f, (0, None))(torch.stack([x, x.cos()]), w),
    "vmap weights": lambda f, x, w: func.vmap(f, (None, 0))(x, torch.stack([w, w.exp()])),
    "grad": lambda f, x, w: func.grad(lambda w: f(x, w).sin().sum())(w),
    "jacrev": lambda f, x, w: func.jacrev(f, 1)(x, w),
    "jvp": lambda f, x, w: func.jvp(f, (x, w), (x.cos(), w.cos()))[1],
    "jacfwd": lambda f, x, w: func.jacfwd(f, 1)(x, w),
    "hessian": lambda f, x, w: func.hessian(lambda x: f(x, w).sin().sum())(x),
    "vectorised": lambda f, x, w: torch.cat(
        [j.flatten() for j in torch.autograd.functional.jacobian(f, (x, w), vectorize=True)]
    ),
}


@pytest.fixture(autouse=True)
def fresh_compiler(request):
    if "compile" in request.node.name:
        torch.compiler.reset()


def functions(adapter, layer, graph):
    """Ours and the reference's, of features and weights."""
    edges = adapter.graph(graph.edge_index, graph.n)
    return (
        lambda x, w: adapter.call(layer, x.to(adapter.device), edges, w.to(adapter.device)).cpu(),
        lambda x, w: expected(layer, x, graph.edge_index, w),
    )


def jacobians(function, x, w):
    return torch.autograd.functional.jacobian(function, (x, w))


@recent
@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("name", TRANSFORMS)
def test_function_transforms(adapter, kind, name):
    graph = random_graph(6, 18)
    (ours, dense), x, w = (
        functions(adapter, LAYERS[kind](adapter), graph),
        torch.randn(6, 3).double(),
        graph.weight,
    )
    by_x, by_w = jacobians(dense, x, w)
    wanted = {
        "vmap x": lambda: torch.stack([dense(x, w), dense(x.cos(), w)]),
        "vmap weights": lambda: torch.stack([dense(x, w), dense(x, w.exp())]),
        "grad": lambda: torch.tensordot(dense(x, w).cos(), by_w),
        "jacrev": lambda: by_w,
        "jvp": lambda: torch.tensordot(by_x, x.cos()) + by_w @ w.cos(),
        "jacfwd": lambda: by_w,
        "hessian": lambda: torch.autograd.functional.hessian(lambda x: dense(x, w).sin().sum(), x),
        "vectorised": lambda: torch.cat([by_x.flatten(), by_w.flatten()]),
    }[name]()
    close(TRANSFORMS[name](ours, x, w), wanted, 1e-7)
    close(ours(x, w), dense(x, w), 1e-7)  # nothing of the transform was cached


@pytest.mark.pyg
@pytest.mark.parametrize("name", ["vmap weights", "jacrev", "jacfwd"])
def test_transforms_on_ids_of_32_bits(name):
    layer, (n, edges, weight) = gcn_ext.pyg.GCNConv(3, 2).double(), random_graph(6, 30)
    x = torch.randn(n, 3).double()
    wanted, *others = (
        TRANSFORMS[name](lambda x, w, graph=graph: layer(x, graph, w), x, weight)
        for graph in (edges, edges.int(), gcn_ext.Graph(edges))
    )
    for found in others:
        close(found, wanted)


@recent
@pytest.mark.parametrize("kind", LAYERS)
def test_vmap_over_each_parameter_alone(adapter, kind):
    layer, graph = LAYERS[kind](adapter), random_graph()
    x, edges = (
        torch.randn(12, 3, device=adapter.device).double(),
        adapter.graph(graph.edge_index, 12),
    )
    inputs = (x, edges) if adapter.name == "pyg" else (edges, x)
    for name, value in layer.named_parameters():
        call = lambda p: func.functional_call(layer, {name: p}, inputs)  # noqa: B023, E731
        values = torch.stack([value, 2 + value])
        close(func.vmap(call)(values), torch.stack([call(p) for p in values]))


def test_forward_mode_with_dual_weights(adapter):
    graph = random_graph()
    (ours, dense), x = (
        functions(adapter, LAYERS["gcn"](adapter), graph),
        torch.randn(12, 3).double(),
    )
    ours(x, graph.weight)
    with forward_ad.dual_level():
        out = ours(x, forward_ad.make_dual(graph.weight, graph.weight.cos()))
        close(
            forward_ad.unpack_dual(out).tangent,
            jacobians(dense, x, graph.weight)[1] @ graph.weight.cos(),
        )


@recent
@pytest.mark.parametrize("how", ["make_fx", "a subclass", "compiled autograd"])
def test_a_backward_pass_may_run_otherwise_than_its_forward_pass(adapter, how):
    graph, first, second = random_graph(), *[torch.randn(12, 2).double() for _ in range(2)]
    x, (ours, dense) = graph.features(3), functions(adapter, LAYERS["gcn"](adapter), graph)
    out = ours(x, graph.weight)

    def backward(grad):
        return torch.autograd.grad(out, x, grad)[0]

    if how == "make_fx":
        found = make_fx(backward)(first)(second)
    elif how == "a subclass":
        found = backward(TwoTensor(first, second)).b
    else:
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
            found = backward(second)
    close(found, torch.autograd.grad(dense(x, graph.weight), x, second)[0])


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("kind", LAYERS)
def test_activation_checkpointing(adapter, kind, reentrant):
    graph = random_graph()
    x, w = graph.features(3), graph.weight.requires_grad_()
    ours, dense = functions(adapter, LAYERS[kind](adapter), graph)
    checkpoint(ours, x, w, use_reentrant=reentrant).sin().sum().backward()
    for found, wanted in zip(
        (x.grad, w.grad), torch.autograd.grad(dense(x, w).sin().sum(), (x, w))
    ):
        close(found, wanted, 1e-7)


@recent
@pytest.mark.parametrize("saved", [("mm", "addmm"), ("index_select", "mul", "_embedding_bag")])
@pytest.mark.parametrize("large_from", [0, 2**25])
@pytest.mark.parametrize("kind", [*LAYERS, "temporal", "classifier"])
def test_selective_checkpointing(adapter, kind, large_from, saved, monkeypatch):
    """The graph is new in the first pass, and prepared already when that is run again."""
    monkeypatch.setattr("gcn_ext.kernels.dense.linear.LARGE_FROM", large_from)
    graph = random_graph()
    x = graph.features(3)
    if kind == "temporal":
        layer = adapter.ready(adapter.module.TemporalChebConv(3, 4, 3))
        x = torch.randn(2, graph.n, 3, 2, dtype=x.dtype, requires_grad=True)
    elif kind == "classifier":
        layer = adapter.ready(adapter.module.GraphClassifier(3, 8, 2, 2))
    else:
        layer = LAYERS[kind](adapter)
    ours, _ = functions(adapter, layer, graph)

    def loss(x):
        return ours(x, graph.weight).sin().square().sum()

    def contexts():
        return torch.utils.checkpoint.create_selective_checkpoint_contexts(
            lambda _, op, *args, **kwargs: op.__name__.split(".")[0] in saved
        )

    checkpoint(loss, x, use_reentrant=False, context_fn=contexts).backward()
    close(x.grad, torch.autograd.grad(loss(x), x)[0])


@recent
@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("learnable", [False, True])
def test_compile(adapter, kind, learnable):
    layer = LAYERS[kind](adapter)
    compiled = torch.compile(
        layer, backend="aot_eager", fullgraph=adapter.name == "pyg" and kind != "exact"
    )
    for graph in random_graph(), random_graph(), random_graph(9, 30):
        x, weight = graph.features(3), graph.weight.requires_grad_(learnable)
        out = adapter(compiled, x, graph.edge_index, weight)
        same_function(
            out,
            expected(layer, x, *graph[1:]),
            [x, weight, *layer.parameters()],
            1e-7,
            retain=False,
        )


def noting_fusion(found):
    """A compiler's backend that appends to `found` whether each trace calls our fused product."""
    return lambda trace, _: found.append("gcn_ext.propagate" in trace.code) or trace


@recent
@pytest.mark.pyg
def test_compiled_code_is_fused_although_torch_may_call_it_an_export(monkeypatch):
    """torch 2.11 does."""
    monkeypatch.setattr("gcn_ext.runtime.private._may_be_exporting", lambda: True)
    graph, found = random_graph(), []
    layer = torch.compile(LAYERS["gcn"](Adapter("pyg")), backend=noting_fusion(found))
    layer(graph.features(3), graph.edge_index)
    assert found[0]


@recent
@pytest.mark.pyg
@pytest.mark.parametrize("kind", ["gcn", "cheb"])
def test_compiled_code_does_not_call_to_dense_on_dense_features(kind):
    """In torch 2.11, that call drops their gradient."""
    graph, traces = random_graph(), []
    layer = torch.compile(
        LAYERS[kind](Adapter("pyg")), backend=lambda trace, _: traces.append(trace.code) or trace
    )
    layer(graph.features(3), graph.edge_index)
    assert traces and "to_dense" not in "".join(traces)


@recent
@pytest.mark.parametrize("name", ["GCN", "ChebNet", "GraphClassifier"])
@pytest.mark.parametrize("sparse", [False, True])
def test_compile_models_on_a_batch(adapter, name, sparse):
    options = {"variant": "laplacian"} if name == "ChebNet" else {}
    model, graph = (
        adapter.ready(getattr(adapter.module, name)(3, 4, 2, 2, **options)),
        random_graph(),
    )
    x = torch.randn(14, 3).double()
    inputs = x.to_sparse() if sparse else x, *graph[1:], [12, 2]
    whole = adapter.name == "pyg" and name != "GraphClassifier" and not sparse
    out = adapter(torch.compile(model, backend="aot_eager", fullgraph=whole), *inputs)
    same_function(out, adapter(model, *inputs), list(model.parameters()), retain=False)


@recent
@pytest.mark.pyg
class TestPyG:
    def test_compile_with_inductor_follows_a_graph_that_changes_in_place(self, device):
        adapter, graph = Adapter("pyg", device), random_graph()
        layer, x, edges = (
            LAYERS["clenshaw"](adapter),
            graph.features(3),
            graph.edge_index.to(device),
        )
        compiled = torch.compile(layer, fullgraph=True)
        for _ in range(2):
            same_function(
                compiled(x.to(device), edges), expected(layer, x, edges.cpu()), [x], retain=False
            )
            edges.data[0, :9] = 4

    def test_compile_keeps_the_fused_kernel_but_not_under_a_transform(self):
        layer, graph = LAYERS["gcn"](Adapter("pyg")).float(), random_graph(300, 5000)
        x = torch.randn(300, 3)
        compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
        compiled(x, graph.edge_index)
        with torch.autograd.profiler.profile() as profile:
            compiled(x, graph.edge_index)
        assert "aten::embedding_bag" in [event.name for event in profile.function_events]

        def tangent(x):
            return func.jvp(lambda x: layer(x, graph.edge_index), (x,), (x.cos(),))[1]

        close(torch.compile(tangent, backend="aot_eager")(x), tangent(x), 1e-6)

    @pytest.mark.parametrize(("dynamic", "normalize"), [(False, True), (True, True), (True, False)])
    def test_compile_leaves_a_tiny_graph_to_the_compiler(self, dynamic, normalize):
        layer, found = Adapter("pyg").gcn(3, 2, normalize=normalize), []
        sizes = [(400, 32_000), (500, 33_000)] if normalize else [(500, 33_000), (900, 300_000)]
        compiled = torch.compile(
            layer, backend=noting_fusion(found), fullgraph=True, dynamic=dynamic
        )
        for graph in [random_graph(*size) for size in sizes]:
            x = graph.features(3)
            close(compiled(x, graph.edge_index), layer(x, graph.edge_index))
        assert found == [False, True]

    def test_compile_fuses_a_held_graph_that_would_be_tiny_for_a_layer_without_loops(self):
        layer, graph = Adapter("pyg").gcn(3, 2, normalize=False), random_graph(500, 33_000)
        x, held, found = graph.features(3), Graph(graph.edge_index), []
        close(
            torch.compile(layer, backend=noting_fusion(found), fullgraph=True)(x, held),
            layer(x, held),
        )
        assert found == [True]

    @pytest.mark.parametrize("kind", [kind for kind in LAYERS if kind != "exact"])
    def test_compile_whole_with_dynamic_shapes(self, kind):
        layer, graph = LAYERS[kind](Adapter("pyg")), random_graph()
        compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
        x = graph.features(3)
        same_function(compiled(x, *graph[1:]), layer(x, *graph[1:]), [x], retain=False)

    def test_compile_whole_on_a_tiny_graph_whose_size_depends_on_the_data(self):
        layer, graph = LAYERS["gcn"](Adapter("pyg")), random_graph()

        def run(x, edges):
            return layer(x, edges[:, edges[0] > 2])

        inputs = graph.features(3), graph.edge_index
        with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
            close(torch.compile(run, backend="eager", fullgraph=True)(*inputs), run(*inputs))

    @pytest.mark.parametrize("width", [(5, 2), (2, 5)])
    def test_compile_keeps_onednn_for_large_dense_products(self, width, monkeypatch):
        monkeypatch.setattr(large, "HAS_FAST_ONEDNN", True)
        monkeypatch.setattr("gcn_ext.kernels.dense.linear.LARGE_FROM", 1)
        layer, graph = (
            Adapter("pyg").gcn(*width, torch.float32, variant="sym"),
            random_graph(300, 900),
        )
        x = torch.randn(300, width[0], requires_grad=True)
        compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
        with mock.patch.object(large, "conv2d_weight", wraps=large.conv2d_weight) as kernel:
            outs = compiled(x, graph.edge_index), expected(layer, x, graph.edge_index)
            same_function(*outs, [x, *layer.parameters()], 1e-5, retain=False)
        assert kernel.call_count == 1

    def test_compile_with_another_aggr_and_with_edge_index_objects(self):
        from torch_geometric import EdgeIndex

        graph, x = random_graph(), torch.randn(12, 3).double()
        for options, edges in (
            ({"aggr": "mean"}, graph.edge_index),
            ({}, EdgeIndex(graph.edge_index)),
        ):
            layer = Adapter("pyg").gcn(3, 2, **options)
            close(
                torch.compile(layer, backend="aot_eager", fullgraph=True)(x, edges), layer(x, edges)
            )

    @pytest.mark.parametrize("how", ["export", "strict", "onnx", "jit.trace", "make_fx"])
    @pytest.mark.parametrize("kind", ["gcn", "cheb", "default gcn", "default cheb", "temporal"])
    def test_a_recorded_model_takes_another_graph(self, kind, how):
        adapter = Adapter("pyg")
        makers = LAYERS | {
            "default gcn": lambda a: a.gcn(3, 4),
            "default cheb": lambda a: a.cheb(3, 2, 3),
            "temporal": lambda a: a.module.TemporalChebConv(3, 2, 3, lambda_max=1.8),
        }
        layer = makers[kind](adapter).float().eval()

        def inputs(n, count):
            graph = random_graph(n, count)
            x = torch.randn((2, n, 3, 5) if kind == "temporal" else (n, 3))
            return x, graph.edge_index, graph.weight.float()

        example, other = inputs(12, 40), inputs(12, 40) if how == "make_fx" else inputs(17, 90)
        example[1][0, example[1][0] == example[1][1]] = 11  # the other graph alone has loops
        layer(*example)  # a warm cache must not be baked in
        nodes, edges = torch.export.Dim("nodes"), torch.export.Dim("edges")
        shapes = {int(kind == "temporal"): nodes}, {1: edges}, {0: edges}
        if how == "onnx":
            runtime = pytest.importorskip("onnxruntime")
            program = torch.onnx.export(
                layer, example, dynamic_shapes=shapes, dynamo=True, verbose=False
            )
            session = runtime.InferenceSession(program.model_proto.SerializeToString())
            feed = {i.name: t.numpy() for i, t in zip(session.get_inputs(), other)}
            out = torch.from_numpy(session.run(None, feed)[0])
        elif how == "jit.trace":
            out = torch.jit.trace(layer, example)(*other)
        elif how == "make_fx":
            out = make_fx(lambda *args: layer(*args))(*example)(*other)
        else:
            program = torch.export.export(
                layer, example, dynamic_shapes=shapes, strict=how == "strict"
            )
            assert "gcn_ext.propagate" not in str(program.graph)
            out = program.module()(*other)
        close(out, layer(*other), 1e-5)

    def test_exact_lambda_refuses_to_be_exported(self):
        with pytest.raises(ValueError, match="cannot be traced"):
            torch.export.export(
                LAYERS["exact"](Adapter("pyg")),
                (torch.randn(12, 3).double(), random_graph().edge_index),
            )

    @pytest.mark.parametrize("record", [torch.export.export, torch.jit.trace])
    def test_coarsening_refuses_to_be_recorded(self, record):
        model = Adapter("pyg").module.GraphClassifier(3, 4, 2, 2)
        with pytest.raises(ValueError, match="cannot be traced"):
            record(model, (torch.randn(12, 3), random_graph().edge_index))

    @pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
    def test_a_captured_cuda_graph_follows_its_inputs(self):
        layer, graph = LAYERS["gcn"](Adapter("pyg", "cuda")), random_graph()
        x, edges = torch.randn(12, 3).double().cuda(), graph.edge_index.cuda()
        with torch.no_grad():
            layer(x, edges)
            with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
                out = layer(x, edges)
        edges[0, :9] = 4
        captured.replay()
        close(out, expected(layer, x.cpu(), edges.cpu()))
