"""Whatever a user hangs on a built-in layer, feeds it or wraps around it works on ours too.

A scenario is run on the built-in and on our layer, and all that it returns must agree.
"""

import contextlib
import importlib
import mmap
import re
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from adapters import close, parameters
from strategies import undirected
from torch import nn
from torch.nn.modules import module as hooks
from torch.nn.utils import parametrize
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import FlopCounterMode

import gcn_ext

# Each layer's arguments, given the widths of its input and output.
ARGUMENTS = {
    "pyg.GCNConv": lambda f, g: (f, g),
    "pyg.ChebConv": lambda f, g: (f, g, 3),
    "pyg.SGConv": lambda f, g: (f, g, 2),
    "pyg.SSGConv": lambda f, g: (f, g, 0.2, 2),
    "pyg.APPNP": lambda f, g: (3, 0.2),
    "pyg.TAGConv": lambda f, g: (f, g, 2),
    "pyg.GCN2Conv": lambda f, g: (f, 0.2, 0.5, 2),
    "pyg.LGConv": lambda f, g: (),
    "pyg.ARMAConv": lambda f, g: (f, g, 2, 2),
    "pyg.MixHopConv": lambda f, g: (f, g),
    "dgl.GraphConv": lambda f, g: (f, g),
    "dgl.ChebConv": lambda f, g: (f, g, 3, None),
    "dgl.SGConv": lambda f, g: (f, g, 2),
    "dgl.APPNPConv": lambda f, g: (3, 0.2),
    "dgl.TAGConv": lambda f, g: (f, g, 2),
    "dgl.GCN2Conv": lambda f, g: (f, 2),
}
BUILTINS = {"pyg": "torch_geometric.nn", "dgl": "dgl.nn.pytorch"}


def test_every_drop_in_layer_is_listed(adapter):
    replacements = importlib.import_module("gcn_ext.tools.conversion").replacements
    ours = {
        f"{adapter.name}.{cls.__name__}"
        for cls in replacements().values()
        if cls.__module__ == adapter.module.__name__
    }
    assert ours == {name for name in ARGUMENTS if name.startswith(adapter.name)}


class Product(nn.Module):
    def forward(self, x, edge_index, weight):
        return gcn_ext.Graph(edge_index, weight, num_nodes=len(x)).operator("rw") @ x


class PlainProduct(nn.Module):
    """The same in plain torch, on a graph without loops."""

    def forward(self, x, edge_index, weight):
        src, dst = edge_index
        weight = x.new_ones(len(src)) if weight is None else weight
        degree = weight.new_ones(len(x)).index_add(0, dst, weight)
        return x.index_add(0, dst, weight[:, None] * x[src]) / degree[:, None]


class Case(NamedTuple):
    """A layer that has a built-in, or "torch.Product" for `M @ x`, and the size of its input."""

    name: str
    nodes: int = 12
    width: int = 4
    outputs: int = 2  # a layer that narrows multiplies by its weight first

    @property
    def framework(self):
        return self.name.partition(".")[0]

    def layer(self, ours=True, **options):
        if self.framework == "torch":
            return Product() if ours else PlainProduct()
        home = f"gcn_ext.{self.framework}" if ours else BUILTINS[self.framework]
        cls = getattr(importlib.import_module(home), self.name.partition(".")[2])
        torch.manual_seed(0)
        if "ARMA" in self.name:  # all layers share its default, and so would share its hooks
            options["act"] = nn.Tanh()
        return cls(*ARGUMENTS[self.name](self.width, self.outputs), **options)

    def inputs(self):
        """Features, edges that reach every node and hold no loop, and weights."""
        src = torch.arange(2 * self.nodes) % self.nodes
        dst = (src + torch.randint(1, self.nodes, src.shape)) % self.nodes
        edge_index = undirected(torch.stack([src, dst]))[:, : 3 * self.nodes].contiguous()
        x = torch.randn(self.nodes, self.width, requires_grad=True)
        return x, edge_index, 0.5 + torch.rand(edge_index.size(1))

    def graph(self, edge_index, num_nodes):
        if self.framework != "dgl" or not torch.is_tensor(edge_index):
            return edge_index
        graph = importlib.import_module("dgl").graph(tuple(edge_index), num_nodes=num_nodes)
        graph.batch_num_nodes()  # DGL itself cannot make this while the default device is "meta"
        return graph

    def call(self, layer, x, graph, weight=None):
        features, graph = (x, x) if "GCN2" in self.name else (x,), self.graph(graph, len(x))
        if self.framework != "dgl":
            return layer(*features, graph, weight)
        if self.name == "dgl.ChebConv":  # whose built-in takes no weights
            return layer(graph, x, torch.tensor([2.0], device=x.device))
        return layer(graph, *features, edge_weight=weight)

    def step(self, layer, x, graph, weight=None):
        """The output, and every gradient that there is."""
        out = self.call(layer, x, graph, weight)
        sources = [t for t in (x, weight, *layer.parameters()) if getattr(t, "requires_grad", 0)]
        if not out.requires_grad:
            return [out]
        grads = torch.autograd.grad(out.sin().sum(), sources, allow_unused=True)
        return [out, *(grad for grad in grads if grad is not None)]


def param(case, *rest):
    marks = [getattr(pytest.mark, case.framework)] if case.framework in BUILTINS else []
    label = "-".join([case.name + "-large" * (case.nodes > 12), *(f.__name__ for f in rest)])
    return pytest.param(case, *rest, marks=marks, id=label)


LAYERS = [Case(name) for name in ARGUMENTS]
PRODUCT = Case("torch.Product")
# Past the sizes from which graphs are prepared in torch, and dense products take their own kernels.
LARGE = [Case(name, 1400, 160, 160) for name in ("pyg.GCNConv", "dgl.GraphConv")]
SCENARIOS = []


def scenario(only="", unless="^$", large=False):
    """Run it on the cases that `only` matches, bar those whose built-in cannot do it."""

    def add(function):
        for case in *LAYERS, PRODUCT, *LARGE * large:
            if re.search(only, case.name) and not re.search(unless, case.name):
                SCENARIOS.append(param(case, function))
        return function

    return add


def agree(actual, wanted):
    assert len(actual) == len(wanted)
    for a, b in zip(actual, wanted):
        if not torch.is_tensor(b):
            assert a == b
            continue
        assert (a.dtype, a.shape, a.device) == (b.dtype, b.shape, b.device)
        if not b.is_meta:
            close(a, b, 1e-4)


# What is hung on a layer


@scenario("pyg")
def hook_on_the_aggregation(case, layer, x, edges, weight):
    layer.aggr_module.register_forward_hook(lambda _, __, out: out * 0.5)
    return case.step(layer, x, edges, weight)


@scenario("pyg", unless="GCN2")
def hook_that_changes_the_aggregations_gradient(case, layer, x, edges, weight):
    layer.aggr_module.register_full_backward_pre_hook(lambda _, grads: (grads[0] * 2,))
    return case.step(layer, x, edges, weight)


@scenario(unless="torch|pyg.GCN2")
def hooks_on_every_module(case, layer, x, edges, weight):
    names, seen = {module: name for name, module in layer.named_modules()}, []
    # The built-ins skip the hooks of their later `lins`, and DGL's make a module at each call.
    unequal = {"lins.1", "lins.2", None}
    for register in (
        hooks.register_module_forward_pre_hook,
        hooks.register_module_forward_hook,
        hooks.register_module_full_backward_pre_hook,
        hooks.register_module_full_backward_hook,
    ):
        calls = set()
        with register(lambda module, *_, calls=calls: calls.add(names.get(module))):
            seen += [*case.step(layer, x, edges, weight), calls - unequal]
    return seen


@scenario("pyg", unless="Cheb|TAG|MixHop")
def summary(case, layer, x, edges, weight):
    arguments = (x, x, edges) if "GCN2" in case.name else (x, edges)
    return [importlib.import_module(BUILTINS["pyg"]).summary(layer, *arguments, leaf_module=None)]


@scenario(unless="torch|pyg.(Cheb|TAG|MixHop)")
def hooks_on_its_children(case, layer, x, edges, weight):
    seen = []
    for child in layer.children():
        child.register_forward_hook(lambda _, given, out: seen.extend([given[0], out]) or 2 * out)
    return [*case.step(layer, x, edges, weight), len(seen), *seen[-1:]]


@scenario("pyg")
def methods_replaced_on_the_instance(case, layer, x, edges, weight):
    found, aggregation = [], layer.aggr_module
    for owner, name in (
        *((layer, name) for name in ("message", "aggregate", "update", "propagate")),
        *((aggregation, name) for name in ("forward", "reduce")),
    ):
        method = getattr(owner, name)
        with mock.patch.object(owner, name, lambda *a, f=method, **k: 0.5 * f(*a, **k)):
            found += case.step(layer, x, edges, weight)
    return found


@scenario("pyg")
def message_replaced_on_the_builtins_class(case, layer, x, edges, weight):
    cls = type(case.layer(ours=False))
    with mock.patch.object(cls, "message", lambda *a, f=cls.message, **k: 0.5 * f(*a, **k)):
        return case.step(layer, x, edges, weight)


@scenario("pyg")
def aggregate_replaced_on_message_passing(case, layer, x, edges, weight):
    cls = importlib.import_module(BUILTINS["pyg"]).MessagePassing
    with mock.patch.object(cls, "aggregate", lambda *a, f=cls.aggregate, **k: 0.5 * f(*a, **k)):
        return case.step(layer, x, edges, weight)


@scenario("pyg", unless="Cheb|ARMA")
def a_hook_on_the_sparse_product_beside_a_global_one(case, layer, x, edges, weight):
    matrix = torch.sparse_coo_tensor(edges.flip(0), weight, (len(x), len(x))).to_sparse_csr()
    layer.register_message_and_aggregate_forward_hook(lambda _, __, out: out * 0.5)
    with hooks.register_module_forward_hook(lambda *_: None):
        return [case.call(layer, x, matrix)]


@scenario(unless="torch")
def parametrised_parameters(case, layer, x, edges, weight):
    for module in list(layer.modules()):
        for name, _ in list(module.named_parameters(recurse=False)):
            parametrize.register_parametrization(module, name, nn.Sigmoid())
    return case.step(layer, x, edges, weight)


@scenario(unless="torch")
def parameters_replaced_by_tensors(case, layer, x, edges, weight):
    """As meta-learning does."""
    for module in layer.modules():
        for name, value in list(module.named_parameters(recurse=False)):
            delattr(module, name)
            setattr(module, name, value * x.mean().exp())
    return case.step(layer, x, edges, weight)


@scenario(large=True)
def output_changed_in_place(case, layer, x, edges, weight):
    layer.register_forward_hook(lambda _, __, out: out.mul_(2))
    return case.step(layer, x, edges, weight) + case.step(layer, x, edges, weight.requires_grad_())


# What it is fed


class Sub(torch.Tensor):
    pass


class Wrapper(torch.Tensor):
    """A tensor with no memory of its own, as quantised and distributed tensors are."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        self = cls._make_wrapper_subclass(cls, inner.shape, inner.stride(), dtype=inner.dtype)
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda t: t.inner, (args, kwargs or {}))
        return tree_map_only(torch.Tensor, cls, func(*args, **kwargs))


@scenario(large=True)
def subclass_as_features(case, layer, x, edges, weight):
    return case.step(layer, x.as_subclass(Sub), edges, weight)


@scenario(large=True)
def subclass_as_weights(case, layer, x, edges, weight):
    return [
        *case.step(layer, x, edges, weight.as_subclass(Sub)),
        *case.step(layer, x, edges, weight.requires_grad_().as_subclass(Sub)),
    ]


@scenario()
def subclass_as_ids(case, layer, x, edges, weight):
    return case.step(layer, x, edges.as_subclass(Sub), weight)


@scenario(unless="torch", large=True)
def subclass_as_parameters(case, layer, x, edges, weight):
    for module in layer.modules():
        for name, value in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(value.detach().as_subclass(Sub)))
    return case.step(layer, x, edges, weight)


@scenario(large=True)
def subclass_as_the_gradient(case, layer, x, edges, weight):
    out = case.call(layer, x, edges, weight)
    return torch.autograd.grad(out, [x], torch.ones_like(out).as_subclass(Sub))


@scenario(unless="dgl")
@torch.no_grad()
def wrappers_as_arguments(case, layer, x, edges, weight):
    outputs = [
        case.call(layer, Wrapper(x.detach()), edges, weight),
        case.call(layer, Wrapper(x.detach()), edges, Wrapper(weight)),
        case.call(layer, Wrapper(x.detach()), Wrapper(edges), Wrapper(weight)),
    ]
    return [out.inner for out in outputs]


@scenario()
def frozen_parameters_as_arguments(case, layer, *inputs):
    return case.step(layer, *(nn.Parameter(t.detach(), requires_grad=False) for t in inputs))


@scenario(large=True)
def strided_arguments(case, layer, x, edges, weight):
    x, edges = x.T.contiguous().T, edges.T.contiguous().T
    return case.step(layer, x, edges, weight[:1].expand(len(weight)))


@scenario(unless="dgl", large=True)
def ids_and_weights_resized_after_a_call(case, layer, x, edges, weight):
    found = case.step(layer, x, edges, weight)
    more = edges.repeat(1, 2), weight.repeat(2)
    for tensor, values in zip((edges, weight), more):
        tensor.resize_(values.shape).copy_(values)
    return found + case.step(layer, x, edges, weight)


@scenario(large=True)
def features_freed_and_restored_before_backward(case, layer, x, edges, weight):
    """As reversible networks do."""
    h = x * 1
    out = case.call(layer, h, edges, weight)
    h.untyped_storage().resize_(0)
    h.untyped_storage().resize_(x.nbytes)
    h.data.copy_(x)
    return torch.autograd.grad(out.sin().sum(), [x, *layer.parameters()])


@scenario(unless="dgl|pyg.Cheb")
def meta_tensors(case, layer, x, edges, weight):
    layer.add_self_loops = False  # how many the built-in adds depends on the ids
    return case.step(layer.to("meta"), *(t.to("meta") for t in (x, edges, weight)))


# What is wrapped around it


class Dispatching(TorchDispatchMode):
    seen = ""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen += f"{func} "
        return func(*args, **(kwargs or {}))


class Overriding(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


def mutation_of_saved_tensors():
    return torch.autograd.graph.allow_mutation_on_saved_tensors()


def saved_tensor_hooks():
    return torch.autograd.graph.saved_tensors_hooks(lambda t: [t.detach().clone()], lambda t: t[0])


def flop_counter():
    if torch.__version__ < "2.3":
        pytest.skip("this torch's counter fails on `addmm(..., out=)`")
    return FlopCounterMode(display=False)


@contextlib.contextmanager
def setting(write, value, default):
    write(value)
    try:
        yield
    finally:
        write(default)


def another_default_device():
    return setting(torch.set_default_device, "meta", None)


def another_default_dtype():
    return setting(torch.set_default_dtype, torch.float64, torch.float32)


def deterministic_algorithms():
    return setting(torch.use_deterministic_algorithms, True, False)


def sparse_invariant_checks():
    return torch.sparse.check_sparse_tensor_invariants()


def inside(context):
    """Ours gives in `context` what the built-in gives outside it."""

    def run(case, layer, x, edges, weight):
        found, ours = [], type(layer) is type(case.layer())
        edges = case.graph(edges, len(x))
        for given in None, weight, weight.clone().requires_grad_() * 1:
            with context() if ours else contextlib.nullcontext():
                found += case.step(layer, x * 1, edges, given)
        return found + case.step(layer, x, edges, weight)  # nothing of the context is left

    run.__name__ = context.__name__
    return run


CONTEXTS = (
    Dispatching,
    Overriding,
    mutation_of_saved_tensors,
    saved_tensor_hooks,
    flop_counter,
    another_default_device,
    another_default_dtype,
    deterministic_algorithms,
    sparse_invariant_checks,
)
for context in CONTEXTS:
    scenario(large=True)(inside(context))


@scenario(large=True)
def saved_tensors_really_mutated(case, layer, x, edges, weight):
    with mutation_of_saved_tensors():
        given = x * 1, weight.requires_grad_() * 1
        out = case.call(layer, given[0], edges, given[1])
        for tensor in given:
            tensor.mul_(3)
        return torch.autograd.grad(out.sin().sum(), [x, weight], materialize_grads=True)


@pytest.mark.parametrize(("case", "run"), SCENARIOS)
def test_as_the_builtin(case, run):
    results = []
    for ours in True, False:
        layer = case.layer(ours)
        torch.manual_seed(1)
        results.append(run(case, layer, *case.inputs()))
    agree(*results)


OWN = {
    "exact": lambda m: m.ChebConv(4, 4, 3, variant="laplacian", lambda_max="exact"),
    "ChebIIConv": lambda m: m.ChebIIConv(3),
    "GraphClassifier": lambda m: m.GraphClassifier(4, 4, 2, 3),
}


@pytest.mark.parametrize("name", OWN)
def test_no_context_changes_what_has_no_builtin(fused, name):
    model, (x, edges, weight) = (
        fused.ready(OWN[name](fused.module), torch.float32),
        PRODUCT.inputs(),
    )

    def step(context):
        graph, given = fused.graph(edges.clone(), len(x), [len(x)]), weight.clone().requires_grad_()
        arguments = (x * 1).to(fused.device), graph, (given * 1).to(fused.device)
        with context():
            out = fused.call(model, *arguments)
            return out, *torch.autograd.grad(out.sin().sum(), arguments[::2])

    wanted = step(contextlib.nullcontext)
    for context in CONTEXTS:
        agree(step(context), wanted)


@pytest.mark.parametrize("case", [param(case) for case in LAYERS if case.framework == "dgl"])
def test_integer_features_count_as_floats_in_dgl(case):
    layer, (x, edges, _) = case.layer(), case.inputs()
    codes = F.one_hot(x.argmax(1), case.width)
    for dtype in torch.long, torch.uint8, torch.bool:
        agree(case.step(layer, codes.to(dtype), edges), case.step(layer, codes.float(), edges))


@pytest.mark.parametrize("case", [param(case) for case in LARGE])
def test_no_convolution_once_onednn_is_switched_off(case, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    inputs = case.inputs()
    with Dispatching() as mode:
        actual = case.step(case.layer(), *inputs)
    assert "mm" in mode.seen
    assert "conv" not in mode.seen
    agree(actual, case.step(case.layer(ours=False), *inputs))


def test_large_results_where_mmap_does_not_name_huge_pages(adapter, monkeypatch):
    monkeypatch.delattr(mmap, "MADV_HUGEPAGE", raising=False)
    x, edges = torch.randn(2**16, 8), torch.randint(2**16, (2, 1000))
    layer, weights = adapter.gcn(8, 128, torch.float32, variant="sum"), torch.randn(8, 128)
    with torch.no_grad():
        sums = torch.zeros_like(x).index_add(0, edges[1], x[edges[0]])
        weight, bias = parameters(layer)
        for out, wanted in (
            (adapter(layer, x, edges), torch.addmm(bias, sums, weight[0])),
            (
                gcn_ext.Graph(edges, num_nodes=len(x)).operator("sum") @ (x @ weights),
                sums @ weights,
            ),
        ):
            assert out.nbytes == 2**25
            assert (out - wanted).abs().max() < 1e-4
