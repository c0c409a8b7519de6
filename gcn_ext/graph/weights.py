"""Edge weights and `batch`: their checks, and the weights that a `Graph` follows."""

from typing import Literal, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from gcn_ext import checks
from gcn_ext.graph import validation
from gcn_ext.graph.deferred import Check, DeferredChecks, all_equal
from gcn_ext.graph.edge_list import EdgeList
from gcn_ext.graph.matrices import read_sparse
from gcn_ext.graph.numpy_edges import NUMPY_BELOW, NUMPY_TYPES, Array
from gcn_ext.runtime.autograd import is_recording
from gcn_ext.runtime.memory import bytes_of
from gcn_ext.runtime.mode import PLAIN_TENSORS, Mode

# How a caller lays weights out: as [E] or [B, E], as DGL's [E, ...], or as a matrix. Stored graphs
# hold these strings.
WeightLayout = Literal["samples", "dgl", "matrix"]

_LARGEST = torch.finfo(torch.float32).max


class Followed(NamedTuple):
    """Weights that a `Graph` keeps by reference and reads at each use, so as to follow training."""

    source: Tensor
    layout: WeightLayout


def follow(weight: object, layout: WeightLayout) -> Followed | None:
    """A reference to `weight` if it is a `Parameter` or requires a gradient. Others are copied."""
    if isinstance(weight, torch.nn.Parameter) or (
        isinstance(weight, Tensor) and weight.requires_grad
    ):
        return Followed(weight, layout)
    return None


def arranged(weight: object, layout: WeightLayout, count: int, device: torch.device) -> Tensor:
    """A caller's weights for a list of `count` edges, as [E] or [..., E, k]."""
    read = validation.dgl_edge_weight if layout == "dgl" else validation.edge_weight
    return read(weight, count, device)


def current_values(source: Tensor, layout: WeightLayout) -> Tensor:
    """The values of followed weights, in the order in which a graph holds them."""
    if source.layout != torch.strided:
        return cast(Tensor, read_sparse(source, "matrix")[1])
    return source.movedim(0, -2) if layout == "dgl" and source.ndim > 1 else source


def is_constant(values: Tensor) -> bool:
    """Whether a copy of `values` will do for this call."""
    return type(values) in PLAIN_TENSORS and not (values.requires_grad and is_recording())


def check_weight(
    weight: Tensor, name: str, mode: Mode, deferred: DeferredChecks | None = None
) -> bool:
    """Raise unless `weight` is finite. Return whether some of it is negative or beyond float32."""
    if not (count := weight.numel()):
        return False
    is_plain = mode.caches and not mode.gpu and type(weight) in PLAIN_TENSORS
    if is_plain and count <= NUMPY_BELOW and weight.dtype in NUMPY_TYPES:
        if read_usual_weight(weight) is not None:
            return False
    else:
        values = weight.detach() if weight.dtype == torch.float64 else weight.detach().float()
        if not mode.gpu:  # a CPU's time goes by the numbers, and a GPU's by the operations
            values = torch.stack(torch.aminmax(values))
        if all_equal([usual_weight_check(values)], deferred):
            return False
    checks.finite(name, weight)
    return True


def usual_weight_check(weight: Tensor) -> Check:
    """It fails if some of `weight` is negative, NaN or beyond float32."""
    return (values := weight.detach()), values.clamp(0, _LARGEST)


def read_usual_weight(weight: Tensor) -> Array | None:
    """A view of weights on the CPU, unless some are negative, NaN or beyond float32."""
    array = np.frombuffer(bytes_of(weight), NUMPY_TYPES[weight.dtype])
    is_usual = array.item(array.argmin()) >= 0 and array.item(array.argmax()) <= _LARGEST
    return array if is_usual else None


def check_batch(batch: Tensor, edges: EdgeList, mode: Mode) -> None:
    """Raise if `batch` holds a negative id, or if an edge joins two of its graphs."""
    if not batch.numel():
        return
    # The sources of a shard go beyond its own nodes, which are all that its batch covers.
    src, dst = (batch[ids.clamp(max=len(batch) - 1)] for ids in edges.tensors)
    if not all_equal([(src, dst), (batch, batch.clamp(min=0))]):
        validation.graph_count(batch, mode)
        raise ValueError(
            f"`batch` puts the two ends of edge {int((src != dst).nonzero()[0])} in different "
            "graphs. Pass the `batch` that belongs to these edges."
        )
