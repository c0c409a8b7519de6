"""The GCN layer."""

from collections.abc import Mapping, Sequence
from typing import cast

import dgl.nn.pytorch as builtin
from torch import Tensor

from gcn_ext import checks
from gcn_ext.core import filters
from gcn_ext.core.conventions import DGL_NORM, VARIANTS
from gcn_ext.core.protocols import Bias
from gcn_ext.core.scatter import as_dense
from gcn_ext.dgl.layer import ArgumentError, DGLLayer
from gcn_ext.graph.dgl_graphs import DGLGraph
from gcn_ext.nn.drop_in import DropIn
from gcn_ext.nn.layer import Activation, Initializer, Pair
from gcn_ext.nn.modules import member
from gcn_ext.operator.bound import BoundOperator
from gcn_ext.runtime.entry import entry


class GraphConv(DGLLayer, builtin.GraphConv):
    """The graph convolution of Kipf and Welling (2017), a drop-in for DGL's `GraphConv`.

    It computes `activation(M X W + b)`. By default node i gets `Σ_j w_ji x_j W / √(d_i d_j) + b`
    over its in-neighbours, where d_i counts its in-edges and d_j counts j's out-edges.

    Args:
        in_feats: Features per input node.
        out_feats: Features per output node.
        norm: `"both"`, `"right"`, `"left"` or `"none"`: which degrees to divide by.
        weight: Whether the layer has a weight of its own.
        bias: Whether to add a learnable bias.
        activation: Applied to the output.
        allow_zero_in_degree: Accept nodes without in-edges. A `variant` always does.
        variant: Chooses M, in place of `norm`. `None` keeps DGL's conventions.
        weight_initializer: Fills the weight in place, seen as [out, in].
        bias_initializer: Fills the bias in place.
    """

    _stored_as, _takes_weights_per_feature = "dgl gcn", True
    _drop_in = DropIn(
        builtin.GraphConv,
        lambda layer, graph: DGL_NORM[layer._norm],
        extras=("variant", "weight_initializer", "bias_initializer"),
    )

    def __init__(
        self,
        in_feats: int,
        out_feats: int,
        norm: str = "both",
        weight: bool = True,
        bias: bool = True,
        activation: Activation = None,
        allow_zero_in_degree: bool = False,
        *,
        variant: str | None = None,
        weight_initializer: Initializer = None,
        bias_initializer: Initializer = None,
    ) -> None:
        sizes = checks.count("in_feats", in_feats), checks.count("out_feats", out_feats)
        checks.choice("norm", norm, DGL_NORM, ArgumentError)
        super().__init__(*sizes, norm, weight, bias, activation, allow_zero_in_degree)
        self._set_options(variant, activation, weight_initializer, bias_initializer)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self._initialise()

    def _weights_and_bias(self) -> tuple[Sequence[Tensor], Tensor | None]:
        return [] if self.weight is None else [self.weight.T], self.bias

    def _contradictions(self, variant: str) -> Mapping[str, object]:
        same_powers = DGL_NORM[self._norm][:2] == VARIANTS[variant][:2]
        return {} if self._norm == "both" or same_powers else {"norm": self._norm}

    def _may_wait(self, weight: Tensor | None) -> bool:
        return self._norm != "none"

    @entry
    def forward(
        self,
        graph: DGLGraph,
        feat: Tensor | tuple[Tensor, Tensor],
        weight: Tensor | None = None,
        edge_weight: Tensor | None = None,
        *,
        degree: Tensor | None = None,
    ) -> Tensor:
        """
        Args:
            graph: A graph with one edge type, a block, or a `Graph`.
            feat: Features, dense [N, ..., in] or sparse [N, in], or a pair (source, destination).
            weight: [in, out], for a layer constructed with `weight=False`.
            edge_weight: [E] weights, or a shape that broadcasts against `feat`, such as [E, H, 1].
            degree: On a block or sampled subgraph, its input nodes' entries of `gcn_ext.degree`.

        Returns:
            [N, ..., out], with one row per destination node.
        """
        source, feat_dst = feat if isinstance(feat, tuple) and len(feat) == 2 else (feat, feat)
        flat = isinstance(source, Tensor) and source.ndim == 1 and weight is self.weight is None
        x = self._read_features(source[:, None] if flat else source)
        pair = None if feat_dst is source else Pair()
        M, weight = self._operator(x, graph, edge_weight, degree, pair), self._weight(weight, x)
        if M.per_feature:
            out = _weighted_per_feature(M, x, weight, self.bias)
        else:
            out = filters.gcn(M, x, weight, member(self, "bias"))
        out = self._result(out, x, self._activation)
        return out.squeeze(1) if flat else out

    def _weight(self, external: Tensor | None, feat: Tensor) -> Tensor | None:
        """The weight for this call, as [out, in]."""
        weight = member(self, "weight")
        if external is not None:
            if weight is not None:
                raise ArgumentError(
                    "`weight` was given, but the layer has one. Construct it with `weight=False`, "
                    "or pass the weights of edges as `edge_weight=`."
                )
            checks.features("weight", external, dim=2)
            weight = external
        if weight is not None:
            checks.fits("feat", feat, weight, weight.size(0))
            return weight.t()
        if self.bias is not None:
            checks.fits("feat", feat, self.bias, self._out_feats)
        return None

    def extra_repr(self) -> str:
        if self.variant is None:
            return super().extra_repr()
        return f"in={self._in_feats}, out={self._out_feats}{self._variant_repr()}"


def _weighted_per_feature(M: BoundOperator, x: Tensor, weight: Tensor | None, bias: Bias) -> Tensor:
    """The filter, with the checks that edge weights need if each feature has its own."""
    edge_weight = cast(Tensor, M.graph.weight)
    width = x.size(-1) if weight is None else min(weight.shape)
    if width not in (1, edge_weight.size(-1)):
        raise ValueError(
            f"`edge_weight` must have shape [E], or broadcast against messages of width {width}, "
            f"but its last dimension is {edge_weight.size(-1)}."
        )
    out = filters.gcn(M, as_dense(x), weight, bias)
    # Reading every weight would cost a fifth of the step, and a bad one shows in the result.
    if M.mode.readable and not out.detach().sum().isfinite():
        checks.finite("edge_weight", edge_weight.movedim(-2, 0))
    return out
