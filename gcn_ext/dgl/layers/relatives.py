"""GCN's relatives. Each takes its built-in's arguments, and the keyword `variant`."""

import dgl.nn.pytorch as builtin
from torch import Tensor, nn

from gcn_ext import checks
from gcn_ext.core import conventions, filters, relatives
from gcn_ext.core.conventions import MONOMIAL, Convention
from gcn_ext.dgl.layer import DGLLayer
from gcn_ext.graph.dgl_graphs import DGLGraph
from gcn_ext.graph.graph import Graph
from gcn_ext.nn.drop_in import AnyLayer, DropIn, keeps_features
from gcn_ext.nn.dropout import Dropout
from gcn_ext.nn.modules import is_hooked
from gcn_ext.nn.relative import Relative, number
from gcn_ext.runtime.entry import entry


def _in_degrees(layer: AnyLayer, graph: Graph) -> Convention:
    """With weights, each of these built-ins normalises as `EdgeWeightNorm("both")` does."""
    return conventions.DGL_IN_DEGREES if graph.weight is None else conventions.IN_AND_OUT_DEGREES


def _in_and_out_degrees(layer: AnyLayer, graph: Graph) -> Convention:
    return conventions.DGL_NORM["both"] if graph.weight is None else conventions.IN_AND_OUT_DEGREES


class _Relative(Relative, DGLLayer):
    _multi_hop = True

    def _may_wait(self, weight: Tensor | None) -> bool:
        """The built-ins wait to check weights. With `cached`, we must wait to check the cache."""
        return weight is not None or getattr(self, "_cached", False)

    def extra_repr(self) -> str:
        return self._variant_repr().removeprefix(", ")


class SGConv(_Relative, builtin.SGConv):
    """Simple graph convolution (Wu et al. 2019): `norm(Mᵏ X) W + b`, with `M = D^-½ A D^-½`."""

    _drop_in = DropIn(builtin.SGConv, _in_degrees, gains_nothing=(keeps_features,))

    def _after_convert(self) -> None:
        self._cached_h = None

    def _after_revert(self) -> None:
        self._cached = False

    def _takes_shortcut(self) -> bool:
        return not self._cached

    @entry
    def forward(self, graph: DGLGraph, feat: Tensor, edge_weight: Tensor | None = None) -> Tensor:
        x = self._read_features(feat)
        M, (weight, bias) = self._operator(x, graph, edge_weight), self._linear(self.fc, x)
        if self.norm is None:
            return self._result(relatives.sgc(M, x, self._k, weight, bias, self._cached), x)
        smooth = relatives.power_series(M, x, [0.0] * self._k + [1.0], self._cached)
        return self._result(
            M.linear_of_sums(self._as_function(self.norm, x)(smooth), weight, bias), x
        )


class APPNPConv(_Relative, builtin.APPNPConv):
    """Personalised PageRank (Gasteiger et al. 2019): k steps of `H ← (1 - α) M H + α X`.

    In training, `edge_drop` drops entries of M, afresh at each step.
    """

    _drop_in = DropIn(builtin.APPNPConv, _in_and_out_degrees)

    def _may_wait(self, weight: Tensor | None) -> bool:
        return True

    def _takes_shortcut(self) -> bool:
        return not self._drops()

    def _drops(self) -> bool:
        drop = self.edge_drop
        is_plain = type(drop) in (nn.Dropout, Dropout) and not is_hooked(drop)
        return not is_plain or bool(drop.training and drop.p)

    @entry
    def forward(self, graph: DGLGraph, feat: Tensor, edge_weight: Tensor | None = None) -> Tensor:
        flat = isinstance(feat, Tensor) and feat.ndim == 1
        x = self._read_features(feat[:, None] if flat else feat)
        M, drop = self._operator(x, graph, edge_weight), self.edge_drop if self._drops() else None
        out = self._result(relatives.appnp(M, x, self._k, number(self._alpha), drop), x)
        return out.squeeze(1) if flat else out


class TAGConv(_Relative, builtin.TAGConv):
    """Topology-adaptive convolution (Du et al. 2017): `activation(Σ_i Mⁱ X W_i + b)` for i ≤ k."""

    _drop_in = DropIn(builtin.TAGConv, _in_degrees)

    @entry
    def forward(self, graph: DGLGraph, feat: Tensor, edge_weight: Tensor | None = None) -> Tensor:
        x, count = self._read_features(feat), self._k + 1
        M, (weight, bias) = self._operator(x, graph, edge_weight), self._linear(self.lin, x, count)
        out = filters.series(M, x, weight, count, bias, MONOMIAL)
        return self._result(out, x, self._activation)


class GCN2Conv(_Relative, builtin.GCN2Conv):
    """GCNII (Chen et al. 2020): `activation(((1 - α) M X + α X₀) ((1 - β) I + β W) + b)`."""

    _drop_in = DropIn(builtin.GCN2Conv, _in_degrees)

    @entry
    def forward(
        self, graph: DGLGraph, feat: Tensor, feat_0: Tensor, edge_weight: Tensor | None = None
    ) -> Tensor:
        x, weight = self._read_features(feat), self.weight1
        M = self._operator(x, graph, edge_weight)
        checks.fits("feat", x, weight, self._in_feats)
        x_0 = self._initial("feat_0", feat_0, M, weight)
        alpha, beta = number(self.alpha), number(self.beta)
        out = relatives.gcn2(M, x, x_0, alpha, beta, (weight, self.weight2), self.bias)
        return self._result(out, x, self._activation)
