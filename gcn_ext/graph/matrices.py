"""Read a graph that comes as a matrix [dst, src]. No framework is imported to do so."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from gcn_ext import checks
from gcn_ext.core.protocols import Kind
from gcn_ext.graph.ids import Form, Ids, Origin
from gcn_ext.runtime.mode import find_mode


def is_pyg_sparse(value: object) -> bool:
    """Whether it is one of the sparse matrices that PyG takes: torch's, or a `SparseTensor`."""
    if isinstance(value, Tensor):
        return value.layout != torch.strided
    return hasattr(value, "sparse_sizes")


def is_sparse(value: object) -> bool:
    """Whether `read_sparse` takes it."""
    return is_pyg_sparse(value) or hasattr(value, "tocoo")


def read_sparse(matrix: Any, name: str, kind: Kind | None = None) -> tuple[Ids, Tensor | None]:
    """The ids and the values of a `torch.sparse` or SciPy matrix, or of a `SparseTensor`."""
    tensors: tuple[Tensor, ...]
    form: Form = "src_dst"
    origin: Origin
    if isinstance(matrix, Tensor):
        (tensors, form, values), shape = _read_torch(matrix, name), matrix.shape
        origin = "torch.sparse"
    elif hasattr(matrix, "sparse_sizes"):
        (dst, src, values), shape, origin = matrix.coo(), matrix.sparse_sizes(), "SparseTensor"
        tensors = src, dst
    else:
        matrix = matrix.tocoo()
        src, dst, values = map(from_numpy, (matrix.col, matrix.row, matrix.data))
        tensors, shape, origin = (src, dst), matrix.shape, "edge_index"
    if values is not None:
        count, device = tensors[-1].size(-1), tensors[0].device
        values = checks.vector(f"{name}.values()", values, count, "edge", device)
    kind = kind or ("square" if shape[0] == shape[1] else "bipartite")
    return Ids(tensors, form, (shape[1], shape[0]), kind, name, origin), values


def _read_torch(matrix: Tensor, name: str) -> tuple[tuple[Tensor, ...], Form, Tensor]:
    checks.sparse_matrix(name, matrix, fix=".to_dense()" + ".to_sparse()" * (matrix.ndim == 2))
    if matrix.layout == torch.sparse_csr:
        return (matrix.crow_indices(), matrix.col_indices()), "csr", matrix.values()
    if matrix.layout == torch.sparse_csc:
        return (matrix.ccol_indices(), matrix.row_indices()), "csc", matrix.values()
    if not matrix.is_coalesced():
        # Duplicates add up anyway, and coalescing would make a new graph at every call. But only
        # coalesced values have a gradient.
        if not matrix.requires_grad and hasattr(matrix, "_indices") and hasattr(matrix, "_values"):
            return (matrix._indices(),), "dst_src", matrix._values()
        fix = "Call `coalesce()` beforehand."
        find_mode(matrix.device).refuse_capture(f"Coalescing `{name}`", fix)
    matrix = matrix.coalesce()
    return (matrix.indices(),), "dst_src", matrix.values()


def from_numpy(value: Any) -> Any:
    """A NumPy array of real numbers as a tensor, and anything else as it is."""
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "biuf":
        return value
    return torch.from_numpy(np.require(value, value.dtype.newbyteorder("="), ["C", "W"]))
