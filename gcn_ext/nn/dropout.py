"""Dropout for features that may be sparse."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gcn_ext import checks
from gcn_ext.graph import features
from gcn_ext.runtime.entry import entry
from gcn_ext.runtime.mode import find_mode


class FeatureDropout(nn.Dropout):
    """Dropout that also takes sparse features, and draws only for those that are not zero."""

    def forward(self, input: Tensor) -> Tensor:
        x = input
        if not self.training or not self.p:
            return x
        if not isinstance(x, Tensor) or not x.is_floating_point() or x.layout != torch.strided:
            checks.features("x", x)
        if x.layout == torch.strided:
            return _dense_dropout(x, self.p)
        options = {"size": x.shape, "device": x.device, "check_invariants": False}
        if not (x.is_coalesced() if x.is_sparse else x.layout == torch.sparse_csr):
            fix = "Pass `x.to_sparse_csr()`."
            find_mode(x.device).refuse_capture("Dropout on these features", fix)
        if x.layout == torch.sparse_coo:
            x = x.coalesce()
            values = F.dropout(x.values(), self.p)
            return torch.sparse_coo_tensor(x.indices(), values, is_coalesced=True, **options)  # type: ignore[arg-type]
        x = x.to_sparse_csr()
        parts = x.crow_indices(), x.col_indices(), F.dropout(x.values(), self.p)
        return torch.sparse_csr_tensor(*parts, **options)  # type: ignore[arg-type]


@entry
def _dense_dropout(x: Tensor, p: float) -> Tensor:
    graph = None if p == 1 else features.of_mostly_zeros(x, 0.1, find_mode(x.device))
    if graph is None or graph.weight is None:
        return F.dropout(x, p)
    # The draws must not depend on `requires_grad`, which differs between a checkpoint's two runs.
    generator = torch.Generator("cpu").manual_seed(int(torch.randint(2**62, (), device="cpu")))

    def factors(count: int) -> Tensor:
        return x.new_empty(count).bernoulli_(1 - p, generator=generator).div_(1 - p)

    columns, rows = graph.edges.tensors
    places, drawn = (rows.long() * x.size(1) + columns,), factors(len(rows))
    if x.requires_grad:  # the zeros have a gradient too
        return x * factors(x.numel()).index_put_(places, drawn).view_as(x)
    return x.new_zeros(x.numel()).index_put_(places, graph.weight * drawn).view_as(x)
