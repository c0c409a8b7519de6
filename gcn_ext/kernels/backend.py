"""What a backend supplies, and which one is in use."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from gcn_ext import checks
from gcn_ext.kernels.arrays import Array


class Layout(Protocol):
    """The positions of a sparse matrix's entries, in a backend's own storage.

    With `loops`, the entries on the diagonal among the first so many are zeros, and may be skipped.
    """

    @property
    def sorts(self) -> bool:
        """Whether it puts values in another order, which its transpose might not have to."""

    def __init__(self, rows: Array, columns: Array, shape: tuple[int, int], loops: int) -> None: ...

    def load(self, values: Array) -> Any:
        """The matrix with these values, which come in the order of `rows` and `columns`."""

    def sample(self, left: Tensor, right: Tensor) -> Tensor:
        """The entries of `left @ right.T` at these positions, in the same order."""


class Backend(NamedTuple):
    """A storage, and the product of dense [N, F] features with a loaded matrix, without gradients.

    One that `broadcasts` also takes values of [E, C, 1] with features of [N, C, F].
    """

    layout: type[Layout]
    multiply: Callable[[Tensor, Any], Tensor]
    broadcasts: bool = False


_chosen: ContextVar[str] = ContextVar("gcn_ext_kernel", default="auto")
chosen = _chosen.get


@contextmanager
def use_kernel(name: str) -> Iterator[None]:
    """Choose how the products that this thread asks for inside a `with` block are computed.

    Args:
        name: `"auto"` is the tuned kernel on the CPU and the framework's on a GPU.
            `"framework"` is a GPU's route on any device: PyG's `spmm`, DGL's `gspmm`, or outside
            our layers torch's CSR product. `"per_edge"` is plain message passing.
    """
    checks.choice("name", name, ("auto", "framework", "per_edge"))
    token = _chosen.set(name)
    try:
        yield
    finally:
        _chosen.reset(token)


def on_device(like: Tensor) -> bool:
    """Whether to work as on a GPU, where reading a value makes the host wait."""
    return not like.is_cpu or chosen() == "framework"
