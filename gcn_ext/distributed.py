"""One graph across the processes of a `torch.distributed` group."""

import contextlib
import itertools
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from gcn_ext import checks, modes
from gcn_ext.core.graph import Graph
from gcn_ext.kernels import arrays, forms
from gcn_ext.kernels.pattern import Pattern
from gcn_ext.kernels.snapshot import Snapshot

__all__ = ["shard"]

T = TypeVar("T")
_BAD_INPUT = (ValueError, IndexError, TypeError)


def shard(
    edge_index: Tensor,
    edge_weight: Tensor | None = None,
    *,
    num_local_nodes: int,
    group: Any = None,
) -> Graph:
    """This rank's part of a graph. Every rank of the group must call it, and use it alike.

    Layers and operators take the result with this rank's rows of the features, and give this rank's
    rows. Gradients are those of the sum of all ranks' losses. Bad input on one rank raises on all.

    Args:
        edge_index: The edges that end at this rank's nodes, [2, E], with global ids.
        edge_weight: [E], or [B, E] for weights of each sample's own. They may be learnable.
        num_local_nodes: Rank 0 owns the first so many ids, rank 1 the next, and so on.
        group: The process group. By default, all processes.
    """
    if not dist.is_available() or not dist.is_initialized():
        raise ValueError(
            "`shard` needs a process group. Call `torch.distributed.init_process_group` first."
        )
    if (rank := dist.get_rank(group)) < 0:
        raise ValueError("This process is not in `group`. Call `shard` on its members alone.")
    graph = object.__new__(Graph)

    def read() -> tuple[tuple[Tensor, Tensor | None], Any]:
        index = forms.edge_index(edge_index)
        size = checks.count("num_local_nodes", num_local_nodes, least=0)
        checks.size("edge_index", 2 * index.size(1) + size)
        weight = graph._follow(edge_weight, "samples", index.size(1), index.device)
        if weight is not None:
            checks.finite("edge_weight", weight)
        learns = edge_weight is not None and edge_weight.requires_grad
        return (index, weight), (size, (edge_weight is None, weight is None, learns))

    (index, weight), found = _on_all(read, group)
    if len({kind for _, kind in found}) > 1:
        raise ValueError(
            "`edge_weight` must be None on all ranks, constant on all, or learnable on all. A rank "
            "with no edges passes an empty tensor."
        )
    starts = list(itertools.accumulate((size for size, _ in found), initial=0))
    first, stop, (src, dst) = starts[rank], starts[rank + 1], index.long()

    def check() -> tuple[None, bool]:
        checks.node_ids("edge_index", index, starts[-1])
        if len(foreign := dst[(dst < first) | (dst >= stop)]):
            raise IndexError(
                f"`edge_index` has an edge that ends at node {int(foreign[0])}, but this rank owns "
                f"the {stop - first} nodes from {first}. Give each edge to its destination's rank."
            )
        return None, bool((src == dst).any())

    loops = any(_on_all(check, group)[1])  # of all ranks, so that all normalise in the same steps
    with modes.lasting():
        remote = ((src < first) | (src >= stop)).nonzero().squeeze(1)
        boundary, slots = src[remote].unique(return_inverse=True)
        sources = (src - first).int().index_put_((remote,), (slots + (stop - first)).int())
        plan = _plan(boundary, starts, first, group)
        edges = _Shard(sources, (dst - first).int(), stop - first, loops, plan)
        return graph._hold(Snapshot(edges, None if weight is None else weight.clone()))


def _on_all(step: Callable[[], tuple[T, Any]], group: Any) -> tuple[T, list[Any]]:
    """`step` gives a result to keep and one to share. Bad input in it raises on every rank."""
    try:
        kept, shared = step()
    except _BAD_INPUT as error:
        _share(error, group)
        raise
    found = _share(shared, group)
    _raise_first(found)
    return kept, found


def _share(value: Any, group: Any) -> list[Any]:
    if isinstance(value, Exception):  # without what it refers to
        value = next(kind for kind in (*_BAD_INPUT, RuntimeError) if isinstance(value, kind))(
            str(value)
        )
    found: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(found, value, group)
    return found


def _raise_first(found: list[Any]) -> None:
    for rank, value in enumerate(found):
        if isinstance(value, Exception):
            raise _announced(type(value)(f"On rank {rank}: {value}"))


def _announced(error: Exception) -> Exception:
    vars(error)["_announced"] = True
    return error


class _Plan(NamedTuple):
    """Which of its rows a rank sends, and how many go to and come from each rank."""

    rows: Tensor
    sent: list[int]
    received: list[int]
    group: Any


def _plan(boundary: Tensor, starts: list[int], first: int, group: Any) -> _Plan:
    """Tell each rank which of its rows are in this one's sorted `boundary`."""
    received = torch.searchsorted(boundary, boundary.new_tensor(starts)).diff()
    dist.all_to_all_single(sent := torch.empty_like(received), received, group=group)
    rows = boundary.new_empty(int(sent.sum()))
    dist.all_to_all_single(rows, boundary, sent.tolist(), received.tolist(), group)
    return _Plan(rows - first, sent.tolist(), received.tolist(), group)


class _Shard(Pattern):
    """The edges into one rank's nodes. Its sources are those nodes, and then the boundary."""

    local = False

    def __init__(self, src: Tensor, dst: Tensor, size: int, loops: bool, plan: _Plan) -> None:
        super().__init__(src, dst, size + sum(plan.received), size, "square", loops)
        self.plan = plan

    def like(self, src: Tensor, dst: Tensor) -> "_Shard":
        plan = self.plan._replace(rows=self.plan.rows.to(src.device))
        return _Shard(src, dst, self.num_dst, self.loops, plan)

    def spread(self, values: Tensor, watched: bool = False) -> Tensor:
        return self._along_nodes(values, False, watched)

    def gather(self, values: Tensor) -> Tensor:
        return self._along_nodes(values, True)

    def _along_nodes(self, values: Tensor, back: bool, watched: bool = False) -> Tensor:
        modes.refuse_recording(values, "A shard", "Record the model on a whole graph instead.")
        axis = arrays.axis(values)
        return _Exchange.apply(values.movedim(axis, 0), self, back, watched).movedim(0, axis)

    def peak(self, values: Tensor, owner: Tensor, num_graphs: int) -> Tensor:
        self.meet()
        highest = super().peak(values.detach(), owner, num_graphs)
        dist.all_reduce(highest, dist.ReduceOp.MAX, self.plan.group)
        ties, axis = (values == highest).to(values.dtype), arrays.axis(values)
        shares = torch.stack([(ties * (values - highest)).sum(axis, True), ties.sum(axis, True)])
        # The first is 0, and gives each node that attains the peak an equal part of its gradient.
        change, count = _Total.apply(shares, self.plan.group)
        return highest + change / count.clamp(min=1)

    def meet(self, intent: object = None, flag: bool = False, error: Any = None) -> bool:
        code = zlib.crc32(repr(intent).encode())  # `hash` differs between processes
        flags = self.plan.rows.new_tensor([error is not None, code, -code, flag])
        dist.all_reduce(flags, dist.ReduceOp.MAX, self.plan.group)
        failed, highest, lowest, flag = flags.tolist()
        if failed:
            found = _share(error, self.plan.group)
            if error is None:
                _raise_first(found)
        elif highest != -lowest:
            raise _announced(
                ValueError(
                    "The ranks disagree on the width, batch or dtype of `x`, on `edge_weight`, "
                    "`variant` or `lambda_max`, on what requires a gradient, on hooks, or on which "
                    "call comes next. Make the same calls on a shard on every rank."
                )
            )
        return bool(flag)

    def fail(self, error: Exception) -> None:
        if "_announced" not in vars(error):
            with contextlib.suppress(RuntimeError):  # a lost rank must not hide this error
                self.meet(error=_announced(error))


class _Exchange(torch.autograd.Function):
    """Append the boundary's rows to a rank's own, or `back`, add them to those of their owners."""

    @staticmethod
    def forward(rows: Tensor, edges: _Shard, back: bool, watched: bool) -> Tensor:
        (ids, sent, received, group), size = edges.plan, edges.num_dst
        edges.meet((back, watched, rows.dtype, rows.shape[1:]))
        if back:
            returned = rows.new_empty(len(ids), *rows.shape[1:])
            dist.all_to_all_single(returned, rows[size:].contiguous(), sent, received, group)
            return rows[:size].index_add(0, ids, returned)
        out = rows.new_empty(edges.num_src, *rows.shape[1:])
        out[:size] = rows
        dist.all_to_all_single(out[size:], rows.index_select(0, ids), received, sent, group)
        return out

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.call = inputs[1:]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _, (edges, back, watched) = ctx.saved_tensors, modes.last_use(ctx, "call")
        return _Exchange.apply(grad, edges, not back, watched), None, None, None


class _Total(torch.autograd.Function):
    """The sum over all ranks, which is its own transpose."""

    @staticmethod
    def forward(values: Tensor, group: Any) -> Tensor:
        dist.all_reduce(out := values.clone(memory_format=torch.contiguous_format), group=group)
        return out

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.group = inputs[1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Total.apply(grad, ctx.group), None
