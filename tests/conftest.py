import gc
import os
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from adapters import Adapter
from hypothesis import HealthCheck, settings
from strategies import random_graph, undirected

settings.register_profile(
    "quick",
    max_examples=30,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile(
    "deep", settings.get_profile("quick"), max_examples=600, derandomize=False
)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))

INSTALLED = {"pyg": bool(find_spec("torch_geometric")), "dgl": bool(find_spec("dgl"))}
DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
REQUIRED = os.environ.get("GCN_EXT_REQUIRE", "").split()  # any of "pyg", "dgl" and "data"


def pytest_configure():
    have = INSTALLED | {"data": "GCN_EXT_DATA" in os.environ}
    if missing := [name for name in REQUIRED if not have[name]]:
        raise pytest.UsageError(
            f"GCN_EXT_REQUIRE asks for {missing}, whose tests would be skipped."
        )


gc.set_threshold(50_000)  # imports and the compiler make many objects that last


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    """Or each collection of garbage would walk through all of torch, and all the tests."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def quick_seeding():
    """For each kind of GPU that is absent, `manual_seed` formats a stack trace, which is slow."""
    with pytest.MonkeyPatch.context() as patch:
        if DEVICES == ["cpu"] and not torch.backends.mps.is_available():
            for name in "cuda", "xpu", "mtia":
                if hasattr(torch, name):
                    patch.setattr(f"torch.{name}.manual_seed_all", lambda _: None, raising=False)
        yield


def pytest_terminal_summary(terminalreporter):
    for name, installed in INSTALLED.items():
        if not installed:
            terminalreporter.write_line(f"{name} is not installed here, so its tests did not run.")


def pytest_ignore_collect(collection_path):
    """A file such as test_pyg.py imports its framework at the top."""
    return not INSTALLED.get(collection_path.stem.removeprefix("test_").split("_")[0], True) or None


def pytest_runtest_setup(item):
    for name, installed in INSTALLED.items():
        if not installed and item.get_closest_marker(name):
            pytest.skip(f"{name} is not installed")
    if item.get_closest_marker("dgl") and hasattr(item, "callspec"):
        for value in item.callspec.params.values():
            for part in value if isinstance(value, tuple) else [value]:
                if isinstance(part, str) and part.startswith(("cuda", "mps")):
                    if not _dgl_runs_on(part):
                        pytest.skip(f"this build of DGL cannot use {part}")


@cache
def _dgl_runs_on(device):
    """PyPI's DGL has no CUDA, and no DGL has MPS."""
    try:
        import_module("dgl").graph(([0], [0])).to(device).in_degrees()
    except Exception:  # DGL's own error, or whatever a build for another torch raises on import
        return False
    return True


def _adapters(routes):
    return [
        pytest.param(
            (name, device, route), marks=getattr(pytest.mark, name), id=f"{name}-{device}-{route}"
        )
        for name in INSTALLED
        for device in DEVICES
        for route in routes
        if (name, route) != ("dgl", "hooked")
    ]


@pytest.fixture(params=_adapters(["auto"]))
def adapter(request):
    """Each framework on each device, as users get it."""
    return Adapter(*request.param)


@pytest.fixture(params=_adapters(["auto", "framework"]))
def fused(request):
    """The same, on each backend."""
    return Adapter(*request.param)


@pytest.fixture(params=_adapters(["auto", "framework", "per_edge", "hooked"]))
def every_route(request):
    return Adapter(*request.param)


@pytest.fixture
def routes(adapter):
    """`every_route` as a list, for a test whose routes share one example and its reference."""
    names = ["auto", "framework", "per_edge"] + ["hooked"] * (adapter.name == "pyg")
    return [adapter._replace(route=name) for name in names]


@pytest.fixture
def inputs(adapter):
    """The arguments of `adapters.Net`."""
    edges = undirected(random_graph().edge_index)
    return torch.randn(12, 3).double().to(adapter.device), adapter.graph(edges, 12)


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def as_large(request, monkeypatch):
    """The tests' graphs are so tiny that they would otherwise miss the routes of larger ones."""
    if "tiny" not in request.node.name:
        monkeypatch.setattr("gcn_ext.operator.routes.TINY_BELOW", 0)
        monkeypatch.setattr("gcn_ext.operator.routes._DENSE_FROM", 0)


@pytest.fixture
def no_shortcut(monkeypatch):
    """Small graphs take the general way, as large ones do."""
    monkeypatch.setattr("gcn_ext.operator.routes.SHORTCUT_BELOW", 0)


@pytest.fixture
def data():
    if "GCN_EXT_DATA" not in os.environ:
        pytest.skip("GCN_EXT_DATA is not set")
    return Path(os.environ["GCN_EXT_DATA"])


@pytest.fixture
def deterministic(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # torch refuses cuBLAS without it
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)
