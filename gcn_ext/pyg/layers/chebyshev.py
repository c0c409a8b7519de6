"""The Chebyshev layers."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch_geometric.nn as builtin
from torch import Tensor

from gcn_ext import checks
from gcn_ext.core import filters
from gcn_ext.core.conventions import CONVENTIONS
from gcn_ext.core.graph import Graph
from gcn_ext.core.operator import Operator
from gcn_ext.core.spectrum import LambdaMax, read_lambda
from gcn_ext.kernels import forms
from gcn_ext.kernels.call import entry
from gcn_ext.modes import member
from gcn_ext.nn.chebyshev import ChebIIBase, Chebyshev, TemporalBase
from gcn_ext.nn.layer import Activation, Initializer
from gcn_ext.pyg.graph import read_graph
from gcn_ext.pyg.layer import Passing

_NORMALIZATIONS = {None: "laplacian", "rw": "laplacian_rw", "sym": "laplacian_sym"}


class _Spectral(Chebyshev, Passing):
    _weight_argument, _stock_message = "norm", builtin.ChebConv.message
    _stored_as = "pyg"

    def _laplacian(
        self, x: Tensor, graph: Any, weight: Any, batch: Any, lambda_max: Any, convention: str
    ) -> Operator:
        """This layer's L̃, on the caller's graph over `x`."""
        convention = self._variant_or(convention)
        signed = graph._may_be_signed() if isinstance(graph, Graph) else forms.origin(graph)
        lambda_max = self._lambda(lambda_max, convention, weight is not None or bool(signed))
        if batch is not None and isinstance(lambda_max, float):
            batch, _ = None, checks.batch(batch, x.shape[-2], x.device)
        graph, origin = read_graph(graph, weight, x, batch, self.flow != "source_to_target")
        return self._routed(x, graph, origin, convention, None, lambda_max)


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

    _replaces, _stored_as, _bypassed = builtin.ChebConv, "pyg cheb", 2
    _extras = "variant", "lambda_max", "activation", "weight_initializer", "bias_initializer"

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
        checks.choice("normalization", normalization, _NORMALIZATIONS)
        super().__init__(
            *checks.channels(in_channels, out_channels), K, normalization, bias, **kwargs
        )
        self._set_options(variant, activation, weight_initializer, bias_initializer)
        self.activation, self.lambda_max = activation, read_lambda(lambda_max)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self._initialise()

    @classmethod
    def _could_differ(cls, layer: Any) -> str | None:
        if layer.normalization != "sym":
            return f"`normalization={layer.normalization!r}` could answer differently"
        return super()._could_differ(layer)

    def _weights_and_bias(self) -> tuple[Sequence[Tensor], Tensor | None]:
        return [lin.weight for lin in self.lins], self.bias

    def _contradictions(self, variant: str) -> Mapping[str, object]:
        found = dict(super()._contradictions(variant))
        if self.normalization != "sym" and _NORMALIZATIONS[self.normalization] != variant:
            found["normalization"] = self.normalization
        return found

    @entry
    def forward(
        self,
        x: Tensor,
        edge_index: Any,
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
        x, convention = self._inward(x), f"pyg cheb {self.normalization} {self.flow}"
        if convention not in CONVENTIONS:
            checks.choice("normalization", self.normalization, _NORMALIZATIONS)
        L = self._laplacian(x, edge_index, edge_weight, batch, lambda_max, convention)
        weights = self._weights(list(member(self, "lins")), x)
        out = filters.series(L, x, weights, len(weights), member(self, "bias"), filters.CHEBYSHEV)
        return self._outward(out, x, self.activation)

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
        edge_index: Any,
        edge_weight: Tensor | None = None,
        batch: Tensor | None = None,
        lambda_max: LambdaMax = None,
    ) -> Tensor:
        """Filter `x`, with the arguments of `ChebConv.forward`."""
        x = self._inward(x)
        L = self._laplacian(x, edge_index, edge_weight, batch, lambda_max, "laplacian_sym")
        return self._filter(L, x)


class TemporalChebConv(TemporalBase, _Spectral):
    """A Chebyshev convolution of every time step of a signal on one graph.

    Its `weight` is [K, in, out], and all time steps share it.
    """

    message = builtin.ChebConv.message

    @entry
    def forward(self, x: Tensor, edge_index: Any, edge_weight: Tensor | None = None) -> Tensor:
        """Map (batch, nodes, in, time) to (batch, nodes, out, time). Weights may be [batch, E]."""
        x = self._by_step("x", x)
        return self._filter(
            self._laplacian(x, edge_index, edge_weight, None, None, "laplacian_sym"), x
        )
