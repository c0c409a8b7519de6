"""The Chebyshev layers."""

from collections.abc import Sequence

import dgl.nn.pytorch as builtin
import torch.nn.functional as F
from torch import Tensor

from gcn_ext import checks
from gcn_ext.core import filters
from gcn_ext.core.conventions import CHEBYSHEV, DGL_CHEB
from gcn_ext.dgl.graph import with_batch
from gcn_ext.dgl.layer import DGLLayer
from gcn_ext.graph.dgl_graphs import DGLGraph
from gcn_ext.graph.graph import Graph
from gcn_ext.nn.chebyshev import ChebIIBase, Chebyshev, TemporalBase
from gcn_ext.nn.drop_in import DropIn
from gcn_ext.nn.layer import Activation, Initializer
from gcn_ext.operator.lambda_max import Lambda, LambdaMax, read_lambda
from gcn_ext.runtime.entry import entry
from gcn_ext.runtime.mode import Mode


class _Spectral(Chebyshev, DGLLayer):
    _stored_as = "dgl"

    def _lambda_for(self, graph: DGLGraph, given: LambdaMax) -> Lambda:
        """λ, if it fits the batch. One number for all, as in `[2] * size`, becomes a float."""
        value = self._read_lambda(given)
        if isinstance(value, tuple):
            found, same = len(value), value[0] > 0 and len(set(value)) == 1
        elif isinstance(value, Tensor):
            found, same = value.numel() if value.shape[1:] in ((), (1,)) else value.size(1), False
        else:
            return value
        size = 1 if found == 1 else getattr(graph, "batch_size", None)
        if size not in (None, 1, found):
            raise ValueError(
                f"`lambda_max` has {found} entries, but `graph` holds {size} graph(s). Pass one "
                "number, or one per graph."
            )
        return value[0] if isinstance(value, tuple) and same and size == found else value

    def _with_batch(self, graph: Graph, given: DGLGraph, batch: Tensor | None, mode: Mode) -> Graph:
        return with_batch(graph, given, mode)


class ChebConv(_Spectral, builtin.ChebConv):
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

    _stored_as = "dgl cheb"
    _drop_in = DropIn(
        builtin.ChebConv,
        lambda layer, graph: DGL_CHEB,
        extras=("variant", "lambda_max", "weight_initializer", "bias_initializer"),
    )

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

    def _weights_and_bias(self) -> tuple[Sequence[Tensor], Tensor | None]:
        lin = self.linear
        return lin.weight.chunk(self._k, 1), lin.bias

    @entry
    def forward(
        self,
        graph: DGLGraph,
        feat: Tensor,
        lambda_max: LambdaMax = None,
        edge_weight: Tensor | None = None,
    ) -> Tensor:
        """
        Args:
            graph: A homogeneous graph, a batch of them, or a `Graph`.
            feat: Features, dense [N, ..., in] or sparse [N, in].
            lambda_max: Takes precedence over the constructor's.
            edge_weight: [E] weights, or [E, B, 1] for `feat` of [N, B, in].

        Returns:
            [N, ..., out].
        """
        x, value = self._read_features(feat), self._lambda_for(graph, lambda_max)
        L = self._laplacian(x, graph, edge_weight, value)
        weight, bias = self._linear(self.linear, x, self._k)
        out = filters.series(L, x, weight, self._k, bias, CHEBYSHEV)
        return self._result(out, x, self.activation or None)

    def extra_repr(self) -> str:
        return f"k={self._k}{self._variant_repr()}"


class ChebIIConv(ChebIIBase, _Spectral):
    """The filter of ChebNetII (He, Wei and Wen 2022): `Σ_k c_k T_k(L̃) X`, with no weight matrix.

    Its `weight` holds the filter's K gains at the Chebyshev nodes, lowest frequency first. They
    start at 1 and pass through ReLU, and the c_k interpolate them.
    """

    @entry
    def forward(
        self,
        graph: DGLGraph,
        feat: Tensor,
        lambda_max: LambdaMax = None,
        edge_weight: Tensor | None = None,
    ) -> Tensor:
        """Filter `feat`, with the arguments of `ChebConv.forward`."""
        x, value = self._read_features(feat), self._lambda_for(graph, lambda_max)
        return self._filter(self._laplacian(x, graph, edge_weight, value), x)


class TemporalChebConv(TemporalBase, _Spectral):
    """A Chebyshev convolution of every time step of a signal on one graph.

    Its `weight` is [K, in, out], and all time steps share it.
    """

    @entry
    def forward(self, graph: DGLGraph, feat: Tensor, edge_weight: Tensor | None = None) -> Tensor:
        """Map (batch, nodes, in, time) to (batch, nodes, out, time).

        Weights for each sample are [E, batch, 1], or like `feat` with the batch first, [batch, E].
        """
        x, value = self._by_step("feat", feat), self._lambda_for(graph, None)
        if isinstance(edge_weight, Tensor) and edge_weight.ndim == 2 and edge_weight.size(1) != 1:
            edge_weight = edge_weight.T.unsqueeze(-1)
        return self._filter(self._laplacian(x, graph, edge_weight, value), x)
