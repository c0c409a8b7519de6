"""The Chebyshev layers."""

from collections.abc import Sequence

import dgl.nn.pytorch as builtin
import torch.nn.functional as F
from torch import Tensor

from gcn_ext import checks
from gcn_ext.core import filters
from gcn_ext.core.conventions import CHEBYSHEV, DGL_CHEB
from gcn_ext.dgl.graph import read_graph, with_batch
from gcn_ext.dgl.layer import DGLLayer
from gcn_ext.graph.dgl_graphs import DGLGraph
from gcn_ext.nn.chebyshev import ChebIIBase, Chebyshev, TemporalBase
from gcn_ext.nn.drop_in import DropIn
from gcn_ext.nn.layer import Activation, Initializer
from gcn_ext.operator.assemble import Recipe
from gcn_ext.operator.bound import BoundOperator
from gcn_ext.operator.lambda_max import Lambda, LambdaMax, read_lambda
from gcn_ext.runtime.entry import entry
from gcn_ext.runtime.mode import find_mode


def _per_graph(values: tuple[float, ...] | Tensor, graph: DGLGraph) -> Lambda:
    """`values`, if they fit the batch, as a float if they are one number, as in `[2] * size`."""
    if isinstance(values, tuple):
        found, same = len(values), values[0] > 0 and len(set(values)) == 1
    else:
        found, same = values.numel() if values.shape[1:] in ((), (1,)) else values.size(1), False
    size = 1 if found == 1 else graph.batch_size
    if size not in (None, 1, found):
        raise ValueError(
            f"`lambda_max` has {found} entries, but `graph` holds {size} graph(s). Pass one "
            "number, or one per graph."
        )
    return values[0] if same and size == found else values


class _Spectral(Chebyshev, DGLLayer):
    _stored_as = "dgl"

    def _laplacian(
        self, x: Tensor, given: DGLGraph, weight: Tensor | None, lambda_max: LambdaMax
    ) -> BoundOperator:
        """This layer's L̃, on the caller's graph over `x`."""
        mode = find_mode(x.device)
        graph = read_graph(given, weight, x, mode)
        rule = self._rule(graph)
        if isinstance(value := self._lambda(lambda_max, rule, graph), (tuple, Tensor)):
            value = _per_graph(value, given)
        if not isinstance(value, float):
            graph = with_batch(graph, given, mode)
        return self._bind(graph, Recipe(rule, None, value), x.dtype, mode)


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
        x = self._read_features(feat)
        L = None
        if small := self._small_graph(x, graph, edge_weight):
            value = self._lambda(lambda_max, rule := self._rule(small), small)
            value = _per_graph(value, graph) if isinstance(value, tuple) else value
            L = small.operator(rule, value) if isinstance(value, float) else None
        L = L or self._laplacian(x, graph, edge_weight, lambda_max)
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
        x = self._read_features(feat)
        return self._filter(self._laplacian(x, graph, edge_weight, lambda_max), x)


class TemporalChebConv(TemporalBase, _Spectral):
    """A Chebyshev convolution of every time step of a signal on one graph.

    Its `weight` is [K, in, out], and all time steps share it.
    """

    @entry
    def forward(self, graph: DGLGraph, feat: Tensor, edge_weight: Tensor | None = None) -> Tensor:
        """Map (batch, nodes, in, time) to (batch, nodes, out, time).

        Weights for each sample are [E, batch, 1], or like `feat` with the batch first, [batch, E].
        """
        x = self._by_step("feat", feat)
        if isinstance(edge_weight, Tensor) and edge_weight.ndim == 2 and edge_weight.size(1) != 1:
            edge_weight = edge_weight.T.unsqueeze(-1)
        return self._filter(self._laplacian(x, graph, edge_weight, None), x)
