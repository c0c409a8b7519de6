"""What every way of storing edges supplies: an edge list, a dense matrix and a shard."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor

from gcn_ext.core.protocols import Kind, Side, Values
from gcn_ext.core.scatter import column, scatter_max
from gcn_ext.graph.numpy_edges import NumpyEdges
from gcn_ext.runtime.autograd import Memo
from gcn_ext.runtime.mode import Mode

if TYPE_CHECKING:
    from gcn_ext.graph.edge_list import EdgeList

Hook = Callable[[Tensor], None]  # on a gradient


class Edges(ABC):
    """Where a graph's edges are. They never change. Each class lays out values in its own way."""

    num_src: int
    num_dst: int
    size: int  # how many places it has for values: its edges, or in a matrix all pairs of nodes
    num_rows: int  # of the features that a caller gives
    kind: Kind  # whether they join one set of nodes or two
    device: torch.device
    tensors: tuple[Tensor, ...]  # those that say where the edges are
    has_loops: bool  # false only if it is known that there is no self-loop
    # Whether a sparse kernel, which checks no index, may see them: they are our own copy, with ids
    # that are known to be in range. Otherwise they belong to one call.
    checked: bool
    on_host: bool  # whether their values can be read without waiting for a GPU
    memo: Memo  # what has been worked out from these edges alone, such as their sorted order
    is_list = False  # true in `EdgeList` and its subclasses alone, which sparse kernels take
    zeros_are_edges = True  # whether an edge of weight 0 counts as an edge
    in_numpy: NumpyEdges | None = None  # the same edges, if they are so few that NumPy is faster

    # The primitives of normalisation. `core.protocols.EdgesLike` says what each one means.

    def where(self, condition: Tensor, yes: Values, no: Values) -> Tensor:
        if not isinstance(yes, Tensor):  # `where` would first make a tensor of it, in each pass
            return no.masked_fill(condition, yes)
        return torch.where(condition, yes, no)

    @abstractmethod
    def ones(self, dtype: torch.dtype) -> Tensor: ...

    @abstractmethod
    def sum_over(self, side: Side, weight: Tensor) -> Tensor: ...

    def count(self, side: Side, weight: Values, dtype: torch.dtype) -> Tensor:
        if self.zeros_are_edges:
            return column(self.sum_over(side, self.ones(dtype)), weight)
        return self.sum_over(side, (weight != 0).to(dtype))

    @abstractmethod
    def at_dst(self, values: Tensor) -> Tensor: ...

    @abstractmethod
    def at_src(self, values: Tensor) -> Tensor: ...

    @abstractmethod
    def zero_loops(self, weight: Tensor) -> Tensor: ...

    @abstractmethod
    def loop_weights(self, weight: Tensor, last: bool) -> tuple[Tensor, Tensor]: ...

    def fill_loops(self, weight: Values, fill: float) -> Tensor | None:
        return None

    # The default λ is made of these two.

    @abstractmethod
    def max_over_in_edges(self, values: Tensor) -> Tensor:
        """For each node, the largest of 0 and of the `values` on its in-edges."""

    def max_per_graph(self, values: Tensor, graph_ids: Tensor, num_graphs: int) -> Tensor:
        """For each graph of a batch, the largest of 0 and of its nodes' `values`."""
        return scatter_max(values, graph_ids, num_graphs, 0)

    # The matrix that has given values on these edges.

    @abstractmethod
    def multiply(self, values: Tensor | None, x: Tensor, transposed: bool) -> Tensor:
        """Its product with `x` in plain torch, which works in every mode."""

    @abstractmethod
    def to_dense(self, values: Tensor, diagonal: Tensor | None) -> Tensor:
        """It as [..., dst, src]."""

    @abstractmethod
    def listed(self, values: Values, mode: Mode) -> tuple["EdgeList", Values]:
        """It as a list of edges and their values. Values that are [E] must keep their order."""

    def stored(self, weight: Tensor | None) -> tuple[tuple[Tensor, ...], Tensor | None]:
        """The ids and the weights that a pickle holds. Only a dense matrix has no ids."""
        self.require_whole("Storing a graph", "Store its edges instead.")
        edges, weight = self.listed(weight, Mode())
        return edges.tensors, weight

    def as_list(self) -> "EdgeList":
        """These edges, which must be a list already."""
        assert self.is_list
        return cast("EdgeList", self)

    def num_edges(self, weight: Tensor | None) -> int:
        return self.size

    def is_per_feature(self, weight: Tensor | None) -> bool:
        """Whether each feature has weights of its own, as DGL allows."""
        return False

    # Copies, each with an empty memo.

    @abstractmethod
    def uncached(self) -> "Edges":
        """The same edges for a call that may keep nothing. They are not `checked`."""

    @abstractmethod
    def to(self, device: torch.device, mode: Mode) -> "Edges": ...

    @abstractmethod
    def viewed(self, kind: Kind, reverse: bool) -> "Edges":
        """The same edges as another kind, and perhaps reversed."""

    def reverse_weight(self, weight: Tensor) -> Tensor:
        """`weight`, laid out for the reversed edges."""
        return weight

    # The rest does nothing unless other processes hold a part of the graph.

    traceable = True  # whether `torch.compile` may trace a call on them
    # Whether this process may skip or add a product because of the contents or the size of its own
    # tensors. Ranks may not, since they must all make the same exchanges.
    decides_alone = True

    def fetch_boundary(self, values: Tensor, intent: object = None) -> Tensor:
        """Values of all sources, given those of the nodes that this process owns."""
        return values

    def return_boundary(self, values: Tensor) -> Tensor:
        """The transpose of `fetch_boundary`, which adds each value to its owner's."""
        return values

    def require_whole(self, what: str, fix: str = "") -> None:
        """Raise if this is only a part of the graph."""
        return

    def barrier(self, flag: bool = False, *intent: object) -> bool:
        """Wait for the other ranks, and return whether any of them has set its `flag`.

        It raises if one of them has met bad input, or has another `intent`: what it is about to do.
        """
        return flag

    def on_all_ranks(self, check: Hook) -> Hook:
        """`check`, made to raise on all ranks if it raises on one."""
        return check

    def finish(self, arguments: Sequence[object], result: object) -> None:
        """End a public call on all ranks."""
        return

    def fail(self, error: Exception) -> None:
        """Tell the other ranks, at their next barrier, that this one has met bad input."""
        return
