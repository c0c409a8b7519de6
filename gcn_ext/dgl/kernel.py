"""DGL's fused kernels as a backend."""

import dgl
import torch
from torch import Tensor

from gcn_ext.kernels.sparse import csr
from gcn_ext.kernels.sparse.backend import Backend, Positions
from gcn_ext.runtime.autocast import full_precision
from gcn_ext.runtime.mode import Mode

# DGL's documented constructors check the ids again, and wait for a GPU several times to do so.
_from_coo = getattr(getattr(dgl, "heterograph_index", None), "create_unitgraph_from_coo", None)


class GraphLayout:
    """A DGL graph of our own with one edge per entry, so that the caller's is never touched."""

    reorders = False

    def __init__(self, positions: Positions) -> None:
        (dst, src), shape = (ids.int().contiguous() for ids in positions.listed()), positions.shape
        if _from_coo is None:
            self.graph = dgl.create_block((src, dst), shape[1], shape[0], torch.int32, dst.device)
        else:
            index = _from_coo(2, shape[1], shape[0], src, dst, ["coo", "csc"])
            self.graph = dgl.DGLGraph(index, (["src"], ["dst"]), ["entry"])
        self.graph.create_formats_()  # now, since threads would race to build them on first use
        self.hidden_bytes = 16 * len(src)  # for the cache, which cannot see into DGL's arrays

    def load(self, values: Tensor | None) -> tuple["GraphLayout", Tensor | None]:
        if values is None:
            return self, None
        return self, (values.unsqueeze(-1) if values.ndim > 1 else values).contiguous()

    def sddmm(self, left: Tensor, right: Tensor) -> Tensor:
        operation = "mul" if left.ndim > 2 and left.size(-1) == 1 else "dot"
        return dgl.ops.gsddmm(self.graph, operation, right, left).squeeze(-1)


@full_precision
def _multiply(x: Tensor, matrix: tuple[GraphLayout, Tensor | None]) -> Tensor:
    layout, values = matrix
    return dgl.ops.gspmm(layout.graph, "copy_lhs" if values is None else "mul", "sum", x, values)


# On a GPU, "mul" gathers the values again at each call, into memory that it allocates afresh.
_BACKEND = Backend(GraphLayout, _multiply, broadcasts=True, skips_ones=True)


def backend(device: torch.device, mode: Mode) -> Backend:
    """DGL's kernels, unless torch is on a side stream, which DGL 1.1 does not follow."""
    if device.type != "cuda":
        return _BACKEND
    is_default = torch.cuda.current_stream(device) == torch.cuda.default_stream(device)
    return _BACKEND if is_default else csr.BACKEND
