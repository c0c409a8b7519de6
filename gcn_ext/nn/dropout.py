"""Dropout that is fast on the CPU, and takes sparse features."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gcn_ext import checks
from gcn_ext.graph import features
from gcn_ext.kernels import random
from gcn_ext.runtime.entry import entry
from gcn_ext.runtime.mode import PLAIN_TENSORS, find_mode

_MOSTLY_ZEROS = 0.1  # the share of features that are not zero, below which only those get a draw


def dropout(x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """`torch.nn.functional.dropout` in distribution, but several times as fast on the CPU.

    It follows `torch.manual_seed` and works under checkpointing, but draws other numbers than torch
    does. Off the CPU and in traces, its draws are torch's.

    Args:
        x: Features. They may be a sparse COO, CSR or CSC matrix, of which CSC comes back as CSR.
        p: The probability that a number becomes zero. The others are scaled by 1 / (1 - p).
        training: If false, `x` is returned.
        inplace: Whether to write over `x`.
    """
    checks.probability("p", p)
    if not isinstance(x, Tensor) and hasattr(x, "__torch_function__"):  # such as torch.fx's proxies
        return F.dropout(x, p, training, inplace)
    if not training or not p:
        return x
    if checks.floating("x", x).layout == torch.strided:
        return _dense(x, float(p), inplace)
    return _sparse(checks.features("x", x), float(p), inplace)


class Dropout(nn.Dropout):
    """`torch.nn.Dropout`, through `gcn_ext.dropout`."""

    __module__ = "gcn_ext"

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.dropout(input, self.p, self.training, self.inplace)
        else:  # TorchScript skips only a branch, not the code after a `return`
            return dropout(input, self.p, self.training, self.inplace)


@entry
def _dense(x: Tensor, p: float, inplace: bool) -> Tensor:
    mode = find_mode(x.device)
    is_plain = mode.caches and not mode.gpu and type(x) in PLAIN_TENSORS and not x.is_nested
    if not is_plain or p == 1 or x.numel() < random.RAW_BITS_FROM:
        return F.dropout(x, p, True, inplace)
    generator = random.new_generator()

    def draw_factors(count: int) -> Tensor:
        return random.draw_kept(generator, count, p).view(torch.uint8).to(x.dtype).div_(1 - p)

    graph = features.of_mostly_zeros(x, _MOSTLY_ZEROS, mode)
    if graph is None or graph.weight is None:
        factors = draw_factors(x.numel())
    else:
        # These draws come first, as `requires_grad` may differ between a checkpoint's two runs.
        columns, rows = graph.edges.tensors
        places, drawn = (rows.long() * x.size(1) + columns,), draw_factors(len(rows))
        if not (x.requires_grad or inplace):
            return x.new_zeros(x.numel()).index_put_(places, graph.weight * drawn).view_as(x)
        factors = draw_factors(x.numel()).index_put_(places, drawn)  # a zero has a gradient too
    return x.mul_(factors.view(x.shape)) if inplace else x * factors.view(x.shape)


def _sparse(x: Tensor, p: float, inplace: bool) -> Tensor:
    is_canonical = x.is_coalesced() if x.is_sparse else x.layout == torch.sparse_csr
    if inplace:
        if x.requires_grad or (x.is_sparse and not is_canonical):
            raise ValueError(
                "`inplace=True` takes sparse features only if they are coalesced and need no "
                "gradient. Leave it out."
            )
        _dense(x.values(), p, True)
        return x
    if not is_canonical:
        find_mode(x.device).refuse_capture("Dropout on these features", "Pass `x.to_sparse_csr()`.")
    options = {"size": x.shape, "device": x.device, "check_invariants": False}
    if x.is_sparse:
        x = x.coalesce()
        values = _dense(x.values(), p, False)
        return torch.sparse_coo_tensor(x.indices(), values, is_coalesced=True, **options)  # type: ignore[arg-type]
    x = x.to_sparse_csr()
    parts = x.crow_indices(), x.col_indices(), _dense(x.values(), p, False)
    return torch.sparse_csr_tensor(*parts, **options)  # type: ignore[arg-type]
