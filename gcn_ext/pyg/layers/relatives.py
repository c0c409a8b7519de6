"""GCN's relatives. Each takes its built-in's arguments, and the keyword `variant`."""

from functools import partial

import torch.nn.functional as F
import torch_geometric.nn as builtin
from torch import Tensor
from torch.nn.parameter import UninitializedParameter

from gcn_ext import checks
from gcn_ext.core import filters, relatives
from gcn_ext.core.conventions import MONOMIAL
from gcn_ext.core.protocols import Bias, Weight
from gcn_ext.core.scatter import as_dense
from gcn_ext.nn.drop_in import AnyLayer, DropIn, keeps_features
from gcn_ext.nn.relative import Relative, number
from gcn_ext.pyg.conventions import gcn_norm, runs_per_edge, skips_hooks
from gcn_ext.pyg.graph import Adjacency
from gcn_ext.pyg.layer import PyGLayer
from gcn_ext.runtime.entry import entry


class _Relative(Relative, PyGLayer):
    _multi_hop = True


class _Precomputing(_Relative):
    def _takes_shortcut(self) -> bool:
        return not self.cached

    def _linear(self, x: Tensor) -> tuple[Weight, Bias]:
        (weight,) = self._weights((self.lin,), x, biased=True)
        return weight, self.lin.bias if isinstance(weight, Tensor) else None


class SGConv(_Precomputing, builtin.SGConv):
    """Simple graph convolution (Wu et al. 2019): `Mᴷ X W + b`, with `M = D̂^-½ Â D̂^-½`."""

    _drop_in = DropIn(
        builtin.SGConv, gcn_norm("add_self_loops"), gains_nothing=(keeps_features, runs_per_edge)
    )

    @entry
    def forward(
        self, x: Tensor, edge_index: Adjacency, edge_weight: Tensor | None = None
    ) -> Tensor:
        x = self._read_features(x)
        M = self._operator(x, edge_index, edge_weight)
        return self._result(relatives.sgc(M, x, self.K, *self._linear(x), self.cached), x)


class SSGConv(_Precomputing, builtin.SSGConv):
    """Simple spectral convolution (Zhu and Koniusz 2021): `(α I + (1 - α)/K Σ_k Mᵏ) X W + b`."""

    _drop_in = DropIn(
        builtin.SSGConv, gcn_norm("add_self_loops"), gains_nothing=(keeps_features, runs_per_edge)
    )

    @entry
    def forward(
        self, x: Tensor, edge_index: Adjacency, edge_weight: Tensor | None = None
    ) -> Tensor:
        x = self._read_features(x)
        M = self._operator(x, edge_index, edge_weight)
        return self._result(
            relatives.ssgc(M, x, self.K, number(self.alpha), *self._linear(x), self.cached), x
        )


def _has_dropout(layer: AnyLayer) -> str | None:
    if layer.dropout > 0:
        return f"`dropout={layer.dropout}` could answer differently in training"
    return None


class APPNP(_Relative, builtin.APPNP):
    """Personalised PageRank (Gasteiger et al. 2019): K steps of `H ← (1 - α) M H + α X`.

    In training, `dropout` drops entries of M, loops included, afresh at each step.
    """

    _drop_in = DropIn(
        builtin.APPNP,
        gcn_norm("normalize", "add_self_loops"),
        differs=(_has_dropout,),
        gains_nothing=(runs_per_edge,),
    )

    def _takes_shortcut(self) -> bool:
        return not self._drops()

    def _drops(self) -> bool:
        return self.training and self.dropout > 0

    @entry
    def forward(
        self, x: Tensor, edge_index: Adjacency, edge_weight: Tensor | None = None
    ) -> Tensor:
        x = self._read_features(x)
        M = self._operator(x, edge_index, edge_weight)
        drop = partial(F.dropout, p=self.dropout) if self._drops() else None
        return self._result(relatives.appnp(M, x, self.K, number(self.alpha), drop), x)


class TAGConv(_Relative, builtin.TAGConv):
    """Topology-adaptive convolution (Du et al. 2017): `Σ_k Mᵏ X W_k + b` for k ≤ K."""

    _drop_in = DropIn(
        builtin.TAGConv,
        gcn_norm("normalize"),
        differs=(skips_hooks(1),),
        gains_nothing=(runs_per_edge,),
    )

    @entry
    def forward(
        self, x: Tensor, edge_index: Adjacency, edge_weight: Tensor | None = None
    ) -> Tensor:
        x = self._read_features(x)
        M, weights = self._operator(x, edge_index, edge_weight), self._weights(list(self.lins), x)
        out = filters.series(M, x, weights, len(weights), self.bias, MONOMIAL)
        return self._result(out, x)


class GCN2Conv(_Relative, builtin.GCN2Conv):
    """GCNII (Chen et al. 2020): `((1 - α) M X + α X₀) ((1 - β) I + β W)`."""

    _drop_in = DropIn(
        builtin.GCN2Conv, gcn_norm("normalize", "add_self_loops"), gains_nothing=(runs_per_edge,)
    )
    _multi_hop = False

    @entry
    def forward(
        self, x: Tensor, x_0: Tensor, edge_index: Adjacency, edge_weight: Tensor | None = None
    ) -> Tensor:
        x, weight = self._read_features(x), self.weight1
        M = self._operator(x, edge_index, edge_weight)
        checks.fits("x", x, weight, self.channels)
        x_0 = self._initial("x_0", x_0, M, weight)
        alpha, beta = number(self.alpha), number(self.beta)
        return self._result(relatives.gcn2(M, x, x_0, alpha, beta, (weight, self.weight2), None), x)


class LGConv(_Relative, builtin.LGConv):
    """LightGCN's propagation (He et al. 2020): `D^-½ A D^-½ X`, without loops or weights."""

    _drop_in = DropIn(builtin.LGConv, gcn_norm("normalize"), gains_nothing=(runs_per_edge,))
    _multi_hop = False

    def _adds_loops(self) -> bool:
        return False

    @entry
    def forward(
        self, x: Tensor, edge_index: Adjacency, edge_weight: Tensor | None = None
    ) -> Tensor:
        x, pair = self._read_sources(x)
        M = self._operator(x, edge_index, edge_weight, None, pair)
        return self._result(M.step(x), x)


class ARMAConv(_Relative, builtin.ARMAConv):
    """ARMA filters (Bianchi et al. 2019): the mean over stacks of `H ← act(M H W + X V + b)`."""

    _drop_in = DropIn(builtin.ARMAConv, gcn_norm(), gains_nothing=(runs_per_edge,))

    @entry
    def forward(
        self, x: Tensor, edge_index: Adjacency, edge_weight: Tensor | None = None
    ) -> Tensor:
        x = as_dense(self._read_features(x))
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

        return self._result(relatives.arma(M, x, layers, drop, self.act or (lambda h: h)), x)


class MixHopConv(_Relative, builtin.MixHopConv):
    """MixHop (Abu-El-Haija et al. 2019): `Mᵖ X W_p` for each of `powers`, side by side, plus b."""

    _drop_in = DropIn(
        builtin.MixHopConv,
        gcn_norm("add_self_loops"),
        differs=(skips_hooks(1),),
        gains_nothing=(runs_per_edge,),
    )

    @entry
    def forward(
        self, x: Tensor, edge_index: Adjacency, edge_weight: Tensor | None = None
    ) -> Tensor:
        x, used = self._read_features(x), sorted(set(self.powers))
        M = self._operator(x, edge_index, edge_weight)
        weights = dict(zip(used, self._weights([self.lins[p] for p in used], x)))
        return self._result(relatives.mixhop(M, x, weights, self.powers, self.bias), x)
