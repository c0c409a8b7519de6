"""GCN's relatives. Each takes its built-in's arguments, and the keyword `variant`."""

from functools import partial
from typing import Any

import torch.nn.functional as F
import torch_geometric.nn as builtin
from torch import Tensor
from torch.nn.parameter import UninitializedParameter

from gcn_ext import checks
from gcn_ext.core import filters, relatives
from gcn_ext.kernels.call import entry
from gcn_ext.nn.relative import Relative, number
from gcn_ext.pyg.layer import Passing


class _Relative(Relative, Passing):
    _walks = True


class _Precomputing(_Relative):
    @classmethod
    def _cannot_gain(cls, layer: Any) -> str | None:
        return cls._keeps_features(layer.cached) or super()._cannot_gain(layer)

    def _linear(self, x: Tensor) -> tuple[Any, Tensor | None]:
        (weight,) = self._weights((self.lin,), x, biased=True)
        return weight, self.lin.bias if isinstance(weight, Tensor) else None


class SGConv(_Precomputing, builtin.SGConv):
    """Simple graph convolution (Wu et al. 2019): `Mᴷ X W + b`, with `M = D̂^-½ Â D̂^-½`."""

    _replaces = builtin.SGConv

    @entry
    def forward(self, x: Tensor, edge_index: Any, edge_weight: Tensor | None = None) -> Tensor:
        x = self._inward(x)
        M = self._operator(x, edge_index, edge_weight)
        return self._outward(relatives.sgc(M, x, self.K, *self._linear(x)), x)


class SSGConv(_Precomputing, builtin.SSGConv):
    """Simple spectral convolution (Zhu and Koniusz 2021): `(α I + (1 - α)/K Σ_k Mᵏ) X W + b`."""

    _replaces = builtin.SSGConv

    @entry
    def forward(self, x: Tensor, edge_index: Any, edge_weight: Tensor | None = None) -> Tensor:
        x = self._inward(x)
        M = self._operator(x, edge_index, edge_weight)
        return self._outward(relatives.ssgc(M, x, self.K, number(self.alpha), *self._linear(x)), x)


class APPNP(_Relative, builtin.APPNP):
    """Personalised PageRank (Gasteiger et al. 2019): K steps of `H ← (1 - α) M H + α X`.

    In training, `dropout` drops entries of M, loops included, afresh at each step.
    """

    _replaces = builtin.APPNP

    @classmethod
    def _could_differ(cls, layer: Any) -> str | None:
        if layer.dropout > 0:
            return f"`dropout={layer.dropout}` could answer differently in training"
        return None

    @entry
    def forward(self, x: Tensor, edge_index: Any, edge_weight: Tensor | None = None) -> Tensor:
        x = self._inward(x)
        M = self._operator(x, edge_index, edge_weight)
        drop = partial(F.dropout, p=self.dropout) if self.training and self.dropout > 0 else None
        return self._outward(relatives.appnp(M, x, self.K, number(self.alpha), drop), x)


class TAGConv(_Relative, builtin.TAGConv):
    """Topology-adaptive convolution (Du et al. 2017): `Σ_k Mᵏ X W_k + b` for k ≤ K."""

    _replaces, _bypassed = builtin.TAGConv, 1

    @entry
    def forward(self, x: Tensor, edge_index: Any, edge_weight: Tensor | None = None) -> Tensor:
        x = self._inward(x)
        M, weights = self._operator(x, edge_index, edge_weight), self._weights(list(self.lins), x)
        out = filters.series(M, x, weights, len(weights), self.bias, filters.MONOMIAL)
        return self._outward(out, x)


class GCN2Conv(_Relative, builtin.GCN2Conv):
    """GCNII (Chen et al. 2020): `((1 - α) M X + α X₀) ((1 - β) I + β W)`."""

    _replaces, _walks = builtin.GCN2Conv, False

    @entry
    def forward(
        self, x: Tensor, x_0: Tensor, edge_index: Any, edge_weight: Tensor | None = None
    ) -> Tensor:
        x, weight = self._inward(x), self.weight1
        M = self._operator(x, edge_index, edge_weight)
        checks.fits("x", x, weight, self.channels)
        x_0 = self._initial("x_0", x_0, M, weight)
        alpha, beta = number(self.alpha), number(self.beta)
        return self._outward(relatives.gcn2(M, x, x_0, alpha, beta, weight, self.weight2, None), x)


class LGConv(_Relative, builtin.LGConv):
    """LightGCN's propagation (He et al. 2020): `D^-½ A D^-½ X`, without loops or weights."""

    _replaces, _walks = builtin.LGConv, False

    @entry
    def forward(self, x: Tensor, edge_index: Any, edge_weight: Tensor | None = None) -> Tensor:
        x, pair = self._sources(x)
        return self._outward(self._operator(x, edge_index, edge_weight, None, pair).step(x), x)


class ARMAConv(_Relative, builtin.ARMAConv):
    """ARMA filters (Bianchi et al. 2019): the mean over stacks of `H ← act(M H W + X V + b)`."""

    _replaces = builtin.ARMAConv

    @entry
    def forward(self, x: Tensor, edge_index: Any, edge_weight: Tensor | None = None) -> Tensor:
        x = self._inward(x).to_dense()
        M, bias = self._operator(x, edge_index, edge_weight), self.bias
        if type(self.init_weight) is UninitializedParameter:
            self.initialize_parameters(self, (x,))
        checks.fits("x", x, self.init_weight, self.init_weight.size(1))
        layers = []
        for t in range(self.num_layers):
            own = 0 if self.shared_weights else t
            weight = self.weight[max(own - 1, 0)] if t else self.init_weight
            layers.append((weight, self.root_weight[own], None if bias is None else bias[own]))

        def drop(h: Tensor) -> Tensor:
            return F.dropout(h, self.dropout, self.training)

        return self._outward(relatives.arma(M, x, layers, drop, self.act or (lambda h: h)), x)


class MixHopConv(_Relative, builtin.MixHopConv):
    """MixHop (Abu-El-Haija et al. 2019): `Mᵖ X W_p` for each of `powers`, side by side, plus b."""

    _replaces, _bypassed = builtin.MixHopConv, 1

    @entry
    def forward(self, x: Tensor, edge_index: Any, edge_weight: Tensor | None = None) -> Tensor:
        x, used = self._inward(x), sorted(set(self.powers))
        M = self._operator(x, edge_index, edge_weight)
        weights = dict(zip(used, self._weights([self.lins[p] for p in used], x)))
        return self._outward(relatives.mixhop(M, x, weights, self.powers, self.bias), x)
