"""Edges as a dense matrix."""

import torch
from torch import Tensor

from gcn_ext.core.protocols import Kind, Side
from gcn_ext.core.scatter import column
from gcn_ext.graph.edge_list import EdgeList
from gcn_ext.graph.edges import Edges
from gcn_ext.runtime.autocast import full_precision
from gcn_ext.runtime.mode import Mode

SPARSE_BELOW = 0.15  # the share of entries that are not zero, below which a list of edges is faster


@full_precision
def dense_product(x: Tensor, matrix: Tensor, transposed: bool) -> Tensor:
    return (matrix.mT if transposed else matrix) @ x


class DenseEdges(Edges):
    """Every pair of nodes. Values on them are [..., dst, src], and those of nodes [..., N, 1]."""

    tensors, has_loops, zeros_are_edges = (), True, False

    def __init__(self, num_nodes: int, device: torch.device, mode: Mode) -> None:
        self.num_src = self.num_dst = self.num_rows = num_nodes
        self.size, self.kind, self.device, self.memo = num_nodes**2, "square", device, {}
        self.checked, self.on_host = mode.caches, mode.caches and not mode.gpu

    def ones(self, dtype: torch.dtype) -> Tensor:
        return torch.ones(self.num_dst, self.num_src, dtype=dtype, device=self.device)

    def sum_over(self, side: Side, weight: Tensor) -> Tensor:
        return weight.sum(-1 if side == "in" else -2).unsqueeze(-1)

    def at_dst(self, values: Tensor) -> Tensor:
        return values

    def at_src(self, values: Tensor) -> Tensor:
        return values.mT

    def zero_loops(self, weight: Tensor) -> Tensor:
        return weight.diagonal_scatter(weight.new_zeros(weight.shape[:-1]), 0, -2, -1)

    def loop_weights(self, weight: Tensor, last: bool) -> tuple[Tensor, Tensor]:
        loops = weight.diagonal(0, -2, -1).unsqueeze(-1)
        return loops, loops != 0

    def fill_loops(self, weight: Tensor, fill: float) -> Tensor:
        loops = weight.diagonal(0, -2, -1)
        if self.on_host and loops.all():  # which saves a copy of the matrix
            return weight
        return weight.diagonal_scatter(loops.masked_fill(loops == 0, fill), 0, -2, -1)

    def max_over_in_edges(self, values: Tensor) -> Tensor:
        return torch.nn.functional.pad(values, (0, 1)).amax(-1, keepdim=True)

    def multiply(self, values: Tensor | None, x: Tensor, transposed: bool) -> Tensor:
        return dense_product(x, values, transposed)

    def to_dense(self, values: Tensor, diagonal: Tensor | None) -> Tensor:
        if diagonal is None:
            return values
        diagonal = column(diagonal, values).squeeze(-1).expand(values.shape[:-1])
        return values.diagonal_scatter(diagonal, 0, -2, -1)

    def listed(self, values: Tensor, mode: Mode) -> tuple[EdgeList, Tensor]:
        if values.requires_grad or not mode.readable:  # the zeros of a learnable matrix can grow
            nodes = torch.arange(self.num_dst, dtype=torch.int32, device=self.device)
            dst, src = (ids.flatten() for ids in torch.meshgrid(nodes, nodes, indexing="ij"))
        else:
            dst, src = (
                (values if values.ndim == 2 else values.any(0)).nonzero().T.contiguous().int()
            )
        sizes, checked = (self.num_src, self.num_dst), self.checked and mode.caches
        edges = EdgeList(src, dst, sizes, self.kind, True, checked, checked and self.on_host)
        edges.zeros_are_edges = False
        found = values[..., dst, src]
        return edges, found if values.ndim == 2 else found.unsqueeze(-1)

    def stored(self, weight: Tensor | None) -> tuple[tuple[Tensor, ...], Tensor | None]:
        return (), weight

    def num_edges(self, weight: Tensor | None) -> int:
        return 0 if weight is None else int(weight.count_nonzero())

    def uncached(self) -> "DenseEdges":
        return self.to(self.device, Mode())

    def to(self, device: torch.device, mode: Mode) -> "DenseEdges":
        other = DenseEdges(self.num_dst, device, mode)
        other.kind = self.kind
        return other

    def viewed(self, kind: Kind, reverse: bool) -> "DenseEdges":
        other = self.uncached()
        other.kind, other.checked, other.on_host = kind, self.checked, self.on_host
        return other

    def reverse_weight(self, weight: Tensor) -> Tensor:
        return weight.mT
