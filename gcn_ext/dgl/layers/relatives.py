"""GCN's relatives. Each takes its built-in's arguments, and the keyword `variant`."""

from typing import Any

import dgl.nn.pytorch as builtin
from torch import Tensor, nn

from gcn_ext import checks, modes
from gcn_ext.core import filters, relatives
from gcn_ext.core.operator import Operator
from gcn_ext.dgl.graph import read_graph
from gcn_ext.dgl.layer import DGLLayer
from gcn_ext.kernels.call import entry
from gcn_ext.kernels.linear import mix
from gcn_ext.nn.relative import Relative, number


class _Relative(Relative, DGLLayer):
    _walks = True
    _unweighted = "dgl in-degrees"

    def _read(self, x: Tensor, graph: Any, weight: Any) -> Operator:
        """With weights, each of these built-ins normalises as `EdgeWeightNorm("both")` does."""
        given = read_graph(graph, weight, x)
        convention = self._unweighted if given.weight is None else "in and out degrees"
        return self._operator(x, given, convention)

    def extra_repr(self) -> str:
        return self._variant_repr().removeprefix(", ")


class SGConv(_Relative, builtin.SGConv):
    """Simple graph convolution (Wu et al. 2019): `norm(Mᵏ X) W + b`, with `M = D^-½ A D^-½`."""

    _replaces = builtin.SGConv

    @classmethod
    def _cannot_gain(cls, layer: Any) -> str | None:
        return cls._keeps_features(layer._cached)

    def _adopt(self) -> None:
        self._cached_h = None

    def _abandon(self) -> None:
        self._cached = False
        super()._abandon()

    @entry
    def forward(self, graph: Any, feat: Tensor, edge_weight: Tensor | None = None) -> Tensor:
        x = self._inward(feat)
        M, (weight, bias) = self._read(x, graph, edge_weight), self._linear(self.fc, x)
        if self.norm is None:
            return self._outward(relatives.sgc(M, x, self._k, weight, bias), x)
        smooth = filters.polynomial(M, x, [0.0] * self._k + [1.0])
        return self._outward(mix(self._caller(self.norm, x)(smooth), weight, bias), x)


class APPNPConv(_Relative, builtin.APPNPConv):
    """Personalised PageRank (Gasteiger et al. 2019): k steps of `H ← (1 - α) M H + α X`.

    In training, `edge_drop` drops entries of M, afresh at each step.
    """

    _replaces, _unweighted = builtin.APPNPConv, "dgl both"

    @entry
    def forward(self, graph: Any, feat: Tensor, edge_weight: Tensor | None = None) -> Tensor:
        flat = isinstance(feat, Tensor) and feat.ndim == 1
        x, drop = self._inward(feat[:, None] if flat else feat), self.edge_drop
        M = self._read(x, graph, edge_weight)
        idle = type(drop) is nn.Dropout and not ((drop.training and drop.p) or modes.hooked(drop))
        out = relatives.appnp(M, x, self._k, number(self._alpha), None if idle else drop)
        out = self._outward(out, x)
        return out.squeeze(1) if flat else out


class TAGConv(_Relative, builtin.TAGConv):
    """Topology-adaptive convolution (Du et al. 2017): `activation(Σ_i Mⁱ X W_i + b)` for i ≤ k."""

    _replaces = builtin.TAGConv

    @entry
    def forward(self, graph: Any, feat: Tensor, edge_weight: Tensor | None = None) -> Tensor:
        x, count = self._inward(feat), self._k + 1
        M, (weight, bias) = self._read(x, graph, edge_weight), self._linear(self.lin, x, count)
        out = filters.series(M, x, weight, count, bias, filters.MONOMIAL)
        return self._outward(out, x, self._activation)


class GCN2Conv(_Relative, builtin.GCN2Conv):
    """GCNII (Chen et al. 2020): `activation(((1 - α) M X + α X₀) ((1 - β) I + β W) + b)`."""

    _replaces = builtin.GCN2Conv

    @entry
    def forward(
        self, graph: Any, feat: Tensor, feat_0: Tensor, edge_weight: Tensor | None = None
    ) -> Tensor:
        x, weight = self._inward(feat), self.weight1
        M = self._read(x, graph, edge_weight)
        checks.fits("feat", x, weight, self._in_feats)
        x_0, rates = (
            self._initial("feat_0", feat_0, M, weight),
            map(number, (self.alpha, self.beta)),
        )
        out = relatives.gcn2(M, x, x_0, *rates, weight, self.weight2, self.bias)  # type: ignore[call-arg]
        return self._outward(out, x, self._activation)
