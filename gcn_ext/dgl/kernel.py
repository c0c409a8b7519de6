"""DGL's fused kernels as a backend."""

from typing import Any

import dgl
import torch
from torch import Tensor

from gcn_ext import modes
from gcn_ext.kernels import arrays, csr
from gcn_ext.kernels.arrays import Array
from gcn_ext.kernels.backend import Backend

# DGL's documented constructors check the ids again, and wait for a GPU several times to do so.
_from_coo = getattr(getattr(dgl, "heterograph_index", None), "create_unitgraph_from_coo", None)


class GraphLayout:
    """A DGL graph of our own with one edge per entry, so that the caller's is never touched."""

    sorts = False

    def __init__(self, rows: Array, columns: Array, shape: tuple[int, int], loops: int) -> None:
        dst, src = (arrays.tensor(ids).int().contiguous() for ids in (rows, columns))
        if _from_coo is None:
            self.graph = dgl.create_block((src, dst), shape[1], shape[0], torch.int32, dst.device)
        else:
            index = _from_coo(2, shape[1], shape[0], src, dst, ["coo", "csc"])
            self.graph = dgl.DGLGraph(index, (["src"], ["dst"]), ["entry"])
        self.graph.create_formats_()  # now, since threads would race to build them on first use
        self.hidden_bytes = 16 * len(src)

    def load(self, values: Array) -> tuple["GraphLayout", Tensor]:
        return self, arrays.tensor(values).contiguous()

    def sample(self, left: Tensor, right: Tensor) -> Tensor:
        if left.ndim > 2 and left.size(-1) == 1:
            return dgl.ops.gsddmm(self.graph, "mul", right, left)
        found = dgl.ops.gsddmm(self.graph, "dot", right, left)
        return found if left.ndim > 2 else found.flatten()


@modes.full_precision
def _multiply(x: Tensor, matrix: tuple[Any, Tensor]) -> Tensor:
    return dgl.ops.gspmm(matrix[0].graph, "mul", "sum", x, matrix[1])


_BACKEND = Backend(GraphLayout, _multiply, broadcasts=True)


def backend(x: Tensor) -> Backend:
    """DGL's kernels, unless torch is on a side stream, which DGL 1.1 does not follow."""
    if x.is_cuda and torch.cuda.current_stream(x.device) != torch.cuda.default_stream(x.device):
        return csr.BACKEND
    return _BACKEND
