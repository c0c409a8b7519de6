"""Import a framework, or say which versions work together, and name an adapter's classes."""

import importlib
from typing import Any

_PAIRINGS = {
    "torch_geometric": "torch 2.2 or later works with `pip install torch-geometric==2.8.1`.",
    "dgl": (
        "On Python 3.11 or older, `pip install torch==2.13.0 dgl==1.1.3 packaging` works. DGL 2 "
        "needs the torch that it was built for, such as `pip install torch==2.2.1 dgl==2.1.0 "
        "torchdata==0.7.1 'numpy<2' pandas pydantic pyyaml`."
    ),
}


def require(name: str) -> None:
    try:
        importlib.import_module(name)
    except Exception as error:  # a mismatched DGL raises OSError or RuntimeError
        message = f"gcn_ext could not import `{name}` ({error!r}). {_PAIRINGS[name]}"
        raise ImportError(message, name=name) from error


def publish(namespace: dict[str, Any]) -> None:
    """Make pickles name a package's classes by their public path, which outlives any move."""
    for name in namespace["__all__"]:
        if isinstance(namespace[name], type):
            namespace[name].__module__ = namespace["__name__"]
