"""The layers, as PyG `MessagePassing` modules."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch_geometric.nn as builtin
from torch import Tensor
from torch.nn.parameter import is_lazy

from gcn_ext.core import checks, filters, modes
from gcn_ext.core.options import Activation, Initializer, LayerOptions, finish, is_plain
from gcn_ext.core.recipe import chebyshev_recipe, gcn_recipe
from gcn_ext.core.spectrum import LambdaMax, read_lambda
from gcn_ext.core.temporal import TemporalBase
from gcn_ext.core.variants import CONVENTIONS, LAPLACIANS, VARIANTS
from gcn_ext.kernels.dense import linear
from gcn_ext.kernels.routes import surplus
from gcn_ext.pyg.graph import form_of, read_graph
from gcn_ext.pyg.passing import Passing

_NORMALIZATIONS = {None: "laplacian", "rw": "laplacian_rw", "sym": "laplacian_sym"}


class _Layer(LayerOptions, Passing):
    """What the two subclasses of a built-in share."""

    activation: Activation

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self._initialise()

    def _contradictions(self, variant: str) -> Mapping[str, object]:
        return {} if self._sums() else {"aggr": self.aggr}

    def _adopt(self) -> None:
        self.activation = self.__dict__.get("activation", self._modules.get("activation"))
        self.__dict__.pop("propagate", None)  # PyG may have bound its generated one here

    def _plain_weights(self, lins: Sequence[Any], x: Tensor) -> list[Tensor] | None:
        """The weights of `lins`, if using them directly equals calling each on `x`."""
        lazy = [lin for lin in lins if type(lin) is builtin.Linear and lin.in_channels <= 0]
        if lazy := [lin for lin in lazy if is_lazy(lin.weight)]:
            for lin in lazy:
                lin.initialize_parameters(lin, (x,))
            self._initialise(with_bias=False)
        if not all(
            is_plain(lin, builtin.Linear, torch.nn.Linear) and lin.bias is None for lin in lins
        ):
            return None
        weights = [lin.weight for lin in lins]
        checks.fits("x", x, weights[0], weights[0].size(1))
        return weights


def _channels(in_channels: int, out_channels: int) -> tuple[int, int]:
    inputs = checks.count("in_channels", in_channels, least=-1)
    return inputs, checks.count("out_channels", out_channels)


def _traceable(x: Any, edge_index: Any, lambda_max: Any = None) -> bool:
    """Whether `torch.compile` can take a call whole. Any other runs eagerly, on the fused route."""
    dense = not isinstance(x, Tensor) or x.layout == torch.strided
    return dense and form_of(edge_index) == "edge_index" and not isinstance(lambda_max, str)


class GCNConv(_Layer, builtin.GCNConv):
    """The graph convolution of Kipf and Welling (2017), a drop-in for PyG's `GCNConv`.

    It computes `activation(M X W + b)`. By default `M = D̂^-½ Â D̂^-½`, so node i gets
    `Σ_j w_ji x_j W / √(d_i d_j) + b`, over its in-neighbours and itself.

    Args:
        in_channels: Features per input node, or -1 to take that from the first call.
        out_channels: Features per output node.
        improved: Give added self-loops a weight of 2.
        cached: Has no effect: every layer caches, and none goes stale.
        add_self_loops: Whether to add self-loops. By default, the same as `normalize`.
        normalize: Whether to divide by the square roots of the degrees.
        bias: Whether to add a learnable bias.
        variant: Chooses M, in place of the options above. `None` keeps PyG's conventions.
        activation: Applied to the output.
        weight_initializer: Fills the weight in place, seen as [out, in].
        bias_initializer: Fills the bias in place.
        **kwargs: The arguments of `MessagePassing`.
    """

    _variants = (None, *VARIANTS)
    _weight_argument, _stock_message = "edge_weight", builtin.GCNConv.message

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        improved: bool = False,
        cached: bool = False,
        add_self_loops: bool | None = None,
        normalize: bool = True,
        bias: bool = True,
        *,
        variant: str | None = None,
        activation: Activation = None,
        weight_initializer: Initializer = None,
        bias_initializer: Initializer = None,
        **kwargs: Any,
    ) -> None:
        options = improved, cached, add_self_loops, normalize, bias
        super().__init__(*_channels(in_channels, out_channels), *options, **kwargs)
        self._loops_chosen = add_self_loops is not None
        self._set_options(variant, activation, weight_initializer, bias_initializer)
        self.activation = activation

    def _adopt(self) -> None:
        super()._adopt()
        self._cached_edge_index = self._cached_adj_t = None

    def _weights_and_bias(self) -> tuple[Sequence[Tensor], Tensor | None]:
        return [self.lin.weight], self.bias

    def _contradictions(self, variant: str) -> Mapping[str, object]:
        rule, found = VARIANTS[variant], dict(super()._contradictions(variant))
        if self.improved:
            found["improved"] = True
        if not self.normalize and rule.dst_power:
            found["normalize"] = False
        if self._has_loop_option() and bool(self.add_self_loops) != bool(rule.fill):
            found["add_self_loops"] = self.add_self_loops
        return found

    def _has_loop_option(self) -> bool:
        """Whether the caller set `add_self_loops`. For a converted layer, only its value tells."""
        return self.__dict__.setdefault("_loops_chosen", self.add_self_loops != self.normalize)

    def _set_variant(self, variant: str | None) -> None:
        super()._set_variant(variant)
        if variant is not None:  # `to_hetero` reads this to see if a layer can be bipartite
            self.add_self_loops = bool(VARIANTS[variant].fill)

    def _convention(self, edge_index: Any, bipartite: bool) -> str:
        if not self.normalize:
            return "pyg gcn unnormalised"
        if not self.add_self_loops:
            return "pyg gcn bipartite" if bipartite else "pyg gcn no loops"
        if bipartite and self.variant is None:
            raise ValueError(
                "This graph joins two different sets of nodes, so it can have no self-loops. "
                "Construct the layer with `add_self_loops=False`."
            )
        return "pyg gcn " + form_of(edge_index) + (" improved" if self.improved else "")

    def forward(
        self,
        x: Tensor | tuple[Tensor, Tensor | None],
        edge_index: Any,
        edge_weight: Tensor | None = None,
        *,
        degree: Tensor | None = None,
    ) -> Tensor:
        """
        Args:
            x: Features, dense [..., N, in] or sparse [N, in], or a pair for a bipartite graph.
            edge_index: [2, E] ids, or a sparse matrix read as [dst, src].
            edge_weight: [E] weights.
            degree: On a sampled subgraph, its nodes' entries of `gcn_ext.degree`.

        Returns:
            [..., N, out], with one row per destination node.
        """
        if modes.compiling() and not _traceable(x, edge_index):
            return modes.outside_compiler(self._convolve)(x, edge_index, edge_weight, degree)
        return self._convolve(x, edge_index, edge_weight, degree)

    @modes.recomputed_whole
    def _convolve(self, x: Any, edge_index: Any, edge_weight: Any, degree: Any) -> Tensor:
        pair, num_dst = isinstance(x, (tuple, list)) and len(x) == 2, None
        if pair:
            x, x_dst = x if self.flow == "source_to_target" else x[::-1]
            num_dst = None if x_dst is None else self._nodes_first(x_dst).size(0)
        nodes = self._nodes_first(x)
        given = read_graph(edge_index, edge_weight, nodes, None, self.flow, num_dst)
        if pair:
            given = given._replace(kind="bipartite")
        convention = self._convention(edge_index, given.kind == "bipartite")
        recipe = gcn_recipe(given, x, self.variant, convention, degree)
        lin = self.lin
        weights = self._plain_weights([lin], x)
        propagate, commutes = self._propagator(given, recipe, x)
        if weights is not None and commutes:
            out = filters.gcn(propagate, linear, nodes, weights[0], self.bias, surplus(given, x))
        else:
            out = filters.gcn(propagate, linear, self._nodes_first(lin(x)), None, self.bias)
        return finish(self._nodes_back(out), x, self.activation)

    def __repr__(self) -> str:
        return super().__repr__()[:-1] + self._variant_repr() + ")"


class ChebConv(_Layer, builtin.ChebConv):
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

    _variants = (None, *LAPLACIANS)
    _weight_argument, _stock_message = "norm", builtin.ChebConv.message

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
        super().__init__(*_channels(in_channels, out_channels), K, normalization, bias, **kwargs)
        self._set_options(variant, activation, weight_initializer, bias_initializer)
        self.activation, self.lambda_max = activation, read_lambda(lambda_max)

    def _adopt(self) -> None:
        super()._adopt()
        self.lambda_max = None

    def _weights_and_bias(self) -> tuple[Sequence[Tensor], Tensor | None]:
        return [lin.weight for lin in self.lins], self.bias

    def _contradictions(self, variant: str) -> Mapping[str, object]:
        found = dict(super()._contradictions(variant))
        if self.normalization != "sym" and _NORMALIZATIONS[self.normalization] != variant:
            found["normalization"] = self.normalization
        return found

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
            edge_index: [2, E] ids, or a sparse matrix read as [dst, src].
            edge_weight: [E] weights.
            batch: The graph of each node, so that each graph has its own λ.
            lambda_max: Takes precedence over the constructor's.

        Returns:
            [..., N, out].
        """
        lambda_max = self.lambda_max if lambda_max is None else lambda_max
        arguments = x, edge_index, edge_weight, batch, lambda_max
        if modes.compiling() and not _traceable(x, edge_index, lambda_max):
            return modes.outside_compiler(self._convolve)(*arguments)
        return self._convolve(*arguments)

    @modes.recomputed_whole
    def _convolve(
        self, x: Any, edge_index: Any, edge_weight: Any, batch: Any, lambda_max: Any
    ) -> Tensor:
        nodes = self._nodes_first(x)
        given = read_graph(edge_index, edge_weight, nodes, batch, self.flow)
        convention = f"pyg cheb {self.normalization} {self.flow}"
        if convention not in CONVENTIONS:
            checks.choice("normalization", self.normalization, _NORMALIZATIONS)
        recipe = chebyshev_recipe(given, x, self.variant, convention, lambda_max)
        lins = list(self.lins)
        weights = self._plain_weights(lins, x)
        propagate, commutes = self._propagator(given, recipe, x)
        if weights is not None and commutes:
            out = self._nodes_back(filters.chebyshev(propagate, linear, nodes, weights, self.bias))
        else:
            terms = filters.chebyshev_terms(propagate, nodes.to_dense(), len(lins))
            parts = [lin(self._nodes_back(t).to(x.dtype)) for lin, t in zip(lins, terms)]
            out = filters.total([*parts, self.bias], recipe.dtype)
        return finish(out, x, self.activation)

    def __repr__(self) -> str:
        if self.variant is None:
            return super().__repr__()
        sizes = f"{self.in_channels}, {self.out_channels}, K={len(self.lins)}"
        return f"{type(self).__name__}({sizes}{self._variant_repr()})"


class TemporalChebConv(TemporalBase, Passing):
    """A Chebyshev convolution of every time step of a signal on one graph.

    Its `weight` is [K, in, out], and all time steps share it.
    """

    message = _stock_message = builtin.ChebConv.message
    _weight_argument = "norm"

    def forward(self, x: Tensor, edge_index: Any, edge_weight: Tensor | None = None) -> Tensor:
        """Map (batch, nodes, in, time) to (batch, nodes, out, time)."""
        if modes.compiling() and not _traceable(x, edge_index, self.lambda_max):
            return modes.outside_compiler(self._convolve)(x, edge_index, edge_weight)
        return self._convolve(x, edge_index, edge_weight)

    @modes.recomputed_whole
    def _convolve(self, x: Any, edge_index: Any, edge_weight: Any) -> Tensor:
        x = self._by_node("x", x)
        given = read_graph(edge_index, edge_weight, x)
        recipe = chebyshev_recipe(given, x, self.variant, "laplacian_sym", self.lambda_max)
        return self._filter(self._propagator(given, recipe, x)[0], linear, x)
