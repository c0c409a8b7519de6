"""What the DGL layers share. `torch.compile` cannot trace a DGL graph, so it runs them eagerly."""

import math
from typing import Any

import dgl
import torch
from torch import Tensor

from gcn_ext import checks
from gcn_ext.core.protocols import Bias, Weight
from gcn_ext.dgl import kernel
from gcn_ext.dgl.graph import read_graph
from gcn_ext.graph.dgl_graphs import DGLGraph, read_ids
from gcn_ext.graph.graph import Graph
from gcn_ext.nn.layer import Activation, Layer, Pair
from gcn_ext.nn.modules import plain_linear
from gcn_ext.operator import small
from gcn_ext.operator.assemble import Recipe
from gcn_ext.operator.bound import BoundOperator, Builtin
from gcn_ext.runtime.mode import Mode

_BUILTIN = Builtin(kernel.backend, fuses=True)


class ArgumentError(ValueError, dgl.DGLError):
    """Bad input for which the built-in raises `DGLError`, so that either `except` catches it."""


class DGLLayer(Layer):
    _graph_argument, _outputs_name, _builtin_fuses = "graph", "_out_feats", True
    _allow_zero_in_degree = True  # for a layer whose built-in lacks the option
    _takes_weights_per_feature = False

    def _read_features(self, x: object, name: str = "feat") -> Tensor:
        if isinstance(x, Tensor) and not (x.is_floating_point() or x.is_complex()):
            dtypes = (parameter.dtype for parameter in self.parameters())
            x = x.to(next(dtypes, torch.get_default_dtype()))  # such as one-hot codes
        x = checks.features(name, x)
        return x if x.ndim == 2 else x.movedim(0, -2)

    def _result(self, out: Tensor, x: Tensor, activation: Activation = None) -> Tensor:
        if out.dtype != x.dtype:
            out = out.to(x.dtype)
        if out.ndim > 2:
            out = out.movedim(-2, 0).contiguous()
        return out if activation is None else activation(out)

    def _linear(self, module: torch.nn.Module, x: Tensor, terms: int = 1) -> tuple[Weight, Bias]:
        """The weight and bias of `module`, or a function if it is more than those."""
        if (found := plain_linear(module, (torch.nn.Linear,))) is None:
            return self._as_function(module, x), None
        checks.fits("feat", x, found[0], found[0].shape[1] // terms)
        return found

    def _count_edges(self, given: DGLGraph) -> float:
        return given.num_edges() if isinstance(given, dgl.DGLGraph) else math.inf

    def _read_graph(
        self,
        x: Tensor,
        given: DGLGraph,
        weight: Tensor | None,
        mode: Mode,
        pair: Pair | None = None,
    ) -> Graph:
        return read_graph(given, weight, x, mode, bool(pair), self._takes_weights_per_feature)

    def _read_small_graph(
        self, x: Tensor, given: DGLGraph, weight: Tensor | None, mode: Mode, pair: Pair | None
    ) -> small.SmallGraph | None:
        if not isinstance(given, dgl.DGLGraph):
            return None
        if mode.gpu and weight is not None and self._needs_in_edges():
            return None  # the general way waits to look for them once, and not for each new weight
        tensors, form, sizes, kind, *_ = read_ids(given, mode)
        if form != "src_dst" or sizes is None or sizes[0] != x.shape[-2]:
            return None
        kind = "bipartite" if pair and kind == "square" else kind
        graph = small.read_graph(tensors, form, sizes, kind, weight, x, mode)
        return None if graph is None or self._refuses(graph) else graph

    def _bind(self, graph: Graph, recipe: Recipe, dtype: torch.dtype, mode: Mode) -> BoundOperator:
        if mode.eager and not mode.captured and self._refuses(graph):
            raise ArgumentError(
                "`graph` has nodes without in-edges, whose output would be the bias alone. "
                "Construct the layer with `variant='sym'` or `allow_zero_in_degree=True`. For a "
                "DGL graph without weights, you can also pass `dgl.add_self_loop(graph)`."
            )
        return BoundOperator(graph, recipe, dtype, mode, _BUILTIN)

    def _needs_in_edges(self) -> bool:
        return not self._allow_zero_in_degree and self.variant is None

    def _refuses(self, graph: Any) -> bool:
        """Whether a `Graph` or a `SmallGraph` has nodes without in-edges, and must not."""
        if not self._needs_in_edges():
            return False
        edges = graph.edges
        memo = edges.memo if edges.zeros_are_edges else graph.memo  # a matrix's weights decide
        if (found := memo.get("zero in-degree")) is None:
            degrees = edges.count("in", graph.weight, torch.float32)
            found = memo["zero in-degree"] = not degrees.all()
        return found
