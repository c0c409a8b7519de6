"""A graph's matrix, as something for a user to hold and multiply by."""

import functools
import pickle
import weakref
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import unserializable_hook

from gcn_ext import checks
from gcn_ext.core.conventions import LAPLACIANS, VARIANTS
from gcn_ext.core.scatter import sum_dtype
from gcn_ext.graph.dense_edges import DenseEdges
from gcn_ext.graph.edges import Edges
from gcn_ext.graph.graph import Graph
from gcn_ext.graph.weights import Followed, arranged, current_values
from gcn_ext.operator import edge_dropout
from gcn_ext.operator.assemble import Recipe, prepare
from gcn_ext.operator.bound import BoundOperator
from gcn_ext.operator.lambda_max import Lambda, LambdaMax, read_lambda
from gcn_ext.operator.stale import refuse_changes
from gcn_ext.operator.variants import variant_rule
from gcn_ext.runtime.autograd import (
    Memo,
    hooks_saved_tensors,
    is_batched,
    is_recording,
    outside_inference_mode,
    remember,
)
from gcn_ext.runtime.entry import HasEdges, entry
from gcn_ext.runtime.mode import Mode, find_mode


class Operator(HasEdges):
    """A matrix made from a `Graph`, by `Graph.operator` or `Graph.scaled_laplacian`.

    `M @ x` is `M.to_dense() @ x`, in value, shape and gradients, without the dense matrix. It
    chooses its route and dtype at each product, so one that is held works in any later mode.
    """

    __module__ = "gcn_ext"

    edges: Edges
    graph: Graph  # with the values that its weights had when this was made
    _matrices: Memo | None  # by dtype, unless it was made in a mode that allows no caching
    _transposed = False
    _draw: edge_dropout.Draw | None = None
    _dropped: Memo  # by dtype: a matrix, and what `_draw` leaves of it

    def __init__(
        self,
        graph: Graph,
        variant: str,
        weight: Tensor | None = None,
        scaled: bool = False,
        lambda_max: LambdaMax = None,
    ) -> None:
        checks.choice("variant", variant, LAPLACIANS if scaled else VARIANTS)
        given: Lambda | None = None
        if scaled:
            checks.square("Graph", graph.edges.kind, "A scaled Laplacian")
            given = "default" if lambda_max is None else read_lambda(lambda_max, samples=True)
        mode, followed = find_mode(graph.edges.device), graph.followed
        if weight is None:
            now = graph.current(mode)
        else:
            followed = Followed(weight, "samples" if graph.batch_size is None else "dgl")
            values = arranged(*followed, graph.count_for_weights(), graph.edges.device)
            now = graph.with_weight(values, mode)
        if followed and now.weight is not None and now.matrices is None:  # it is not a copy yet
            now = Graph.of(now.edges, now.weight.clone(), now.batch, now.signed, now.origin, False)
        copy = given.clone() if isinstance(given, Tensor) else given
        self._set(now, variant, copy, mode)

        if mode.eager and followed and now.weight is not None:
            read = functools.partial(current_values, layout=followed.layout)
            refuse_changes("weights", followed.source, now.weight, now.edges, read)
        if mode.eager and isinstance(given, Tensor) and isinstance(copy, Tensor):
            refuse_changes("values of `lambda_max`", given, copy, now.edges, Tensor.detach)

    def _set(self, graph: Graph, variant: str, lambda_max: Lambda | None, mode: Mode) -> None:
        self.graph, self.edges, self._variant = graph, graph.edges, variant
        self._recipe = Recipe(variant_rule(variant, graph), None, lambda_max)
        self._matrices, self._dropped = None, {}
        if not mode.caches:
            return
        matrix = prepare(graph, self._recipe, self._dtype, mode)
        self._matrices = OrderedDict({self._dtype: matrix})  # a dict cannot be referred to weakly
        # A backward pass frees what autograd saved of a learnable matrix, so it is then made again.
        matrices = weakref.ref(self._matrices)
        for tensor in self._learnable() if is_recording() else []:
            tensor.register_hook(unserializable_hook(lambda _: (matrices() or {}).clear()))

    @property
    def _dtype(self) -> torch.dtype:
        return torch.float32 if self.graph.weight is None else sum_dtype(self.graph.weight.dtype)

    def _learnable(self) -> list[Tensor]:
        numbers = self.graph.weight, self._recipe.lambda_max
        return [t for t in numbers if isinstance(t, Tensor) and t.requires_grad]

    def bind(self, dtype: torch.dtype, mode: Mode) -> BoundOperator:
        """This operator for one call, on features of `dtype`."""
        graph, recipe, dtype, matrix = self.graph, self._recipe, sum_dtype(dtype), None
        # Activation checkpointing needs its two runs to save the same tensors, so both assemble.
        reuses = mode.eager and not (self._learnable() and hooks_saved_tensors())
        if self._matrices is not None and reuses and not mode.ordered:
            if (matrix := self._matrices.get(dtype)) is None and mode.caches:
                make = functools.partial(prepare, graph, recipe, dtype, mode)
                matrix = remember(self._matrices, dtype, make)
        bound = BoundOperator(
            graph, recipe, dtype, mode, matrix=matrix, transposed=self._transposed
        )
        if self._draw is not None:
            whole, dropped = self._dropped.get(dtype, (None, None)) if mode.caches else (None, None)
            if whole is not bound.prepared():
                with (
                    outside_inference_mode(),
                    torch.set_grad_enabled(mode.caches or is_recording()),
                ):
                    whole = bound.prepared()
                    dropped = edge_dropout.apply(self._draw, whole, graph, recipe.rule, mode)
                if mode.caches:
                    self._dropped[dtype] = whole, dropped
            bound.matrix = dropped
        return bound

    def bind_to(self, x: Tensor) -> BoundOperator:
        """Check the features `x`, and return this operator for one call on them."""
        checks.features("x", x)
        shape, mode = self.shape, find_mode(self.edges.device)
        checks.device("x", x.device, self.edges.device)
        if self.edges.kind != "square" and x.shape[-2] != shape[-1]:
            raise ValueError(
                f"`x` has {x.size(-2)} nodes, but the operator has shape {list(shape)}. Pass a row "
                "for each column: the sources in `num_nodes`, or for `M.T` the destinations."
            )
        checks.rows("x", x, shape[-1])
        checks.samples("x", x, shape[:-2], least=2)
        if mode.eager and x.layout == torch.strided and is_batched(x):  # in a user's backward pass
            mode = Mode()
        return self.bind(x.dtype, mode)

    @property
    def shape(self) -> torch.Size:
        """[destinations, sources], after a batch dimension if there are weights per sample."""
        edges, weight = self.edges, self.graph.weight
        sizes = edges.num_dst, edges.num_rows
        samples = () if weight is None else weight.shape[:-2]
        return torch.Size((*samples, *(sizes[::-1] if self._transposed else sizes)))

    @property
    def T(self) -> "Operator":
        """The transpose, of each sample's matrix if there are several."""
        other = self._copy()
        other._transposed = not self._transposed
        return other

    @entry
    def dropout(self, p: float, training: bool = True) -> "Operator":
        """A new operator that drops each edge and each added loop with probability `p`.

        That is after normalisation, and the rest are scaled by 1 / (1 - p). A Laplacian's I or D
        is never dropped. One draw serves all its products, its transpose and its copies.
        """
        checks.probability("p", p)
        if not training or not p:
            return self
        other, mode = self._copy(), find_mode(self.edges.device)
        with outside_inference_mode():
            other._draw = edge_dropout.draw(self.graph, float(p), self._draw, mode)
        other._dropped = {}
        return other

    def _copy(self) -> "Operator":
        other = object.__new__(Operator)
        other.graph, other.edges, other._variant = self.graph, self.edges, self._variant
        other._recipe, other._matrices = self._recipe, self._matrices
        other._transposed, other._draw, other._dropped = self._transposed, self._draw, self._dropped
        return other

    @entry
    def matmul(self, x: Tensor) -> Tensor:
        """`M @ x` for `x` of [N], [N, F] or [..., N, F], in a form that `torch.compile` traces."""
        if isinstance(x, Tensor) and x.ndim == 1:
            return self.matmul(checks.floating("x", x).unsqueeze(1)).squeeze(-1)
        return self.bind_to(x).step(x).to(x.dtype).contiguous()

    __matmul__ = matmul

    @entry
    def to_dense(self, dtype: torch.dtype | None = None) -> Tensor:
        """The matrix itself, by default in float64 if the weights are, and otherwise in float32."""
        if dtype is not None and dtype not in checks.FLOATS:
            raise TypeError(f"`dtype` must be None or a floating-point dtype, but got {dtype}.")
        self.edges.require_whole("A dense operator", "Multiply by it instead.")
        if self.graph.per_feature:
            raise ValueError("Weights per feature make no single matrix. Multiply by it instead.")
        dtype = dtype or self._dtype
        dense = self.bind(dtype, find_mode(self.edges.device)).prepared().to_dense()
        return (dense.mT if self._transposed else dense).to(dtype, copy=True)

    def __repr__(self) -> str:
        name = "scaled " * (self._recipe.lambda_max is not None) + self._variant
        suffix = ".dropout()" * (self._draw is not None) + ".T" * self._transposed
        return f"Operator({name!r}, shape={list(self.shape)}){suffix}"

    def __deepcopy__(self, memo: dict[int, object]) -> "Operator":
        """torch refuses to deep-copy learnable weights that are not leaves, but pickles them."""
        return pickle.loads(pickle.dumps(self))

    def __getstate__(self) -> dict[str, object]:
        recipe = {"variant": self._variant, "lambda_max": self._recipe.lambda_max}
        return (
            self.graph.__getstate__()
            | recipe
            | {"flipped": self._transposed, "draw": self._draw and tuple(self._draw)}
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (draw := state.get("draw")) is not None:
            self._draw = edge_dropout.Draw(*draw)
        if state["ids"] is None:  # even if mostly zeros, it stays dense to fit a stored draw
            dense, mode = state["weight"], find_mode(state["weight"].device)
            edges = DenseEdges(dense.size(-1), dense.device, mode)
            graph = Graph.of(edges, reusable=mode.caches).with_weight(dense, mode)
        else:
            graph = object.__new__(Graph)
            graph.__setstate__(state)
        self._set(graph, state["variant"], state["lambda_max"], find_mode(graph.edges.device))
        self._transposed = state["flipped"]
