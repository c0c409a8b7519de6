"""One graph across the processes of a `torch.distributed` group."""

import itertools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from gcn_ext import checks
from gcn_ext.graph import validation, weights
from gcn_ext.graph.graph import Graph
from gcn_ext.graph.shard import Group, Plan, Shard, all_gather, raise_first_error
from gcn_ext.runtime.autograd import outside_inference_mode
from gcn_ext.runtime.mode import find_mode

__all__ = ["shard"]

T = TypeVar("T")


def shard(
    edge_index: Tensor,
    edge_weight: Tensor | None = None,
    *,
    num_local_nodes: int,
    group: Group = None,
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
    followed = weights.follow(edge_weight, "samples")

    def read() -> tuple[tuple[Tensor, Tensor | None], object]:
        index = validation.edge_index(edge_index)
        size = checks.count("num_local_nodes", num_local_nodes, least=0)
        validation.size("edge_index", 2 * index.size(1) + size)
        weight = None
        if edge_weight is not None:
            weight = validation.edge_weight(edge_weight, index.size(1), index.device)
            checks.finite("edge_weight", weight)
        sort = weight is None, followed is None, weight is not None and weight.requires_grad
        return (index, weight), (size, sort)

    (index, weight), found = _on_all_ranks(read, group, edge_index)
    if len({sort for _, sort in found}) > 1:
        raise ValueError(
            "`edge_weight` must be None on all ranks, constant on all, or learnable on all. A rank "
            "with no edges passes an empty tensor."
        )
    starts = list(itertools.accumulate((size for size, _ in found), initial=0))
    first, stop, (src, dst) = starts[rank], starts[rank + 1], index.long()

    def check() -> tuple[None, bool]:
        validation.node_ids("edge_index", index, starts[-1])
        if len(foreign := dst[(dst < first) | (dst >= stop)]):
            raise IndexError(
                f"`edge_index` has an edge that ends at node {int(foreign[0])}, but this rank owns "
                f"the {stop - first} nodes from {first}. Give each edge to its destination's rank."
            )
        return None, bool((src == dst).any())

    # All ranks must normalise in the same steps, so each acts as if it had any rank's self-loops.
    has_loops, mode = any(_on_all_ranks(check, group, index)[1]), find_mode(index.device)
    with outside_inference_mode():
        remote = ((src < first) | (src >= stop)).nonzero().squeeze(1)
        boundary, slots = src[remote].unique(return_inverse=True)
        sources = (src - first).int().index_put_((remote,), (slots + (stop - first)).int())
        plan = _plan(boundary, starts, first, group)
        edges = Shard(
            sources, (dst - first).int(), stop - first, plan, has_loops, True, not mode.gpu
        )
        copy = None if weight is None or followed else weight.clone()
    return Graph.of(edges, copy, signed=copy is not None).held_copy(followed)


def _on_all_ranks(
    step: Callable[[], tuple[T, object]], group: Group, edge_index: object
) -> tuple[T, list[Any]]:
    """`step` gives a result to keep and one to share. Bad input in it raises on every rank."""
    try:
        kept, shared = step()
    except checks.BAD_INPUT as error:
        all_gather(error, group, edge_index)
        raise
    found = all_gather(shared, group, edge_index)
    raise_first_error(found)
    return kept, found


def _plan(boundary: Tensor, starts: list[int], first: int, group: Group) -> Plan:
    """Tell each rank which of its rows are in this one's sorted `boundary`."""
    received = torch.searchsorted(boundary, boundary.new_tensor(starts)).diff()
    dist.all_to_all_single(sent := torch.empty_like(received), received, group=group)
    rows = boundary.new_empty(int(sent.sum()))
    dist.all_to_all_single(rows, boundary, sent.tolist(), received.tolist(), group)
    return Plan(rows - first, sent.tolist(), received.tolist(), group)
