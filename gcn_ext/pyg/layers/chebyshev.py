"""The Chebyshev layers."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch_geometric.nn as builtin
from torch import Tensor

from gcn_ext import checks
from gcn_ext.core import filters
from gcn_ext.core.conventions import CHEBYSHEV
from gcn_ext.graph import validation
from gcn_ext.nn.chebyshev import ChebIIBase, Chebyshev, TemporalBase
from gcn_ext.nn.drop_in import AnyLayer, DropIn
from gcn_ext.nn.layer import Activation, Initializer
from gcn_ext.nn.modules import member
from gcn_ext.operator.lambda_max import LambdaMax, read_lambda
from gcn_ext.pyg.conventions import NORMALIZATIONS, get_laplacian, runs_per_edge, skips_hooks
from gcn_ext.pyg.graph import Adjacency
from gcn_ext.pyg.layer import PyGLayer
from gcn_ext.runtime.entry import entry


class _Spectral(Chebyshev, PyGLayer):
    _weight_argument, _stock_message = "norm", builtin.ChebConv.message
    _stored_as = "pyg"


def _is_not_symmetric(layer: AnyLayer) -> str | None:
    if layer.normalization != "sym":
        return f"`normalization={layer.normalization!r}` could answer differently"
    return None


class ChebConv(_Spectral, builtin.ChebConv):
    """The spectral convolution of Defferrard et al. (2016), a drop-in for PyG's `ChebConv`.

    It computes `activation(Σ_k T_k(L̃) X W_k + b)` for k < K, where `L̃ = 2L/λ - I` and T_k is the
    k-th Chebyshev polynomial. Each node sees K - 1 hops.

    Args:
        in_channels: Features per input node, or -1 to take that from the first call.
        out_channels: Features per output node.
        K: The number of terms.
        normalization: `"sym"`, `"rw"` or `None`, for PyG's three Laplacians.
        bias: Whether to add a learnable bias.
        variant: Chooses L, in place of `normalization`. `None` keeps PyG's conventions.
        lambda_max: λ: a number, one per graph, `"exact"`, or `None` for the default.
        activation: Applied to the output.
        weight_initializer: Fills each W_k in place, seen as [out, in].
        bias_initializer: Fills the bias in place.
        **kwargs: The arguments of `MessagePassing`.
    """

    _stored_as = "pyg cheb"
    _drop_in = DropIn(
        builtin.ChebConv,
        get_laplacian,
        extras=("variant", "lambda_max", "activation", "weight_initializer", "bias_initializer"),
        differs=(_is_not_symmetric, skips_hooks(2)),
        gains_nothing=(runs_per_edge,),
    )

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        K: int,
        normalization: str | None = "sym",
        bias: bool = True,
        *,
        variant: str | None = None,
        lambda_max: LambdaMax = None,
        activation: Activation = None,
        weight_initializer: Initializer = None,
        bias_initializer: Initializer = None,
        **kwargs: Any,
    ) -> None:
        K = checks.count("K", K)
        checks.choice("normalization", normalization, NORMALIZATIONS)
        super().__init__(
            *checks.channels(in_channels, out_channels), K, normalization, bias, **kwargs
        )
        self._set_options(variant, activation, weight_initializer, bias_initializer)
        self.activation, self.lambda_max = activation, read_lambda(lambda_max)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self._initialise()

    def _weights_and_bias(self) -> tuple[Sequence[Tensor], Tensor | None]:
        return [lin.weight for lin in self.lins], self.bias

    def _is_normalised(self) -> bool:
        return super()._is_normalised() and bool(self.variant or self.normalization)

    def _contradictions(self, variant: str) -> Mapping[str, object]:
        found = dict(super()._contradictions(variant))
        if self.normalization != "sym" and NORMALIZATIONS[self.normalization] != variant:
            found["normalization"] = self.normalization
        return found

    @entry
    def forward(
        self,
        x: Tensor,
        edge_index: Adjacency,
        edge_weight: Tensor | None = None,
        batch: Tensor | None = None,
        lambda_max: LambdaMax = None,
    ) -> Tensor:
        """
        Args:
            x: Features, dense [..., N, in] or sparse [N, in].
            edge_index: [2, E] ids, a sparse matrix read as [dst, src], or a `Graph`.
            edge_weight: [E] weights, or [B, E] for `x` of [B, N, in].
            batch: The graph of each node, so that each graph has its own λ.
            lambda_max: Takes precedence over the constructor's.

        Returns:
            [..., N, out].
        """
        x, value = self._read_features(x), self._read_lambda(lambda_max)
        batch = validation.batch(batch, x.shape[-2], x.device)
        L = self._laplacian(x, edge_index, edge_weight, value, batch)
        weights = self._weights(list(member(self, "lins")), x)
        out = filters.series(L, x, weights, len(weights), member(self, "bias"), CHEBYSHEV)
        return self._result(out, x, self.activation)

    def __repr__(self) -> str:
        if self.variant is None:
            return super().__repr__()
        sizes = f"{self.in_channels}, {self.out_channels}, K={len(self.lins)}"
        return f"{type(self).__name__}({sizes}{self._variant_repr()})"


class ChebIIConv(ChebIIBase, _Spectral):
    """The filter of ChebNetII (He, Wei and Wen 2022): `Σ_k c_k T_k(L̃) X`, with no weight matrix.

    Its `weight` holds the filter's K gains at the Chebyshev nodes, lowest frequency first. They
    start at 1 and pass through ReLU, and the c_k interpolate them.
    """

    message = builtin.ChebConv.message

    @entry
    def forward(
        self,
        x: Tensor,
        edge_index: Adjacency,
        edge_weight: Tensor | None = None,
        batch: Tensor | None = None,
        lambda_max: LambdaMax = None,
    ) -> Tensor:
        """Filter `x`, with the arguments of `ChebConv.forward`."""
        x, value = self._read_features(x), self._read_lambda(lambda_max)
        batch = validation.batch(batch, x.shape[-2], x.device)
        return self._filter(self._laplacian(x, edge_index, edge_weight, value, batch), x)


class TemporalChebConv(TemporalBase, _Spectral):
    """A Chebyshev convolution of every time step of a signal on one graph.

    Its `weight` is [K, in, out], and all time steps share it.
    """

    message = builtin.ChebConv.message

    @entry
    def forward(
        self, x: Tensor, edge_index: Adjacency, edge_weight: Tensor | None = None
    ) -> Tensor:
        """Map (batch, nodes, in, time) to (batch, nodes, out, time). Weights may be [batch, E]."""
        x, value = self._by_step("x", x), self._read_lambda(None)
        return self._filter(self._laplacian(x, edge_index, edge_weight, value), x)
