"""Fast products with a graph's matrices. The layers are in `gcn_ext.pyg` and `gcn_ext.dgl`."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gcn_ext import dgl, distributed, pyg, reference  # noqa: F401
    from gcn_ext.functional import chebyshev_coefficients, degree, lambda_max, polynomial
    from gcn_ext.graph.cache import clear_cache
    from gcn_ext.graph.graph import Graph
    from gcn_ext.nn.dropout import Dropout, dropout
    from gcn_ext.operator.operator import Operator
    from gcn_ext.runtime.mode import use_kernel
    from gcn_ext.tools.comparison import compare
    from gcn_ext.tools.conversion import convert, revert
    from gcn_ext.tools.report import Report

__version__ = "0.3.0"
__all__ = [
    "Dropout",
    "Graph",
    "Operator",
    "Report",
    "chebyshev_coefficients",
    "clear_cache",
    "compare",
    "convert",
    "degree",
    "dropout",
    "lambda_max",
    "polynomial",
    "revert",
    "use_kernel",
]

# Loaded on first use, so that importing the package needs neither SciPy nor a framework.
_HOMES = {
    "Graph": "graph.graph",
    "Operator": "operator.operator",
    "Report": "tools.report",
    "compare": "tools.comparison",
    "convert": "tools.conversion",
    "revert": "tools.conversion",
    "chebyshev_coefficients": "functional",
    "polynomial": "functional",
    "degree": "functional",
    "lambda_max": "functional",
    "Dropout": "nn.dropout",
    "dropout": "nn.dropout",
    "use_kernel": "runtime.mode",
    "clear_cache": "graph.cache",
}


def __getattr__(name: str) -> Any:
    if name in ("pyg", "dgl", "distributed", "reference"):
        return importlib.import_module(f"{__name__}.{name}")
    if name in _HOMES:
        module = importlib.import_module(f"{__name__}.{_HOMES[name]}")
        return globals().setdefault(name, getattr(module, name))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
