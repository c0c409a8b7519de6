"""The edges that end at one rank's nodes, and the exchanges between ranks."""

import contextlib
import zlib
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from gcn_ext.checks import BAD_INPUT
from gcn_ext.core.protocols import Kind
from gcn_ext.core.scatter import axis
from gcn_ext.graph.edge_list import EdgeList
from gcn_ext.graph.edges import Hook
from gcn_ext.runtime.autograd import Context, Gradients, is_recording, release
from gcn_ext.runtime.mode import find_mode

Group: TypeAlias = "dist.ProcessGroup | None"


class Plan(NamedTuple):
    """Which of its rows a rank sends, and how many go to and come from each rank."""

    rows: Tensor
    sent: list[int]
    received: list[int]
    group: Group


class Shard(EdgeList):
    """Its sources are the rank's own nodes, and then the boundary: those that other ranks own."""

    traceable = decides_alone = False

    def __init__(self, src: Tensor, dst: Tensor, num_nodes: int, plan: Plan, *known: bool) -> None:
        super().__init__(src, dst, (num_nodes + sum(plan.received), num_nodes), "square", *known)
        self.num_rows, self.plan = num_nodes, plan

    def with_ends(self, src: Tensor, dst: Tensor) -> "Shard":
        plan = self.plan._replace(rows=self.plan.rows.to(src.device))
        return Shard(src, dst, self.num_dst, plan, self.has_loops, self.checked, self.on_host)

    def viewed(self, kind: Kind, reverse: bool) -> EdgeList:
        raise ValueError(
            "A shard holds the edges that end at its nodes, so it takes neither a pair of "
            "features nor the reversed `flow`. Shard `edge_index.flip(0)`, and use "
            "`flow='source_to_target'`."
        )

    def require_whole(self, what: str, fix: str = "") -> None:
        fix = fix or "Run it in one process, on a subgraph if need be."
        raise ValueError(f"{what} needs the whole graph, but this is a shard. {fix}")

    def fetch_boundary(self, values: Tensor, intent: object = None) -> Tensor:
        return self._exchange(values, False, intent)

    def return_boundary(self, values: Tensor) -> Tensor:
        return self._exchange(values, True, None)

    def _exchange(self, values: Tensor, back: bool, intent: object) -> Tensor:
        mode, nodes = find_mode(values.device), axis(values)
        mode.refuse_recording("A shard", "Record the model on a whole graph instead.")
        return _Exchange.apply(values.movedim(nodes, 0), self, back, intent).movedim(0, nodes)

    def max_per_graph(self, values: Tensor, graph_ids: Tensor, num_graphs: int) -> Tensor:
        self.barrier()
        highest = super().max_per_graph(values.detach(), graph_ids, num_graphs)
        dist.all_reduce(highest, dist.ReduceOp.MAX, self.plan.group)
        ties, nodes = (values == highest).to(values.dtype), axis(values)
        sums = torch.stack([(ties * (values - highest)).sum(nodes, True), ties.sum(nodes, True)])
        # `zero` is 0 in value. It shares the gradient equally among the nodes that tie.
        zero, count = _AllReduce.apply(sums, self.plan.group)
        return highest + zero / count.clamp(min=1)

    def barrier(self, flag: bool = False, *intent: object, error: Exception | None = None) -> bool:
        described = repr([_outline(part) for part in intent])
        code = zlib.crc32(described.encode())  # `hash` differs between processes
        # On the CPU, the ranks agree without waiting for the work that is queued on their GPUs.
        device = "cpu" if "cpu:" in dist.get_backend_config(self.plan.group) else self.device
        flags = torch.tensor([error is not None, code, -code, flag], device=device)
        dist.all_reduce(flags, dist.ReduceOp.MAX, self.plan.group)
        failed, highest, negated_lowest, any_flag = flags.tolist()
        if failed:
            found = all_gather(error, self.plan.group, self.plan.rows)
            if error is None:
                raise_first_error(found)
        elif highest != -negated_lowest:
            raise _known_to_all(
                ValueError(
                    "The ranks disagree on the width, batch or dtype of `x`, on `edge_weight`, "
                    "`variant` or `lambda_max`, on what requires a gradient, on hooks, or on which "
                    "call comes next. Make the same calls on a shard on every rank."
                )
            )
        return bool(any_flag)

    def on_all_ranks(self, check: Hook) -> Hook:
        def together(grad: Tensor) -> None:
            try:
                check(grad)
            except RuntimeError as error:
                self.fail(error)
                raise
            self.barrier()

        return together

    def finish(self, arguments: Sequence[object], result: object) -> None:
        """Ranks must agree on what needs a gradient, or their backward passes would differ."""
        tensors = [value for value in (*arguments, result) if isinstance(value, Tensor)]
        self.barrier(False, is_recording() * sum(t.requires_grad for t in tensors))

    def fail(self, error: Exception) -> None:
        if "_known_to_all" not in vars(error):
            with contextlib.suppress(RuntimeError):  # a lost rank must not hide this error
                self.barrier(error=_known_to_all(error))


def _outline(value: object) -> object:
    """What must be the same on every rank. In a tensor, the number of edges need not be."""
    if not isinstance(value, Tensor):
        return value
    samples = value.ndim > 1 and (value.shape[:-2], value.shape[-1])
    return samples, value.requires_grad and is_recording()


def all_gather(value: object, group: Group, on: object) -> list[object]:
    """Each rank's `value`. An error is sent as its message, since it may not pickle.

    NCCL sends it through the current GPU, so if `on` is a tensor, its GPU is made current.
    """
    if isinstance(value, Exception):
        kind = next(kind for kind in (*BAD_INPUT, RuntimeError) if isinstance(value, kind))
        value = kind(str(value))
    found: list[object] = [None] * dist.get_world_size(group)
    with torch.cuda.device_of(on) if isinstance(on, Tensor) else contextlib.nullcontext():
        dist.all_gather_object(found, value, group)
    return found


def raise_first_error(found: Sequence[object]) -> None:
    for rank, value in enumerate(found):
        if isinstance(value, Exception):
            raise _known_to_all(type(value)(f"On rank {rank}: {value}"))


def _known_to_all(error: Exception) -> Exception:
    """Mark `error`, so that the calls that it passes through do not tell the other ranks again."""
    vars(error)["_known_to_all"] = True
    return error


class _Exchange(torch.autograd.Function):
    """Append the boundary's rows to a rank's own, or `back`, add them to those of their owners."""

    @staticmethod
    def forward(rows: Tensor, edges: Shard, back: bool, intent: object) -> Tensor:
        (ids, sent, received, group), size = edges.plan, edges.num_dst
        edges.barrier(False, back, intent, rows.dtype, rows.shape[1:])
        if back:
            returned = rows.new_empty(len(ids), *rows.shape[1:])
            dist.all_to_all_single(returned, rows[size:].contiguous(), sent, received, group)
            return rows[:size].index_add(0, ids, returned)
        out = rows.new_empty(edges.num_src, *rows.shape[1:])
        out[:size] = rows
        dist.all_to_all_single(out[size:], rows.index_select(0, ids), received, sent, group)
        return out

    @staticmethod
    def setup_context(ctx: Context, inputs: tuple[object, ...], output: Tensor) -> None:
        ctx.call = inputs[1:]

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> Gradients:
        ctx.saved_tensors  # noqa: B018 (it raises torch's own error on a second backward pass)
        edges, back, intent = release(ctx, "call")
        return _Exchange.apply(grad, edges, not back, intent), None, None, None


class _AllReduce(torch.autograd.Function):
    """The sum over all ranks, which is its own transpose."""

    @staticmethod
    def forward(values: Tensor, group: Group) -> Tensor:
        dist.all_reduce(out := values.clone(memory_format=torch.contiguous_format), group=group)
        return out

    @staticmethod
    def setup_context(ctx: Context, inputs: tuple[object, ...], output: Tensor) -> None:
        ctx.group = inputs[1]

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> Gradients:
        return _AllReduce.apply(grad, ctx.group), None
