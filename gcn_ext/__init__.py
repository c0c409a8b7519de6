"""Fast GCN and Chebyshev layers. They are in `gcn_ext.pyg` and `gcn_ext.dgl`."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gcn_ext import dgl, pyg, reference  # noqa: F401
    from gcn_ext.comparison import Report, compare
    from gcn_ext.conversion import convert
    from gcn_ext.functional import degree, lambda_max
    from gcn_ext.kernels.backend import use_kernel
    from gcn_ext.kernels.cache import clear_cache

__version__ = "0.1.0"
__all__ = ["Report", "clear_cache", "compare", "convert", "degree", "lambda_max", "use_kernel"]

# Loaded on first use, so that importing the package needs neither SciPy nor a framework.
_HOMES = {
    "Report": "comparison",
    "compare": "comparison",
    "convert": "conversion",
    "degree": "functional",
    "lambda_max": "functional",
    "use_kernel": "kernels.backend",
    "clear_cache": "kernels.cache",
}


def __getattr__(name: str) -> Any:
    if name in ("pyg", "dgl", "reference"):
        return importlib.import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
