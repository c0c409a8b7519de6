"""Which of torch's operations need no real messages, and what each does to a `ScaledGather`."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gcn_ext.pyg.fusion import costs
from gcn_ext.pyg.fusion.scaled_gather import ScaledGather
from gcn_ext.runtime.mode import PLAIN_TENSORS, Mode

Function = Callable[..., Any]


def _named(names: str) -> frozenset[Function]:
    """Tensors' methods and getters, and torch's functions, as `__torch_function__` gets them."""
    found = [getattr(home, name, None) for name in names.split() for home in (Tensor, torch)]
    return frozenset(getattr(f, "__get__", f) if not callable(f) else f for f in found if f)


_FACTORIES = _named("new_empty new_zeros new_ones new_full new_tensor")
_ON_SHAPE_OF_ARGUMENT = _named("expand_as view_as reshape_as type_as to")
_CASTS = _named("to type type_as cpu cuda float double half bfloat16")
_RESHAPES = _named("view reshape flatten unflatten unsqueeze squeeze contiguous")
_PRODUCTS = _named("mul multiply __mul__ __rmul__")
_QUOTIENTS = _named("div divide true_divide __truediv__")
_NEGATIONS = _named("neg __neg__")
_SCATTERS, _INDEX_ADDS = _named("scatter_add scatter_add_"), _named("index_add index_add_")
SCALINGS, SUMS = _PRODUCTS | _QUOTIENTS, _SCATTERS | _INDEX_ADDS

ON_METADATA = _named(
    "shape size dim ndim ndimension numel nelement __len__ dtype device layout is_cpu is_cuda "
    "is_sparse is_floating_point is_complex requires_grad"
)
# These go to a tensor's memory, and so never reach `__torch_dispatch__`.
ON_MEMORY = _named(
    "data_ptr untyped_storage storage numpy tolist __array__ __dlpack__ __cuda_array_interface__ "
    "__repr__ __reduce_ex__ __deepcopy__"
)


def gather(layer: object, features: Tensor, dim: object, index: object) -> ScaledGather | None:
    """The parts of `features.index_select(dim, index)`, unless that would raise."""
    index = _plain(index)
    if type(index) is not Tensor or index.ndim != 1 or index.dtype not in (torch.long, torch.int):
        return None
    if type(dim) is not int or not -features.ndim <= dim < features.ndim or not len(index):
        return None
    if index.device != features.device or not features.numel():
        return None
    dim, (low, high) = dim % features.ndim, torch.stack(torch.aminmax(index)).tolist()
    if low < 0 or high >= features.size(dim):
        return None
    shape = torch.Size([*features.shape[:dim], len(index), *features.shape[dim + 1 :]])
    # They are copied, as the real gather would not see a later write either.
    copy = features.clone(memory_format=torch.contiguous_format)
    return ScaledGather(copy, dim, index.clone(), weakref.ref(layer), shape, features.dtype)


def _plain(index: object) -> object:
    return index.as_tensor() if hasattr(index, "as_tensor") else index  # PyG's `Index`


def needs_no_values(func: Function, args: Sequence[object], stand_in: Tensor) -> bool:
    return func in _FACTORIES or (func in _ON_SHAPE_OF_ARGUMENT and args[0] is not stand_in)


def absorb(
    func: Function,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    stand_in: Tensor,
    messages: ScaledGather,
    mode: Mode,
) -> ScaledGather | Tensor | None:
    """The result of a call on `stand_in`, or None if that takes the real messages."""
    is_first = bool(args) and args[0] is stand_in
    if is_first and func in _RESHAPES:
        rest = args[1:]
        found = messages.reshaped(lambda real: func(real, *rest, **kwargs))
        return stand_in if found is messages else found
    if is_first and func in _CASTS:
        blank = messages.features.new_empty(0, dtype=messages.dtype)
        return stand_in if func(blank, *args[1:], **kwargs) is blank else None
    if is_first and func is F.dropout:
        return (
            stand_in
            if kwargs["p"] == 0 or (not kwargs["training"] and 0 < kwargs["p"] <= 1)
            else None
        )
    if func in SUMS:
        names = ("input", "dim", "index", "src" if func in _SCATTERS else "source")[len(args) :]
        given = [*args, *map(kwargs.get, names)]
        if set(kwargs) != set(names) or len(given) != 4 or given[3] is not stand_in:
            return None
        return _sum(func, given[0], given[1], _plain(given[2]), messages, mode)
    if kwargs:
        return None
    if is_first and func in _NEGATIONS:
        return messages.scaled(func, -1.0, False)
    if len(args) == 2 and (func in _PRODUCTS or (is_first and func in _QUOTIENTS)):
        factor, divides = args[1] if is_first else args[0], func in _QUOTIENTS
        if isinstance(factor, Real):
            return messages.scaled(lambda real: func(real, factor), float(factor), divides)
        if type(factor) in PLAIN_TENSORS and factor.layout == torch.strided:
            apply = func if is_first else lambda real, copy: func(copy, real)
            return messages.scaled(apply, factor, divides)
    return None


def _sum(
    func: Function, out: object, dim: object, index: object, messages: ScaledGather, mode: Mode
) -> Tensor | None:
    """`out.scatter_add_(dim, index, messages)` and its like, with one destination for each edge."""
    shape, axis, device = messages.shape, messages.dim, messages.features.device
    if type(out) is not Tensor or type(index) is not Tensor or dim not in (axis, axis - len(shape)):
        return None
    if (out.dtype, out.device, index.device) != (messages.dtype, device, device):
        return None
    if out.ndim != len(shape) or (*out.shape[:axis], shape[axis], *out.shape[axis + 1 :]) != shape:
        return None
    if func in _SCATTERS:
        if index.shape != shape or index.dtype != torch.long:  # torch is unreliable with others
            return None
        if any(index.stride(i) and n > 1 for i, n in enumerate(shape) if i != axis):
            return None
        index = index.as_strided([shape[axis]], [index.stride(axis)])
    edges, nodes = shape[axis], out.size(axis)
    if index.shape != (edges,) or index.dtype not in (torch.long, torch.int):
        return None
    if costs.reason_not_to_fuse(
        edges, nodes, shape.numel() // edges, messages.matrices, True, mode
    ):
        return None
    try:
        total = messages.sum(index, nodes, mode)
    except (IndexError, ValueError):  # for a bad id or too many, the real messages have the answer
        return None
    return out.add_(total) if func.__name__.endswith("_") else out + total


def describe(func: Function, args: Sequence[object], kwargs: Mapping[str, object]) -> str:
    """Why a layer that calls `func` on its messages needs the real ones."""
    name = getattr(func, "__name__", "").partition(".")[0].strip("_")
    reductions = [value for value in (*args, *kwargs.values()) if isinstance(value, str)]
    if "scatter_reduce" in name and reductions and reductions[0] in ("amax", "amin"):
        return "it takes a maximum" if reductions[0] == "amax" else "it takes a minimum"
    if func in SUMS:
        return "its sum has few features for each factor, or no single int64 id for each edge"
    if func in SCALINGS:
        return "its message is not a scaled neighbour, as its factors differ between features"
    return f"its message is not a scaled neighbour, as it goes through `{name}`"
