"""The models and coarsening, with DGL's calling convention."""

from typing import Any

import dgl
import torch
from torch import Tensor, nn

from gcn_ext import checks
from gcn_ext.dgl.graph import read_graph, with_batch
from gcn_ext.dgl.layers.chebyshev import ChebConv, ChebIIConv
from gcn_ext.dgl.layers.gcn import GraphConv
from gcn_ext.graph.dgl_graphs import DGLGraph
from gcn_ext.graph.graph import Graph
from gcn_ext.nn import coarsening
from gcn_ext.nn.drop_in import AnyLayer
from gcn_ext.nn.layer import Activation
from gcn_ext.nn.models import ChebNetBase, ChebNetIIBase, ClassifierBase, GCNBase
from gcn_ext.runtime.entry import entry
from gcn_ext.runtime.mode import find_mode


class GCN(GCNBase):
    """`GraphConv` layers with ReLU and dropout between them."""

    _layer = GraphConv

    @entry
    def forward(
        self,
        graph: DGLGraph,
        feat: Tensor,
        eweight: Tensor | list[Tensor] | None = None,
        *,
        degree: Tensor | None = None,
    ) -> Tensor:
        """Logits per node.

        Args:
            graph: A graph, or a list of one block per layer.
            feat: Features of the nodes, or of the first block's input nodes.
            eweight: Edge weights, as a list if `graph` is one.
            degree: The input nodes' entries of `gcn_ext.degree`, for blocks and sampled subgraphs.
        """
        graphs, weights = self._per_layer("graph", graph), self._per_layer("eweight", eweight)

        def convolve(i: int, conv: nn.Module, h: Tensor) -> Tensor:
            known = degree[: h.size(0)] if i and degree is not None else degree
            return conv(graphs[i], h, edge_weight=weights[i], degree=known)

        return self._run(feat, convolve)

    def _per_layer(self, name: str, value: Any) -> Any:
        if not isinstance(value, (list, tuple)) or (
            name == "graph" and checks.is_graph_and_weights(value)  # the layer says what is wrong
        ):
            return [value] * self.num_layers
        if len(value) != self.num_layers:
            raise ValueError(
                f"`{name}` lists {len(value)} items, but the model has {self.num_layers} layers. "
                "Pass one per layer."
            )
        return value


class ChebNet(ChebNetBase):
    """`ChebConv` layers with ReLU and dropout between them."""

    @staticmethod
    def _layer(a: int, b: int, K: int, activation: Activation = None, **options: Any) -> ChebConv:
        return ChebConv(a, b, K, activation, **options)

    @entry
    def forward(self, graph: DGLGraph, feat: Tensor, eweight: Tensor | None = None) -> Tensor:
        """Logits per node. See `ChebConv.forward`."""
        return self._run(feat, lambda _, conv, h: conv(graph, h, edge_weight=eweight))


class ChebNetII(ChebNetIIBase):
    """Linear layers, then one learned `ChebIIConv`, named `filter` (He, Wei and Wen 2022)."""

    _layer = ChebIIConv

    @entry
    def forward(self, graph: DGLGraph, feat: Tensor, eweight: Tensor | None = None) -> Tensor:
        """Logits per node. See `ChebConv.forward`."""
        return self.filter(graph, self._transform("feat", feat), edge_weight=eweight)


class GraphClassifier(ClassifierBase):
    """`GraphConv` layers with coarsenings between them, a readout and a linear layer."""

    _layer = GraphConv

    def forward(self, graph: DGLGraph, feat: Tensor, eweight: Tensor | None = None) -> Tensor:
        """Logits of shape [graphs, out], for a graph or a batch from `dgl.batch`.

        For `feat` of [N, B, in] they are [B, out], or on a batch, [B, graphs, out].
        """
        checks.features("feat", feat, dim=3 if getattr(feat, "ndim", 0) == 3 else 2)
        x = _swapped(feat)
        return self._run(x, graph, eweight, *_read_batch(graph, x, eweight))

    def _convolve(
        self, conv: nn.Module, x: Tensor, graph: DGLGraph, weight: Tensor | None
    ) -> Tensor:
        return _swapped(conv(graph, _swapped(x), edge_weight=weight))

    def _sees_coarse_graph(self, conv: AnyLayer) -> None:
        conv.set_allow_zero_in_degree(True)  # a component can shrink to one node


def coarsen(
    graph: DGLGraph, feat: Tensor, edge_weight: Tensor | None = None, *, pool: str = "max"
) -> tuple[DGLGraph, Tensor, Tensor, Tensor]:
    """Roughly halve a graph, by merging the ends of the edges of a heavy-edge matching.

    Args:
        graph: A homogeneous graph or a batch. A graph is coarsened alike in any batch.
        feat: Features, [N, F].
        edge_weight: [E] weights.
        pool: `"max"`, `"mean"` or `"sum"` of the merged nodes' features.

    Returns:
        `(graph, feat, edge_weight, cluster)`. The graph is batched as the input was, and
            `cluster[i]` is the node that node i became.
    """
    checks.features("feat", feat, dim=2)
    given, size = _read_batch(graph, feat, edge_weight)
    coarse, idtype = coarsening.coarsen(given, feat, pool), getattr(graph, "idtype", torch.int64)
    smaller = dgl.graph(tuple(coarse.edge_index), num_nodes=len(coarse.x), idtype=idtype)
    owners = coarse.batch, coarse.batch[coarse.edge_index[0]]
    count = size or given.num_graphs(find_mode(feat.device))
    nodes, edges = (owner.bincount(minlength=count).to(idtype) for owner in owners)
    smaller.set_batch_num_nodes(nodes)
    smaller.set_batch_num_edges(edges)
    return smaller, coarse.x, coarse.edge_weight, coarse.cluster


@entry
def _read_batch(graph: DGLGraph, x: Tensor, weight: Tensor | None) -> tuple[Graph, int | None]:
    """The graph, and the number of graphs in it, unless only a `batch` vector tells."""
    mode = find_mode(x.device)
    return with_batch(read_graph(graph, weight, x, mode), graph, mode), graph.batch_size


def _swapped(x: Tensor) -> Tensor:
    """Between DGL's [N, B, F] and [B, N, F]."""
    return x.transpose(0, 1) if x.ndim == 3 else x
