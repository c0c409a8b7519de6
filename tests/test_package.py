"""Imports, and checkpoints that every later release must load."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from adapters import close
from strategies import PATH

import gcn_ext

PACKAGE = Path(gcn_ext.__file__).parent
CHECKPOINTS = Path(__file__).parent / "checkpoints"
ADAPTERS = "torch_geometric", "dgl", "gcn_ext.pyg", "gcn_ext.dgl"
MODULES = {
    "gcn": lambda a: a.gcn(3, 2),
    "cheb": lambda a: a.cheb(3, 2, 3),
    "temporal": lambda a: a.module.TemporalChebConv(3, 2, 3, bias=True),
    "GCN": lambda a: a.module.GCN(3, 4, 3, 2),
    "ChebNet": lambda a: a.module.ChebNet(3, 4, 2, 2),
    "GraphClassifier": lambda a: a.module.GraphClassifier(3, 4, 3, 2),
}


def python(code, without):
    hide = f"import sys; sys.modules.update(dict.fromkeys({without!r}))\n"
    return subprocess.run([sys.executable, "-c", hide + code], capture_output=True, text=True)


def test_importing_needs_torch_alone_and_a_missing_framework_names_a_pairing():
    code = (
        "import gcn_ext; gcn_ext.reference\n"
        "for name in 'pyg', 'dgl':\n"
        "    try: getattr(gcn_ext, name)\n"
        "    except ImportError as error: print(error)"
    )
    printed = python(code, without=["scipy", "xxhash", "torch_geometric", "dgl"]).stdout
    assert "torch-geometric==2.8.1" in printed
    assert "torch==2.13.0 dgl==1.1.3" in printed


def test_each_adapter_works_without_the_other_framework(adapter):
    other, call = {
        "pyg": ("dgl", "x, torch.tensor([[0], [1]])"),
        "dgl": ("torch_geometric", "__import__('dgl').graph(([0], [1])), x"),
    }[adapter.name]
    code = "import torch, gcn_ext; x = torch.ones(2, 3); "
    code += f"gcn_ext.convert(gcn_ext.{adapter.name}.GCN(3, 4, 2))({call})"
    done = python(code, without=[other])
    assert done.returncode == 0, done.stderr


def above(*folders):
    return *ADAPTERS, *[f"gcn_ext.{folder}" for folder in (*folders, "tools")]


@pytest.mark.parametrize(
    ("part", "forbidden"),
    [
        ("runtime/*.py", above("core", "kernels", "graph", "operator", "nn")),
        ("core/[!m]*.py", above("runtime", "kernels", "graph", "operator", "nn")),
        ("kernels/**/*.py", above("graph", "operator", "nn")),
        ("graph/*.py", above("kernels", "operator", "nn")),
        ("operator/*.py", above("nn")),
        ("nn/*.py", above()),
        ("pyg/**/*.py", ("dgl", "gcn_ext.dgl")),
        ("dgl/**/*.py", ("torch_geometric", "gcn_ext.pyg")),
        ("reference.py", ("torch_geometric", "dgl", "gcn_ext")),
    ],
)
def test_imports_point_one_way(part, forbidden):
    """Those under `if TYPE_CHECKING` do not count: `Graph.operator` names what it returns."""
    statements = [s for file in PACKAGE.glob(part) for s in ast.parse(file.read_bytes()).body]
    statements = [s for s in statements if not ast.unparse(s).startswith("if TYPE_CHECKING")]
    nodes = [node for statement in statements for node in ast.walk(statement)]
    names = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    names += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    assert names
    assert not [name for name in names if name.startswith(forbidden)]


def test_every_drop_in_is_exported_so_that_convert_finds_it(adapter):
    files = PACKAGE.glob(f"{adapter.name}/layers/*.py")
    classes = [node for file in files for node in ast.parse(file.read_bytes()).body]
    names = {getattr(node, "name", "") for node in classes if "= DropIn(" in ast.unparse(node)}
    assert "ChebConv" in names
    assert names <= set(adapter.module.__all__)


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize("file", sorted(CHECKPOINTS.glob("*.pt")), ids=lambda file: file.stem)
def test_stored_checkpoints_load_and_give_their_stored_output(adapter, name, file):
    """Each file maps "<adapter>.<module>" to (state_dict, x, output on PATH). Never rewrite one."""
    state, x, wanted = torch.load(file, weights_only=True)[f"{adapter.name}.{name}"]
    module = adapter.ready(MODULES[name](adapter))
    module.load_state_dict(state)
    close(adapter(module, x, PATH), wanted)


def test_models_stored_whole_open_and_give_their_stored_output(adapter):
    """Each file maps a label to (module, x, output on PATH). Never rewrite one."""
    files = sorted(CHECKPOINTS.glob(f"whole/*-{adapter.name}.pt"))
    assert files
    for file in files:
        for module, x, wanted in torch.load(file, weights_only=False).values():
            close(adapter(adapter.ready(module), x, PATH), wanted)
            assert repr(module)
            adapter(module.train(), x, PATH).sum().backward()
            module.reset_parameters()
