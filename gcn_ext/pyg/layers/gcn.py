"""The GCN layer."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch_geometric.nn as builtin
from torch import Tensor

from gcn_ext import checks
from gcn_ext.core import filters
from gcn_ext.core.conventions import VARIANTS
from gcn_ext.nn.drop_in import AnyLayer, DropIn
from gcn_ext.nn.layer import Activation, Initializer
from gcn_ext.nn.modules import member
from gcn_ext.pyg.conventions import gcn_norm, runs_per_edge
from gcn_ext.pyg.graph import Adjacency
from gcn_ext.pyg.layer import PyGLayer
from gcn_ext.runtime.entry import entry


def _is_improved(layer: AnyLayer) -> str | None:
    """PyG ignores `improved` on a graph without weights, and ours applies it there too."""
    return "`improved=True` could answer differently" if layer.improved else None


class GCNConv(PyGLayer, builtin.GCNConv):
    """The graph convolution of Kipf and Welling (2017), a drop-in for PyG's `GCNConv`.

    It computes `activation(M X W + b)`. By default `M = D̂^-½ Â D̂^-½`, so node i gets
    `Σ_j w_ji x_j W / √(d_i d_j) + b`, over its in-neighbours and itself.

    Args:
        in_channels: Features per input node, or -1 to take that from the first call.
        out_channels: Features per output node.
        improved: Give added self-loops a weight of 2, even on an unweighted graph, unlike PyG.
        cached: Changes no result: every layer caches, and none goes stale.
        add_self_loops: Whether to add self-loops. By default, the same as `normalize`.
        normalize: Whether to divide by the square roots of the degrees.
        bias: Whether to add a learnable bias.
        variant: Chooses M, in place of the options above. `None` keeps PyG's conventions.
        activation: Applied to the output.
        weight_initializer: Fills the weight in place, seen as [out, in].
        bias_initializer: Fills the bias in place.
        **kwargs: The arguments of `MessagePassing`.
    """

    _stored_as, _builtin_saves_x = "pyg gcn", True
    _drop_in = DropIn(
        builtin.GCNConv,
        gcn_norm("normalize", "add_self_loops", "improved"),
        extras=("variant", "activation", "weight_initializer", "bias_initializer"),
        differs=(_is_improved,),
        gains_nothing=(runs_per_edge,),
    )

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
        super().__init__(*checks.channels(in_channels, out_channels), *options, **kwargs)
        self._loops_chosen = add_self_loops is not None
        self._set_options(variant, activation, weight_initializer, bias_initializer)
        self.activation = activation

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self._initialise()

    def _weights_and_bias(self) -> tuple[Sequence[Tensor], Tensor | None]:
        return [self.lin.weight], self.bias

    def _contradictions(self, variant: str) -> Mapping[str, object]:
        return {**super()._contradictions(variant), **({"improved": True} if self.improved else {})}

    def _chose_loops(self) -> bool:
        """Whether the caller set `add_self_loops`. For a converted layer, only its value tells."""
        return self.__dict__.setdefault("_loops_chosen", self.add_self_loops != self.normalize)

    def __setattr__(self, name: str, value: Any) -> None:
        """`to_hetero` reads `add_self_loops`, so it follows `variant` unless the caller set it."""
        if name == "variant" and (value or self.variant) and not self._chose_loops():
            rule = VARIANTS.get(str(value))
            self.__dict__["add_self_loops"] = bool(rule.fill) if rule else self.normalize
        elif name == "add_self_loops" and name in vars(self):
            self._loops_chosen = True
        super().__setattr__(name, value)

    @entry
    def forward(
        self,
        x: Tensor | tuple[Tensor, Tensor | None],
        edge_index: Adjacency,
        edge_weight: Tensor | None = None,
        *,
        degree: Tensor | None = None,
    ) -> Tensor:
        """
        Args:
            x: Features, dense [..., N, in] or sparse [N, in], or a pair for a bipartite graph.
            edge_index: [2, E] ids, a sparse matrix read as [dst, src], or a `Graph`.
            edge_weight: [E] weights, or [B, E] for `x` of [B, N, in].
            degree: On a sampled subgraph, its nodes' entries of `gcn_ext.degree`.

        Returns:
            [..., N, out], with one row per destination node.
        """
        h, pair = self._read_sources(x)
        M = self._operator(h, edge_index, edge_weight, degree, pair)
        (weight,) = self._weights((member(self, "lin"),), h)
        return self._result(filters.gcn(M, h, weight, member(self, "bias")), h, self.activation)
