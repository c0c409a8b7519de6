"""What a backend supplies, and which one is in use."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from gcn_ext.core import checks


class Layout(Protocol):
    """The positions of a sparse matrix's entries, given as int32, in a backend's own storage."""

    def __init__(self, rows: Tensor, columns: Tensor, shape: tuple[int, int]) -> None: ...

    def load(self, values: Tensor) -> Any:
        """The matrix with these values, which come in the order of `rows` and `columns`."""

    def sample(self, left: Tensor, right: Tensor) -> Tensor:
        """The entries of `left @ right.T` at these positions, in the same order."""


class Kernel(NamedTuple):
    """A backend: its storage, and the product of a loaded matrix with dense [N, F] features."""

    layout: type[Layout]
    multiply: Callable[[Any, Tensor], Tensor]


_chosen: ContextVar[str] = ContextVar("gcn_ext_kernel", default="auto")


@contextmanager
def use_kernel(name: str) -> Iterator[None]:
    """Choose the sparse kernel for the layers that this thread calls inside a `with` block.

    Args:
        name: `"auto"` is the tuned kernel on the CPU and the framework's on a GPU.
            `"framework"` is PyG's `spmm` or DGL's `gspmm` on any device.
    """
    checks.choice("name", name, ("auto", "framework"))
    token = _chosen.set(name)
    try:
        yield
    finally:
        _chosen.reset(token)


def uses_framework(x: Tensor) -> bool:
    return not x.is_cpu or _chosen.get() == "framework"
