"""Give checked edges their weights and batch: checked copies, or learnable weights themselves."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gcn_ext import checks, modes
from gcn_ext.kernels import backend, cache
from gcn_ext.kernels.pattern import Complete
from gcn_ext.kernels.snapshot import PLAIN, Snapshot

_LARGEST = torch.finfo(torch.float32).max
_BYTES_PER_EDGE = 60  # for earlier sets of weights, which leaves room for the latest


class Doubt(Exception):
    """One of the flags that came with a request was set."""


def differences(records: Sequence[Tensor], tensors: Sequence[Tensor]) -> list[Tensor]:
    return [(record != tensor).any() for record, tensor in zip(records, tensors)]


def _any(flags: Sequence[Tensor]) -> bool:
    return bool(flags) and bool(flags[0] if len(flags) == 1 else torch.stack(list(flags)).any())


def is_constant(weight: Tensor) -> bool:
    """Whether a copy of `weight` will do."""
    return type(weight) in PLAIN and not (weight.requires_grad and modes.recording())


def attach(
    graph: Snapshot, weight: Tensor | None, batch: Tensor | None, doubts: Sequence[Tensor] = ()
) -> Snapshot:
    """`graph` with this weight or batch too. `doubts` are flags to read back along with ours."""
    given = [t for t in (weight, batch) if t is not None]
    if not given:
        if _any(doubts):
            raise Doubt
        return graph
    if (
        not graph.checked
        or not (modes.eager() and not given[0].is_meta)
        or modes.capturing(given[0])
    ):
        signed = graph.signed or weight is not None
        if modes.readable(given[0]):
            signed = inspect(graph, weight, batch, doubts)
        return Snapshot(graph.unkept().edges, *_merged(graph, weight, batch), False, signed)
    # Weights per feature are too large to copy, and processes must not differ in what they keep.
    copied = weight is None or (is_constant(weight) and not graph.edges.is_per_feature(weight))
    if not copied or not graph.edges.local or graph.memo is None:
        signed = inspect(graph, weight, batch, doubts)
        if copied and weight is not None:
            weight = weight.clone()  # the backward pass reads it again
        found = Snapshot(graph.edges, *_merged(graph, weight, batch), True, signed)
        found.memo = None
        return found

    on_device = backend.on_device(given[0])
    places = [t if t is None else (t.data_ptr(), t.shape, t.dtype) for t in (weight, batch)]
    key = id(graph), *places, on_device and stream(given[0])
    record: Any = None if on_device else [cache.digest(t) for t in given]
    if (entry := cache.find(key)) is not None:
        changes = differences(entry[0], given) if on_device else []
        if (on_device or entry[0] == record) and not _any([*doubts, *changes]):
            return entry[1]
    signed = inspect(graph, weight, batch, doubts)
    with modes.lasting():
        copies = [t if t is None else t.detach().clone() for t in (weight, batch)]
    found = Snapshot(graph.edges, *_merged(graph, *copies), True, signed)
    record = [t for t in copies if t is not None] if on_device else record
    if entry is None:
        cache.trim(graph.earlier, graph, _BYTES_PER_EDGE * given[0].numel())
        graph.earlier.append(key)
    cache.store(
        key, record, found, given[0].numel(), [graph, *[t.untyped_storage() for t in given]]
    )
    return found


def _merged(graph: Snapshot, weight: Tensor | None, batch: Tensor | None) -> tuple[Any, Any]:
    return graph.weight if weight is None else weight, graph.batch if batch is None else batch


def inspect(
    graph: Snapshot, weight: Tensor | None, batch: Tensor | None, doubts: Sequence[Tensor] = ()
) -> bool:
    """Check the weights and the batch, and return whether the graph is then `signed`."""
    signs, splits = [], []
    unread = graph.edges.is_per_feature(weight)  # whoever uses so many looks at them
    if weight is not None and weight.numel() and not unread:
        values = weight.detach()
        low, high = torch.aminmax(values if values.dtype == torch.float64 else values.float())
        signs.append(((low >= 0) & (high <= _LARGEST)).logical_not())
    if batch is not None and batch.numel():
        whole = graph if weight is None else graph.weighted(weight.detach())
        edges = whole.listed().edges.tensors()
        src, dst = (batch[ids.clamp(0, len(batch) - 1)] for ids in (edges.src, edges.dst))
        splits = [(src != dst).any(), (batch < 0).any()]
    if not _any([*doubts, *signs, *splits]):
        return graph.signed or unread
    if _any(doubts):
        raise Doubt
    if batch is not None and _any(splits):
        checks.graph_count(batch)
        raise ValueError(
            f"`batch` puts the two ends of edge {int((src != dst).nonzero()[0])} in different "
            "graphs. Pass the `batch` that belongs to these edges."
        )
    assert weight is not None
    checks.finite("matrix" if isinstance(graph.edges, Complete) else "edge_weight", weight)
    return True


def stream(like: Tensor) -> object:
    """Work that is queued on one CUDA stream may not be finished for another."""
    return torch.cuda.current_stream(like.device) if like.is_cuda else like.device
