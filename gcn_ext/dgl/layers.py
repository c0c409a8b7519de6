"""The layers, as DGL modules. `torch.compile` cannot trace a DGL graph, so it runs them eagerly."""

from collections.abc import Mapping, Sequence
from typing import Any

import dgl
import dgl.nn.pytorch as builtin
import torch
import torch.nn.functional as F
from torch import Tensor

from gcn_ext.core import checks, filters, modes
from gcn_ext.core.graph import GraphInput
from gcn_ext.core.options import Activation, Initializer, LayerOptions, finish, is_plain
from gcn_ext.core.recipe import chebyshev_recipe, gcn_recipe
from gcn_ext.core.spectrum import LambdaMax, read_lambda
from gcn_ext.core.temporal import TemporalBase
from gcn_ext.core.variants import CONVENTIONS, LAPLACIANS, VARIANTS
from gcn_ext.dgl.graph import check_graph, read_graph, with_batch
from gcn_ext.dgl.kernel import KERNEL
from gcn_ext.kernels import routes
from gcn_ext.kernels.dense import linear

_NORMS = ("both", "right", "left", "none")


class ArgumentError(ValueError, dgl.DGLError):
    """Bad input for which the built-in raises `DGLError`, so that either `except` catches it."""


class GraphConv(LayerOptions, builtin.GraphConv):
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

    _variants = (None, *VARIANTS)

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
        checks.choice("norm", norm, _NORMS, ArgumentError)
        super().__init__(*sizes, norm, weight, bias, activation, allow_zero_in_degree)
        self._set_options(variant, activation, weight_initializer, bias_initializer)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self._initialise()

    def _weights_and_bias(self) -> tuple[Sequence[Tensor], Tensor | None]:
        return [] if self.weight is None else [self.weight.T], self.bias

    def _contradictions(self, variant: str) -> Mapping[str, object]:
        same_powers = CONVENTIONS[f"dgl gcn {self._norm}"][:2] == VARIANTS[variant][:2]
        return {} if self._norm == "both" or same_powers else {"norm": self._norm}

    def forward(
        self,
        graph: Any,
        feat: Tensor | tuple[Tensor, Tensor],
        weight: Tensor | None = None,
        edge_weight: Tensor | None = None,
        *,
        degree: Tensor | None = None,
    ) -> Tensor:
        """
        Args:
            graph: A graph with one edge type, or a block.
            feat: Features, dense [N, ..., in] or sparse [N, in], or a pair (source, destination).
            weight: [in, out], for a layer constructed with `weight=False`.
            edge_weight: [E] weights, or a shape that broadcasts against `feat`, such as [E, H, 1].
            degree: On a block or sampled subgraph, its input nodes' entries of `gcn_ext.degree`.

        Returns:
            [N, ..., out], with one row per destination node.
        """
        return modes.outside_compiler(self._convolve)(graph, feat, weight, edge_weight, degree)

    @modes.recomputed_whole
    def _convolve(
        self, graph: Any, feat: Any, weight: Any, edge_weight: Any, degree: Any
    ) -> Tensor:
        feat, feat_dst = feat if isinstance(feat, tuple) and len(feat) == 2 else (feat, feat)
        check_graph(graph)
        if isinstance(feat, Tensor) and feat.dim() == 1 and weight is None and self.weight is None:
            return self._convolve(graph, feat[:, None], None, edge_weight, degree).squeeze(1)
        checks.features("feat", feat)
        given = read_graph(graph, edge_weight, feat, per_feature=True)
        if given.kind == "square" and feat_dst is not feat:
            given = given._replace(kind="bipartite")
        weight, bias = self._weight(weight, feat), self.bias
        if given.weight is not None and given.weight.dim() > 1:
            _check_broadcast(given.weight, feat, weight)
            feat = feat.to_dense()
        recipe = gcn_recipe(given, feat, self.variant, f"dgl gcn {self._norm}", degree)
        edges, propagate = routes.propagator(given, recipe, feat, KERNEL)
        if self.variant is None and not self._allow_zero_in_degree:
            if edges is not None and edges.has_unreached_node():
                raise ArgumentError(
                    "`graph` has nodes without in-edges, whose output would be the bias alone. "
                    "Pass `dgl.add_self_loop(graph)`, or construct the layer with "
                    "`variant='sym'` or `allow_zero_in_degree=True`."
                )
        out = filters.gcn(propagate, linear, feat, weight, bias, routes.surplus(given, feat))
        return finish(out, feat, self._activation)

    def _weight(self, external: Any, feat: Tensor) -> Tensor | None:
        """The weight for this call, as [out, in]."""
        weight = self.weight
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
            return weight.T
        if self.bias is not None:
            checks.fits("feat", feat, self.bias, self._out_feats)
        return None

    def extra_repr(self) -> str:
        if self.variant is None:
            return super().extra_repr()
        return f"in={self._in_feats}, out={self._out_feats}{self._variant_repr()}"


def _check_broadcast(edge_weight: Tensor, feat: Tensor, weight: Tensor | None) -> None:
    width = feat.size(-1) if weight is None else min(weight.shape)
    message = [*feat.shape[1:-1], width]
    if any(a != b and 1 not in (a, b) for a, b in zip(edge_weight.shape[:0:-1], message[::-1])):
        raise ValueError(
            f"`edge_weight` must have shape [E], or broadcast against messages of shape "
            f"{['E', *message]}, but got {checks.describe(edge_weight)}."
        )


def _scaled_laplacian(
    given: GraphInput, graph: Any, feat: Tensor, variant: str | None, lambda_max: Any
) -> filters.Propagate:
    recipe = chebyshev_recipe(given, feat, variant, "dgl cheb", lambda_max)
    if not isinstance(value := recipe.lambda_max, float):
        if isinstance(value, (tuple, Tensor)):
            found = len(value) if isinstance(value, tuple) else value.numel()
            if found not in (1, graph.batch_size):
                raise ValueError(
                    f"`lambda_max` has {found} entries, but `graph` holds {graph.batch_size} "
                    "graph(s). Pass one number, or one per graph."
                )
        given = with_batch(given, graph)
    return routes.propagator(given, recipe, feat, KERNEL)[1]


class ChebConv(LayerOptions, builtin.ChebConv):
    """The spectral convolution of Defferrard et al. (2016), a drop-in for DGL's `ChebConv`.

    It computes `activation(Σ_k T_k(L̃) X W_k + b)` over `k` terms, where `L̃ = 2L/λ - I` and T_k is
    the k-th Chebyshev polynomial.

    Args:
        in_feats: Features per input node.
        out_feats: Features per output node.
        k: The number of terms.
        activation: Applied to the output. ReLU by default, as in DGL.
        bias: Whether to add a learnable bias.
        variant: Chooses L. `None` keeps DGL's conventions.
        lambda_max: λ: a number, one per graph, `"exact"`, or `None` for the default.
        weight_initializer: Fills each W_k in place, seen as [out, in].
        bias_initializer: Fills the bias in place.
    """

    _variants = (None, *LAPLACIANS)

    def __init__(
        self,
        in_feats: int,
        out_feats: int,
        k: int,
        activation: Activation = F.relu,
        bias: bool = True,
        *,
        variant: str | None = None,
        lambda_max: LambdaMax = None,
        weight_initializer: Initializer = None,
        bias_initializer: Initializer = None,
    ) -> None:
        sizes = checks.count("in_feats", in_feats), checks.count("out_feats", out_feats)
        super().__init__(*sizes, checks.count("k", k), activation, bias)
        self._set_options(variant, activation or None, weight_initializer, bias_initializer)
        self.lambda_max = read_lambda(lambda_max)

    def reset_parameters(self) -> None:
        """Draw the weights and the bias again."""
        self.linear.reset_parameters()
        self._initialise()

    def _adopt(self) -> None:
        self.lambda_max = None

    def _weights_and_bias(self) -> tuple[Sequence[Tensor], Tensor | None]:
        lin = self.linear
        return lin.weight.chunk(self._k, 1), lin.bias

    def forward(
        self,
        graph: Any,
        feat: Tensor,
        lambda_max: LambdaMax = None,
        edge_weight: Tensor | None = None,
    ) -> Tensor:
        """
        Args:
            graph: A homogeneous graph, or a batch of them.
            feat: Features, dense [N, ..., in] or sparse [N, in].
            lambda_max: Takes precedence over the constructor's.
            edge_weight: [E] weights.

        Returns:
            [N, ..., out].
        """
        lambda_max = self.lambda_max if lambda_max is None else lambda_max
        return modes.outside_compiler(self._convolve)(graph, feat, lambda_max, edge_weight)

    @modes.recomputed_whole
    def _convolve(self, graph: Any, feat: Any, lambda_max: Any, edge_weight: Any) -> Tensor:
        check_graph(graph)
        checks.features("feat", feat)
        given = read_graph(graph, edge_weight, feat)
        propagate = _scaled_laplacian(given, graph, feat, self.variant, lambda_max)
        if is_plain(self.linear, torch.nn.Linear):
            weights, bias = self._weights_and_bias()
            checks.fits("feat", feat, weights[0], weights[0].size(1))
            out = filters.chebyshev(propagate, linear, feat, weights, bias)
        else:
            terms = filters.chebyshev_terms(propagate, feat.to_dense(), self._k)
            out = self.linear(torch.cat(terms, -1).to(feat.dtype))
        return finish(out, feat, self.activation or None)

    def extra_repr(self) -> str:
        return f"k={self._k}{self._variant_repr()}"


class TemporalChebConv(TemporalBase):
    """A Chebyshev convolution of every time step of a signal on one graph.

    Its `weight` is [K, in, out], and all time steps share it.
    """

    def forward(self, graph: Any, feat: Tensor, edge_weight: Tensor | None = None) -> Tensor:
        """Map (batch, nodes, in, time) to (batch, nodes, out, time)."""
        return modes.outside_compiler(self._convolve)(graph, feat, edge_weight)

    @modes.recomputed_whole
    def _convolve(self, graph: Any, feat: Any, edge_weight: Any) -> Tensor:
        check_graph(graph)
        feat = self._by_node("feat", feat)
        given = read_graph(graph, edge_weight, feat)
        propagate = _scaled_laplacian(given, graph, feat, self.variant, self.lambda_max)
        return self._filter(propagate, linear, feat)
