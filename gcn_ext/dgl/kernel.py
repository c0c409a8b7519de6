"""DGL's fused kernels as a backend."""

from typing import Any

import dgl
import torch
from torch import Tensor

from gcn_ext.kernels.backend import Kernel


class GraphLayout:
    """A DGL graph of our own with one edge per entry, so that the caller's is never touched."""

    def __init__(self, rows: Tensor, columns: Tensor, shape: tuple[int, int]) -> None:
        self.graph = dgl.create_block((columns, rows), shape[1], shape[0], torch.int32, rows.device)
        self.graph.create_formats_()  # now, since threads would race to build them on first use

    def load(self, values: Tensor) -> tuple[Any, Tensor]:
        return self.graph, values

    def sample(self, left: Tensor, right: Tensor) -> Tensor:
        return dgl.ops.gsddmm(self.graph, "dot", right, left).flatten()


def _multiply(matrix: tuple[Any, Tensor], x: Tensor) -> Tensor:
    graph, values = matrix
    return dgl.ops.gspmm(graph, "mul", "sum", x, values)


KERNEL = Kernel(GraphLayout, _multiply)
