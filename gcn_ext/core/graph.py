"""A graph as the caller gave it, and as lists of edges."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from gcn_ext.core import checks, modes

Form = Literal["src_dst", "dst_src", "csr", "csc"]
Kind = Literal["square", "block", "bipartite"]


class GraphInput(NamedTuple):
    """The caller's own tensors, unread. This is what an adapter makes of its framework's graph."""

    form: Form
    ids: tuple[Tensor, ...]  # one [2, E] tensor, or its two rows, or pointers and ids
    num_src: int
    num_dst: int
    kind: Kind = "square"  # in a block, the dst nodes are the first of the src nodes
    weight: Tensor | None = None
    batch: Tensor | None = None
    name: str = "edge_index"

    def ends(self) -> tuple[Tensor, Tensor]:
        """The source and the destination of each edge."""
        first, second = self.ids if len(self.ids) == 2 else self.ids[0].unbind()
        if self.form in ("csr", "csc"):
            first = torch.repeat_interleave(first.diff())
        return (second, first) if self.form in ("dst_src", "csr") else (first, second)

    def check(self) -> None:
        """Read the ids, and raise unless they all fit."""
        checks.size(self.name, self.ids[-1].size(-1) + max(self.num_src, self.num_dst))
        if len(self.ids) == 1 and self.num_src == self.num_dst:
            checks.node_ids(self.name, self.ids[0], self.num_src)
        else:
            for ids, count in zip(self.ends(), (self.num_src, self.num_dst)):
                checks.node_ids(self.name, ids, count)
        if self.batch is not None and count_graphs(self.batch) > 1:
            src, dst = (self.batch.index_select(0, ids.long()) for ids in self.ends())
            if not torch.equal(src, dst):
                raise ValueError(
                    f"`batch` puts the two ends of edge {int((src != dst).nonzero()[0])} in "
                    "different graphs. Pass the `batch` that belongs to these edges."
                )


def read_sparse(matrix: Tensor, name: str) -> GraphInput:
    """Read a `torch.sparse` matrix as [dst, src]."""
    checks.sparse_matrix(name, matrix, fix=".to_dense().to_sparse()")
    form: Form
    index: tuple[Tensor, ...]
    if matrix.layout == torch.sparse_csr:
        form, index, values = "csr", (matrix.crow_indices(), matrix.col_indices()), matrix.values()
    elif matrix.layout == torch.sparse_csc:
        form, index, values = "csc", (matrix.ccol_indices(), matrix.row_indices()), matrix.values()
    elif matrix.is_coalesced() or matrix.requires_grad:
        matrix = matrix.coalesce()
        form, index, values = "dst_src", (matrix.indices(),), matrix.values()
    else:  # Duplicates add up anyway, and coalescing would make a new graph at every call.
        form, index, values = "dst_src", (matrix._indices(),), matrix._values()
    rows, columns = matrix.shape
    kind: Kind = "square" if rows == columns else "bipartite"
    return GraphInput(form, index, columns, rows, kind, values, name=name)


def count_graphs(batch: Tensor) -> int:
    modes.refuse_trace("Counting the graphs in `batch`", "Export the layers without the readout.")
    low, high = torch.stack(torch.aminmax(batch)).tolist() if len(batch) else (0, -1)
    if low < 0 or high >= checks.MAX_SIZE:
        raise IndexError(
            f"`batch` must number the graphs from 0, but holds {low if low < 0 else high}."
        )
    return high + 1


def sum_by(index: Tensor, values: Tensor, size: int) -> Tensor:
    """Add row i of `values` to row `index[i]` of `size` rows of zeros."""
    out = values.new_zeros(size, *values.shape[1:])
    if index.dtype == torch.int32:
        return out.index_add_(0, index, values)
    # Of the two, only scatter_add keeps duplicate indices apart in ONNX.
    if values.dim() > 1:
        index = index.view(-1, *[1] * (values.dim() - 1)).expand_as(values)
    return out.scatter_add(0, index, values)


def align(values: Tensor, dim: int) -> Tensor:
    """Give per-node or per-edge `values` `dim` dimensions, to broadcast against features."""
    for _ in range(dim - values.dim()):
        values = values.unsqueeze(1)
    return values


class Edges(NamedTuple):
    """All or some of the caller's edges."""

    src: Tensor
    dst: Tensor
    where: Tensor | None = None  # their positions, or a mask where shapes must not depend on data

    def select(self, values: Tensor) -> Tensor:
        """These edges' part of `values`, which has one row for each of the caller's edges."""
        if self.where is None:
            return values
        if self.where.dtype == torch.bool:
            return values.masked_fill(~align(self.where, values.dim()), 0)
        return values.index_select(0, self.where)

    def indices(self, diagonal: int | None) -> tuple[Tensor, Tensor]:
        """The rows and columns of a matrix with these edges, then so many diagonal entries."""
        if diagonal is None:
            return self.dst, self.src
        nodes = torch.arange(diagonal, dtype=self.dst.dtype, device=self.dst.device)
        return torch.cat([self.dst, nodes]), torch.cat([self.src, nodes])


class Graph:
    """Edge lists with ids of `dtype`, and the batch. A `padded` one reads no value."""

    def __init__(
        self, given: GraphInput, dtype: torch.dtype = torch.int64, padded: bool = False
    ) -> None:
        src, dst = given.ends()
        self.edges = Edges(src.to(dtype), dst.to(dtype))
        self.num_src, self.num_dst, self._padded = given.num_src, given.num_dst, padded
        self.batch = None if given.batch is None else given.batch.long()
        self.num_graphs, self.readable = 1, not (padded or modes.traced())
        if self.batch is not None:  # where it cannot be read, the number of nodes bounds it
            self.num_graphs = count_graphs(self.batch) if self.readable else self.num_dst
        self._split: tuple[Edges, Edges | None] | None = None
        self._unreached: bool | None = None

    def owners(self) -> Tensor:
        """The graph of each node. Without a batch, that is graph 0."""
        if self.batch is None:
            return self.edges.dst.new_zeros(self.num_dst, dtype=torch.long)
        return self.batch

    def split(self) -> tuple[Edges, Edges | None]:
        """The edges between two nodes, and the self-loops if there may be any."""
        if self._split is None:
            src, dst, _ = self.edges
            is_loop = src == dst
            if self._padded:
                self._split = Edges(src, dst, ~is_loop), Edges(src, dst, is_loop)
            elif modes.traced() or is_loop.any():
                self._split = self._part(~is_loop), self._part(is_loop)
            else:
                self._split = self.edges, None
        return self._split

    def loop_nodes(self) -> Tensor:
        loops = self.split()[1]
        return self.edges.dst[:0] if loops is None else loops.dst

    def _part(self, mask: Tensor) -> Edges:
        where = mask.nonzero().squeeze(1)
        src, dst, _ = self.edges
        return Edges(src.index_select(0, where), dst.index_select(0, where), where)

    def has_unreached_node(self) -> bool:
        """Whether some destination node has no in-edge."""
        if self._unreached is None:
            self._unreached = not self.edges.dst.bincount(minlength=self.num_dst).all()
        return self._unreached


class Matrix(NamedTuple):
    """A sparse matrix: `values` at [edges.dst, edges.src], plus a diagonal."""

    graph: Graph
    edges: Edges
    values: Tensor
    diagonal: Tensor | None = None
    loop_values: Tensor | None = None  # what each of the caller's self-loops gives the diagonal

    def indices(self) -> tuple[Tensor, Tensor]:
        """The row and the column of each entry, with the diagonal last."""
        return self.edges.indices(None if self.diagonal is None else self.graph.num_dst)

    def entries(self) -> Tensor:
        """The value of each entry, in the order of `indices`."""
        return self.values if self.diagonal is None else torch.cat([self.values, self.diagonal])

    def masked(self, mask: Tensor) -> tuple["Matrix", Tensor]:
        """Carry a mask on the caller's edges over to the entries.

        A self-loop shares its entry with the rest of the diagonal, so its factor is applied here.
        """
        if self.diagonal is None:
            return self, mask
        diagonal, loops = self.diagonal, self.graph.split()[1]
        if loops is not None and self.loop_values is not None:
            lost = self.loop_values * (1 - loops.select(mask))
            diagonal = diagonal - sum_by(loops.dst, lost, self.graph.num_dst)
        entry_mask = torch.cat([self.edges.select(mask), mask.new_ones(self.graph.num_dst)])
        return self._replace(diagonal=diagonal), entry_mask

    def pass_messages(self, x: Tensor) -> Tensor:
        """The product with `x`, as plain message passing: gather, scale and sum."""
        dim = max(x.dim(), self.values.dim())
        x = align(x, dim)
        messages = align(self.values, dim) * x.index_select(0, self.edges.src)
        out = sum_by(self.edges.dst, messages, self.graph.num_dst)
        if self.diagonal is None:
            return out
        return out + align(self.diagonal, dim) * x[: self.graph.num_dst]
