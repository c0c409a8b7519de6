"""Without any one of another library's private names, a call is right or says what is wrong.

Those libraries need their own names, so each is hidden from gcn_ext's code alone.
"""

import ast
import contextlib
import functools
import importlib
import json
import pkgutil
import re
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from adapters import close
from conftest import INSTALLED
from scipy.sparse import _sparsetools
from test_drop_in import LAYERS, PRODUCT, Case, agree, hooks
from test_memory import forked, output_of
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import checkpoint

import gcn_ext

WHEN = "forward_pre", "forward", "backward_pre", "backward"
STAGES = "propagate", "message", "aggregate", "message_and_aggregate"
IN_MODULES = [
    "torch._C:_is_tracing",
    "torch._C:_is_any_autocast_enabled",
    "torch._C:_are_functorch_transforms_active",
    "torch._C._autograd:_get_current_graph_task_keep_graph",
    "torch._C._autograd:_top_saved_tensors_default_hooks",
    "torch._C._dynamo.eval_frame:get_eval_frame_callback",
    "torch._C:_len_torch_dispatch_stack",
    "torch._C:_get_dispatch_mode",
    "torch._C:_TorchDispatchModeKey",
    "torch.autograd.forward_ad:_current_level",
    "torch.utils._python_dispatch:_get_current_dispatch_mode_stack",
    "torch.utils._python_dispatch:_disable_current_modes",
    "torch.utils.checkpoint:_CachingTorchDispatchMode",
    "torch.utils.checkpoint:_CachedTorchDispatchMode",
    *(f"torch.nn.modules.module:_global_{when}_hooks" for when in WHEN),
    "scipy.sparse._sparsetools:coo_tocsr",
    "scipy.sparse._sparsetools:coo_matmat_dense",
    *["scipy.sparse._sparsetools:coo_matvec"] * hasattr(_sparsetools, "coo_matmat_dense"),
    *["dgl.heterograph_index:create_unitgraph_from_coo"] * INSTALLED["dgl"],
]
# Ours go on without these.
OPTIONAL = {
    "pyg": [
        *("_parameters", "_modules", "_indices", "_values"),
        *(f"_{when}_hooks" for when in WHEN),
        *(f"_{stage}_{when}_hooks" for stage in STAGES for when in WHEN[:2]),
    ],
    "dgl": ["_parameters", "_forward_hooks", "_graph", "_edge_frames", "_batch_num_nodes"],
}
# These hold a layer's options, without which there is no answer.
NEEDED = {
    "pyg": ["_edge_mask", "_apply_sigmoid", "_user_args", "_fused_user_args"],
    "dgl": [
        *("_norm", "_k", "_alpha", "_activation", "_in_feats", "_out_feats"),
        *("_allow_zero_in_degree", "_cached"),
    ],
}


def hiding(cls, name, asked):
    """A `__getattribute__` for `cls`, with which gcn_ext finds no `name`."""
    find = cls.__getattribute__

    def hidden(self, wanted):
        if wanted == name and sys._getframe(1).f_globals["__name__"].startswith("gcn_ext"):
            asked.append(name)
            raise AttributeError(name)
        return find(self, wanted)

    return hidden


def tasks():
    """A call in each state that gcn_ext needs a private name to recognise."""
    cases = [Case("pyg.GCNConv")] * INSTALLED["pyg"] + [Case("dgl.GraphConv")] * INSTALLED["dgl"]
    torch.manual_seed(0)
    x, edges, weight = PRODUCT.inputs()
    product, other = PRODUCT.layer(), edges.flip(0)

    def run(x, edges=edges, weight=weight):
        return product(x, edges, weight).sin()

    def twice():
        loss = run(x, edges, learnable := weight.clone().requires_grad_()).sum()
        return [
            torch.autograd.grad(loss, learnable, retain_graph=keep)[0] for keep in (True, False)
        ]

    def dual():
        with forward_ad.dual_level():
            return [forward_ad.unpack_dual(run(forward_ad.make_dual(x, x.cos()))).tangent]

    def selective():
        contexts = functools.partial(
            checkpoint.create_selective_checkpoint_contexts,
            lambda *_, **__: checkpoint.CheckpointPolicy.MUST_SAVE,
        )
        out = checkpoint.checkpoint(run, x, edges.clone(), use_reentrant=False, context_fn=contexts)
        return torch.autograd.grad(out.sum(), x)

    def layers(kernel):
        with gcn_ext.use_kernel(kernel):
            return [t for case in cases for t in case.step(case.layer(), x, edges, weight)]

    def global_hooks():
        found = []
        for when in "forward_pre", "forward", "full_backward_pre", "full_backward":
            calls = []
            with getattr(hooks, f"register_module_{when}_hook")(lambda *_, c=calls: c.append(0)):
                found += [*layers("auto"), torch.tensor(len(calls))]
        return found

    found = {
        "layers": lambda: layers("auto") + layers("framework"),
        "global hooks": global_hooks,
        "two backward passes": twice,
        "a sorted graph": lambda: [run(x.repeat(1, 300))[:, :3]],
        "exact λ": lambda: [torch.as_tensor(gcn_ext.lambda_max(edges, weight))],
        "vmap": lambda: [torch.vmap(run)(torch.stack([x, 2 * x]))],
        "dual": dual,
        "jacobian": lambda: [torch.autograd.functional.jacobian(run, x, vectorize=True).sum(0)],
        "jit.trace": lambda: [torch.jit.trace(run, (x, edges), check_trace=False)(x, other)],
        "make_fx": lambda: [make_fx(lambda *a: run(*a))(x, edges, weight)(x, other, weight)],
        "a bad id": lambda: [run(x, edges - 1)],
    }
    if hasattr(checkpoint, "create_selective_checkpoint_contexts"):
        found["selective checkpointing"] = selective
    return found


def results_without(path):
    """It imports gcn_ext's modules for the first time, so it needs a process of its own."""
    asked, found = [], {}
    if path:
        module, name = pkgutil.resolve_name(path.split(":")[0]), path.split(":")[1]
        hidden = hiding(type(module), name, asked)
        module.__class__ = type("Lacking", (type(module),), {"__getattribute__": hidden})
    for label, task in tasks().items():
        try:
            found[label] = torch.cat([t.flatten() for t in task()]).tolist()
        except Exception as error:
            found[label] = f"{type(error).__name__}: {error}"
    return found, bool(asked)


@functools.cache
def results():
    return output_of(__file__)


@pytest.mark.skipif(sys.platform != "linux", reason="it relies on fork")
@pytest.mark.parametrize("path", IN_MODULES)
def test_without_a_name_in_a_module(path):
    (actual, asked), (wanted, _) = results()[path], results()[""]
    assert asked
    for label, values in wanted.items():
        if label == "a bad id":
            assert re.search("Error: .*(node|index) -1", str(actual[label]))
        elif isinstance(actual[label], str):
            assert path.split(":")[1] in actual[label], f"{label}: {actual[label]}"
        else:
            close(torch.tensor(actual[label]), torch.tensor(values), 1e-5)


def calls(case):
    """Results that depend on the layer's options and hooks, and on the graph's current edges."""
    layer, (x, edges, weight) = gcn_ext.convert(case.layer(ours=False)), case.inputs()
    if case.framework == "dgl":
        graph = case.graph(edges, len(x))
        yield case.call(layer, x, graph)
        graph.add_edges(0, 1)
        yield case.call(layer, x, graph)
        relations = {("a", "to", "a"): tuple(edges), ("a", "from", "a"): tuple(edges.flip(0))}
        yield case.call(layer, x, importlib.import_module("dgl").heterograph(relations)["to"])
        yield repr(layer)
        return
    uncoalesced = torch.sparse_coo_tensor(edges.flip(0), weight, (12, 12))
    yield case.call(layer, x, uncoalesced)
    for stage in STAGES:
        with getattr(layer, f"register_{stage}_forward_hook")(lambda _, __, out: 2 * out):
            yield case.call(layer, x, uncoalesced if stage == STAGES[-1] else edges)
    with layer.lin.register_forward_hook(lambda _, __, out: 2 * out):
        yield case.call(layer, x, edges)
    explaining = importlib.import_module("torch_geometric.explain.algorithm.utils")
    explaining.set_masks(layer, weight, edges)
    yield case.call(layer, x, edges)
    yield case.call(gcn_ext.revert(layer), x, edges)


@pytest.mark.parametrize(
    ("framework", "name"),
    [
        pytest.param(framework, name, marks=getattr(pytest.mark, framework))
        for framework in OPTIONAL
        for name in OPTIONAL[framework] + NEEDED[framework]
    ],
)
def test_without_an_attribute(framework, name):
    owners, asked = [torch.nn.Module, torch.Tensor], []
    owners += [importlib.import_module("dgl").DGLGraph] if framework == "dgl" else []
    for case in LAYERS[:1] if framework == "pyg" else [c for c in LAYERS if c.framework == "dgl"]:
        wanted = list(calls(case))
        with contextlib.ExitStack() as stack:
            for cls in owners:
                stack.enter_context(
                    mock.patch.object(cls, "__getattribute__", hiding(cls, name, asked))
                )
            try:
                agree(list(calls(case)), wanted)
            except AttributeError as error:
                if name in OPTIONAL[framework] or name not in str(error):
                    raise
    assert asked or name == "_out_feats"


def test_without_a_tensors_version_a_stale_operator_is_still_refused():
    weight, asked = torch.nn.Parameter(torch.ones(2)), []
    hidden = hiding(torch.Tensor, "_version", asked)
    with mock.patch.object(torch.Tensor, "__getattribute__", hidden):
        M = gcn_ext.Graph(torch.tensor([[0, 1], [1, 0]]), weight).operator("sum")
        (M @ torch.ones(2)).sum().backward()
        torch.optim.SGD([weight], 0.5).step()
        with pytest.raises(RuntimeError, match="changed in place"):
            (M @ torch.ones(2)).sum().backward()
    assert asked


def test_without_torchs_flag_an_export_is_still_recognised(monkeypatch):
    from gcn_ext.runtime import private  # not at the top, as `results_without` must import it first

    monkeypatch.delattr(torch.compiler, "_is_exporting_flag", raising=False)
    for answer in False, True:
        monkeypatch.setattr(private, "_may_be_exporting", lambda answer=answer: answer)
        assert private.is_exporting() is answer


def test_every_private_name_in_the_source_is_listed_here():
    used, own = set(), set()
    for file in Path(gcn_ext.__file__).parent.rglob("*.py"):
        own.add(file.stem)
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
                own.add(node.name)
            elif isinstance(getattr(node, "ctx", None), ast.Store):
                own.add(getattr(node, "id", None) or getattr(node, "attr", None))
            elif isinstance(node, ast.Attribute):
                used.add(node.attr)
            elif isinstance(node, ast.ImportFrom):
                used.update(node.module.split("."), (alias.name for alias in node.names))
            elif isinstance(node, ast.Call) and re.search("attr$|_find$", ast.unparse(node.func)):
                texts = [arg.value for arg in node.args if isinstance(arg, ast.Constant)]
                used.update(part for text in texts for part in str(text).split("."))
    listed = set(re.findall(r"\w+", str([IN_MODULES, OPTIONAL, NEEDED])))
    foreign = {name for name in used - own if re.match("_[^_]", name)}
    # A named tuple's are public, and test_twins.py saves and loads without `_metadata`.
    # The two tests above cover the next two, and test_pyg_fusion.py the three after those. Without
    # the last two, `use_kernel` does not reach a checkpoint's second run on a GPU.
    assert foreign - listed == {
        "_make",
        "_replace",
        "_metadata",
        "_version",
        "_is_exporting_flag",
        "_make_wrapper_subclass",
        "_set_storage_data_ptr_access_error_msg",
        "_cdata",
        "_is_key_in_tls",
        "_get_obj_in_tls",
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    frameworks = ["torch_geometric.nn"] * INSTALLED["pyg"] + ["dgl.nn"] * INSTALLED["dgl"]
    for name in "scipy.sparse.csgraph", "scipy.sparse.linalg", "torch._dynamo", *frameworks:
        importlib.import_module(name)
    # These load parts of torch, which each copy would otherwise load again.
    make_fx(lambda x: torch.func.jvp(torch.sin, (x,), (x,)))(torch.ones(1))
    print(json.dumps({path: forked(results_without, path) for path in ["", *IN_MODULES]}))
