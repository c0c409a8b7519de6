"""Turn a caller's tensors into checked copies, or find the copies that an earlier call made.

On the CPU, unchanged contents are known by their hash. On a device they are compared where they
are, and that shares one flag with all the checks, so a call makes the host wait at most once.
"""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from gcn_ext import checks, modes
from gcn_ext.kernels import arrays, backend, cache
from gcn_ext.kernels.pattern import Complete, Kind, Pattern

# How ids lie: as one [2, E] tensor or its two rows, or compressed, with an optional permutation.
Form = Literal["src_dst", "dst_src", "csr", "csc"]

PLAIN = (Tensor, torch.nn.Parameter)  # a subclass expects to see, and may lack, each operation
_NUMPY_BELOW = 4096  # edges; NumPy's calls cost less than torch's, and its loops more
_LARGEST = torch.finfo(torch.float32).max
_UNSIGNED = {torch.int64: np.uint64, torch.int32: np.uint32}
_BYTES_PER_EDGE = 60  # for earlier sets of weights, which leaves room for the latest


class Snapshot:
    """What a `Graph` holds: edges, weights and batch, and the matrices made from them.

    In a trace it holds the caller's own tensors, and is not `checked`. It also holds learnable
    weights themselves, for one call. Either way it has no `memo`.
    """

    held = False  # whether a user's `Graph` has held it

    def __init__(
        self,
        edges: Pattern,
        weight: Tensor | None = None,
        batch: Tensor | None = None,
        checked: bool = True,
        signed: bool = False,
    ) -> None:
        self.edges, self.weight, self.batch, self.checked = edges, weight, batch, checked
        # Whether some weight, in any process, may be negative or past float32's range.
        self.signed = signed or (not edges.local and weight is not None)
        self.memo: dict[Any, Any] | None = {} if checked else None
        self.earlier: list[Any] = []  # the cache's keys for these edges with other weights

    def unkept(self) -> "Snapshot":
        """This graph for a trace or a transform, in which nothing may be stored."""
        edges = self.edges.tensors()
        edges = edges.like(edges.src, edges.dst)
        return Snapshot(edges, self.weight, self.batch, False, self.signed)

    def weighted(self, weight: Tensor) -> "Snapshot":
        """This graph with other weights, which are not kept."""
        other = Snapshot(self.edges, weight, self.batch, self.checked, self.signed)
        other.memo = None
        return other

    def viewed(self, kind: Kind, reverse: bool) -> "Snapshot":
        """This graph as another kind, or with its edges reversed."""
        if not self.edges.local:
            raise ValueError(
                "A shard holds the edges that end at its nodes, so it takes neither a pair of "
                "features nor the reversed `flow`. Shard `edge_index.flip(0)`, and use "
                "`flow='source_to_target'`."
            )
        edges, weight = self.edges.tensors(), self.weight
        other = edges.like(*(edges.src, edges.dst)[:: -1 if reverse else 1])
        other.kind = kind
        if reverse:
            other.num_src, other.num_dst = edges.num_dst, edges.num_src
            weight = weight.mT if weight is not None and isinstance(edges, Complete) else weight
        found = Snapshot(other, weight, self.batch, self.checked and modes.eager(), self.signed)
        return found if self.memo is not None or weight is None else found.weighted(weight)

    def listed(self) -> "Snapshot":
        """This graph as a list of edges."""
        if not isinstance(self.edges, Complete):
            return self
        assert self.weight is not None
        return Snapshot(*self.edges.listed(self.weight), self.batch, False, self.signed)

    def owners(self) -> Tensor:
        """The graph of each node. Without a batch, that is graph 0."""
        if self.batch is not None:
            return self.batch.to(torch.long, copy=True)  # `dgl_batch` writes to its own
        return self.edges.tensors().dst.new_zeros(self.edges.num_dst, dtype=torch.long)

    def num_graphs(self) -> int:
        """Where `batch` cannot be read, the number of nodes bounds it."""
        if self.batch is None:
            return 1
        readable = modes.readable(self.batch)
        return checks.graph_count(self.batch) if readable else self.edges.num_dst


def live(like: Tensor) -> bool:
    """Whether `like` holds values now, which may be read, and what is made of them kept."""
    if not modes.eager() or type(like) not in PLAIN:
        return False
    return not (like.is_meta or modes.capturing(like))


def read(
    ids: tuple[Tensor, ...],
    form: Form,
    sizes: tuple[int, int] | None,
    kind: Kind = "square",
    weight: Tensor | None = None,
    batch: Tensor | None = None,
    name: str = "edge_index",
) -> Snapshot:
    """The graph of `ids` on `sizes` sources and destinations, by default as many as they name."""
    last = ids[len(ids) > 1]
    if not (modes.eager() and type(last) is Tensor and not backend.on_device(last)):
        otherwise = _read_on_device if live(last) and backend.on_device(last) else _unchecked
        return otherwise(ids, form, sizes, kind, weight, batch, name)
    key = last.data_ptr(), last.shape, last.dtype, form, sizes, kind
    if (entry := cache.find(key)) is None:
        checks.size(name, last.shape[-1] + (max(sizes) if sizes else 0))
    record = cache.digest(last) if len(ids) == 1 else [cache.digest(part) for part in ids]
    if entry is not None and entry[0] == record:
        graph = entry[1]
    else:
        graph = Snapshot(_copy(ids, form, sizes or _sizes(ids, name), kind, name))
        cache.store(key, record, graph, last.shape[-1], [last.untyped_storage()])
    return graph if weight is None and batch is None else attach(graph, weight, batch)


def _ends(ids: tuple[Tensor, ...], form: Form) -> tuple[Tensor, Tensor]:
    """The source and the destination of each edge."""
    first, second, *order = ids if len(ids) > 1 else ids[0].unbind()
    if form in ("csr", "csc"):
        first = torch.repeat_interleave(first.diff(), output_size=second.size(0))
    for places in order:
        first, second = (t.new_empty(len(t)).scatter(0, places.long(), t) for t in (first, second))
    return (second, first) if form in ("dst_src", "csr") else (first, second)


def _sizes(ids: tuple[Tensor, ...], name: str) -> tuple[int, int]:
    (index,) = ids
    modes.refuse_recording(index, "Counting the nodes in `edge_index`", "Pass `num_nodes`.")
    count = max(int(index.max()) + 1, 0) if index.numel() else 0
    checks.size(name, index.size(1) + count)
    return count, count


def _check_ids(ends: Sequence[Tensor], sizes: tuple[int, int], name: str) -> None:
    for ids, size in zip(ends, sizes):
        checks.node_ids(name, ids, size)


def _copy(
    ids: tuple[Tensor, ...], form: Form, sizes: tuple[int, int], kind: Kind, name: str
) -> Pattern:
    """Checked 32-bit copies of ids on the CPU."""
    last = ids[len(ids) > 1]
    count = last.shape[-1]
    if 0 < count < _NUMPY_BELOW and last.dtype in _UNSIGNED and form in ("src_dst", "dst_src"):
        if len(ids) == 1:
            both = np.frombuffer(arrays.memory(last := last.contiguous()), _UNSIGNED[last.dtype])
            rows = [both[:count], both[count:]]
        else:
            ids = ids[0].contiguous(), last.contiguous()
            rows = [np.frombuffer(arrays.memory(part), _UNSIGNED[part.dtype]) for part in ids]
        src, dst = rows if form == "src_dst" else rows[::-1]
        # Read without a sign, a negative id is too large as well.
        if src[src.argmax()] < sizes[0] and dst[dst.argmax()] < sizes[1]:
            src, dst = src.astype(np.int32), dst.astype(np.int32)
            return Pattern(src, dst, *sizes, kind, b"\1" in (src == dst).tobytes())
    _check_ids(ends := _ends(ids, form), sizes, name)
    first, second = _narrowed(ends)
    return Pattern(first, second, *sizes, kind, bool((first.numpy() == second.numpy()).any()))


def _narrowed(tensors: Sequence[Tensor]) -> list[Tensor]:
    with modes.lasting():
        return [
            t.to(torch.int32, copy=True, memory_format=torch.contiguous_format) for t in tensors
        ]


def _read_on_device(
    ids: tuple[Tensor, ...],
    form: Form,
    sizes: tuple[int, int] | None,
    kind: Kind,
    weight: Tensor | None,
    batch: Tensor | None,
    name: str,
) -> Snapshot:
    last = ids[len(ids) > 1]
    key = last.data_ptr(), last.shape, last.dtype, form, sizes, kind, len(ids), stream(last)
    if (entry := cache.find(key)) is not None:
        try:
            return attach(entry[1], weight, batch, _differences(entry[0], ids))
        except _Doubt:
            pass
    checks.size(name, last.size(-1) + (max(sizes) if sizes else 0))
    sizes, copies = sizes or _sizes(ids, name), _narrowed(ids)
    with modes.lasting():
        graph = Snapshot(Pattern(*_ends(tuple(copies), form), *sizes, kind))
    ends = _ends(ids, form)
    if len(ids) == 1 and sizes[0] == sizes[1]:
        ends = ids  # type: ignore[assignment]
    outside = [(part.long().clamp(0, n - 1) != part).any() for part, n in zip(ends, sizes)]
    if 0 in sizes:
        _check_ids(ends, sizes, name)
    try:
        found = attach(graph, weight, batch, outside)
    except _Doubt:
        _check_ids(ends, sizes, name)
        raise
    cache.store(key, copies, graph, last.size(-1), [last.untyped_storage()])
    return found


def stream(like: Tensor) -> object:
    """Work that is queued on one CUDA stream may not be finished for another."""
    return torch.cuda.current_stream(like.device) if like.is_cuda else like.device


def _unchecked(
    ids: tuple[Tensor, ...],
    form: Form,
    sizes: tuple[int, int] | None,
    kind: Kind,
    weight: Tensor | None,
    batch: Tensor | None,
    name: str,
) -> Snapshot:
    sizes, ends = sizes or _sizes(ids, name), _ends(ids, form)
    if modes.readable(ids[-1]):
        _check_ids(ends, sizes, name)
    return attach(Snapshot(Pattern(*ends, *sizes, kind), checked=False), weight, batch)


class _Doubt(Exception):
    """One of the flags that came with a request was set."""


def _differences(records: Sequence[Tensor], tensors: Sequence[Tensor]) -> list[Tensor]:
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
            raise _Doubt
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
        found = Snapshot(graph.edges, *_merged(graph, weight, batch), True, signed)
        found.memo = None
        return found

    on_device = backend.on_device(given[0])
    places = [t if t is None else (t.data_ptr(), t.shape, t.dtype) for t in (weight, batch)]
    key = id(graph), *places, on_device and stream(given[0])
    record: Any = None if on_device else [cache.digest(t) for t in given]
    if (entry := cache.find(key)) is not None:
        changes = _differences(entry[0], given) if on_device else []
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
        raise _Doubt
    if batch is not None and _any(splits):
        checks.graph_count(batch)
        raise ValueError(
            f"`batch` puts the two ends of edge {int((src != dst).nonzero()[0])} in different "
            "graphs. Pass the `batch` that belongs to these edges."
        )
    assert weight is not None
    checks.finite("matrix" if isinstance(graph.edges, Complete) else "edge_weight", weight)
    return True


def read_sparse(matrix: Tensor, name: str) -> tuple[tuple[Tensor, ...], Form, Tensor]:
    """The ids, their form and the values of a `torch.sparse` matrix, read as [dst, src]."""
    checks.sparse_matrix(name, matrix, fix=".to_dense()" + ".to_sparse()" * (matrix.ndim == 2))
    if matrix.layout == torch.sparse_csr:
        return (matrix.crow_indices(), matrix.col_indices()), "csr", matrix.values()
    if matrix.layout == torch.sparse_csc:
        return (matrix.ccol_indices(), matrix.row_indices()), "csc", matrix.values()
    if (
        matrix.is_coalesced()
        or matrix.requires_grad
        or not (hasattr(matrix, "_indices") and hasattr(matrix, "_values"))
    ):
        if not matrix.is_coalesced():
            modes.refuse_capture(matrix, f"Coalescing `{name}`", "Call `coalesce()` beforehand.")
        matrix = matrix.coalesce()
        return (matrix.indices(),), "dst_src", matrix.values()
    # Duplicates add up anyway, and coalescing would make a new graph at every call.
    return (matrix._indices(),), "dst_src", matrix._values()
