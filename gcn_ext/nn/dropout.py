"""Dropout for features that may be sparse."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gcn_ext import checks


class FeatureDropout(nn.Dropout):
    """Dropout that also takes sparse features, and keeps their indices for the cache to find."""

    def forward(self, input: Tensor) -> Tensor:
        x = input
        if not self.training or not self.p:
            return x
        if not isinstance(x, Tensor) or not x.is_floating_point() or x.layout != torch.strided:
            checks.features("x", x)
        if x.layout == torch.strided:
            return F.dropout(x, self.p)
        options = {"size": x.shape, "device": x.device, "check_invariants": False}
        if x.layout == torch.sparse_coo:
            x = x.coalesce()
            values = F.dropout(x.values(), self.p)
            return torch.sparse_coo_tensor(x.indices(), values, is_coalesced=True, **options)  # type: ignore[arg-type]
        x = x.to_sparse_csr()
        parts = x.crow_indices(), x.col_indices(), F.dropout(x.values(), self.p)
        return torch.sparse_csr_tensor(*parts, **options)  # type: ignore[arg-type]
