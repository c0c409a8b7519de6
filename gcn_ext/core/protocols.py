"""All that the mathematics knows of a graph's edges, and of an operator."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol, TypeAlias

import torch
from torch import Tensor

# Values of nodes or edges: a tensor, a NumPy array, one float for all of them, or None.
Values: TypeAlias = Any
Side = Literal["in", "out"]
# "square" joins one set of nodes to itself, and "bipartite" joins two. In a "block", which is DGL's
# word, the destinations are the first of the sources.
Kind = Literal["square", "block", "bipartite"]
Scalar = float | Tensor
# A layer's weight as [out, in], or a function, for a module that does more than multiply by one.
Weight = Tensor | Callable[[Tensor], Tensor]
Bias = Tensor | None
Term = tuple[Scalar, Tensor | None]  # (b, y) stands for b·y, and for nothing if y is None
Coefficients = Tensor | Sequence[float]
# A basis gives, for each k, the (a, b, c) of P_{k+1} = (a M + b) P_k + c P_{k-1}, with P_0 = I.
Basis = Callable[[int], tuple[float, float, float]]


class EdgesLike(Protocol):
    """The primitives over which normalisation is written."""

    num_src: int
    num_dst: int
    size: int  # the number of edges
    kind: Kind
    has_loops: bool  # false only if it is known that there is no self-loop

    def where(self, condition: Values, yes: Values, no: Values) -> Values:
        """`torch.where`, or NumPy's."""

    def ones(self, dtype: torch.dtype) -> Values:
        """A weight of 1 for each edge."""

    def sum_over(self, side: Side, weight: Values) -> Values:
        """For each node, the sum of `weight` over its in-edges or its out-edges."""

    def count(self, side: Side, weight: Values, dtype: torch.dtype) -> Values:
        """For each node, the number of its in-edges or its out-edges."""

    def at_dst(self, values: Values) -> Values:
        """For each edge, the value of its destination."""

    def at_src(self, values: Values) -> Values:
        """For each edge, the value of its source."""

    def fetch_boundary(self, values: Values) -> Values:
        """Values of all sources, given those of the nodes that this process owns."""

    def zero_loops(self, weight: Values) -> Values:
        """`weight`, with 0 at each self-loop."""

    def loop_weights(self, weight: Values, last: bool) -> tuple[Values, Values]:
        """The summed weight of each node's self-loops, or of its `last`, and whether it has one."""

    def fill_loops(self, weight: Values, fill: float) -> Values:
        """`weight` with a loop of `fill` on each node that has none, or None if it has no room."""


class OperatorLike(Protocol):
    """A graph's matrix M, and the products that a filter is made of. Features are [..., N, F]."""

    commutes: bool  # with a layer's weights, which a hook on messages or another `aggr` may not
    traced: bool  # whether sizes may be symbolic, so that no choice may depend on them

    @property
    def per_sample(self) -> bool:
        """Whether it is a batch of matrices."""

    def step(self, x: Tensor, a: Scalar = 1.0, *terms: Term) -> Tensor:
        """a·Mx plus the `terms`, as a new tensor in at least float32."""

    def polynomial(self, x: Tensor, coefficients: Coefficients, basis: Basis) -> Tensor:
        """Σ_k c_k P_k(M) x."""

    def cached_polynomial(self, x: Tensor, coefficients: list[float]) -> Tensor | None:
        """Σ_k c_k Mᵏ x, as kept from an earlier call, or None if it cannot be. It is read-only."""

    def with_dropout(self, dropout: Callable[[Tensor], Tensor]) -> "OperatorLike":
        """`Operator.dropout`, with the draws that `dropout` makes in a built-in layer."""

    def weight_first(
        self, x: Tensor, weight: Weight, builtin: bool = False, terms: int = 1, steps: float = 1
    ) -> bool:
        """Whether M(XW) costs less than (MX)W. If M does not commute, the answer is `builtin`,
        which is whether the built-in layer applies its weight first.

        `weight` holds so many `terms` side by side. Going first takes `steps` times as many steps.
        """

    def linear(self, x: Tensor, weight: Weight, bias: Bias = None) -> Tensor:
        """X Wᵀ + b, as a new tensor."""

    def linear_of_sums(self, sums: Tensor, weight: Weight, bias: Bias = None) -> Tensor:
        """`linear` of propagated features, which may lie outside float16's range."""

    def linear_of_step(self, x: Tensor, weight: Weight, bias: Bias) -> Tensor:
        """`linear_of_sums` of Mx, which need not be kept for the backward pass."""

    def cat(self, parts: Sequence[Tensor], dim: int) -> Tensor:
        """`torch.cat`, which under autocast to one half type would refuse tensors of the other."""

    def add(self, out: Tensor, a: Scalar, *terms: Term) -> Tensor:
        """a·out plus the `terms`, in at least float32. It may write over `out`."""
