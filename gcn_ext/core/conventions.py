"""The variants, the built-in layers' conventions and the polynomial bases, as data."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from gcn_ext.core.protocols import Side


class Convention(NamedTuple):
    """How a graph becomes M = D^-dst_power Â D^-src_power, or that matrix's Laplacian."""

    dst_power: float = 0
    src_power: float = 0
    # Â is A with a self-loop of weight `fill` added to each node. The graph's own self-loops are
    # kept beside it ("keep") or dropped ("drop"), or they replace it, with the sum of their weights
    # ("sum") or with the weight of the last one ("last").
    fill: float = 0
    loops: Literal["keep", "drop", "sum", "last"] = "keep"
    laplacian: bool = False
    dst_degree: Side = "in"
    src_degree: Side = "in"
    counts_edges: bool = False  # degrees count edges, whatever their weights
    zero_as_one: bool = False  # a zero degree counts as 1; otherwise its power is 0
    lambda_by_entries: bool = False  # the default λ is twice L's largest entry


VARIANTS = {
    "sum": Convention(),
    "self_loop": Convention(fill=1, loops="sum"),
    "mean": Convention(1, 0),
    "rw": Convention(1, 0, fill=1, loops="sum"),
    "sym_no_loops": Convention(0.5, 0.5),
    "sym": Convention(0.5, 0.5, fill=1, loops="sum"),
    "laplacian": Convention(laplacian=True),
    "laplacian_rw": Convention(1, 0, laplacian=True),
    "laplacian_sym": Convention(0.5, 0.5, laplacian=True),
}
LAPLACIANS = tuple(name for name, rule in VARIANTS.items() if rule.laplacian)

# What the built-in layers compute, which is what ours do without a variant.
UNNORMALISED = Convention()
IN_DEGREES = Convention(0.5, 0.5)
IN_AND_OUT_DEGREES = Convention(0.5, 0.5, src_degree="out")

# PyG's `gcn_norm` with self-loops, by the form of the graph and by `improved`.
PYG_GCN_NORM = {
    ("edge_index", False): Convention(0.5, 0.5, fill=1, loops="last"),
    ("edge_index", True): Convention(0.5, 0.5, fill=2, loops="last"),
    ("torch.sparse", False): Convention(0.5, 0.5, fill=1),
    ("torch.sparse", True): Convention(0.5, 0.5, fill=2),
    ("SparseTensor", False): Convention(0.5, 0.5, fill=1, loops="drop"),
    ("SparseTensor", True): Convention(0.5, 0.5, fill=2, loops="drop"),
}

# PyG's `ChebConv`, by `normalization` and `flow`. It sums degrees over `edge_index[0]`, which holds
# the sources in the default flow and the destinations in the other.
_IN = Convention(laplacian=True, loops="drop", lambda_by_entries=True)
_OUT = _IN._replace(dst_degree="out", src_degree="out")
PYG_CHEB = {
    (None, "source_to_target"): _OUT,
    (None, "target_to_source"): _IN,
    ("sym", "source_to_target"): _OUT._replace(dst_power=0.5, src_power=0.5),
    ("sym", "target_to_source"): _IN._replace(dst_power=0.5, src_power=0.5),
    ("rw", "source_to_target"): _IN._replace(dst_power=1),
    ("rw", "target_to_source"): _IN._replace(dst_power=1),
}

# DGL's `GraphConv`, by `norm`.
_COUNTS = Convention(src_degree="out", counts_edges=True, zero_as_one=True)
DGL_NORM = {
    "both": _COUNTS._replace(dst_power=0.5, src_power=0.5),
    "right": _COUNTS._replace(dst_power=1),
    "left": _COUNTS._replace(src_power=1),
    "none": _COUNTS,
}
DGL_IN_DEGREES = Convention(0.5, 0.5, counts_edges=True, zero_as_one=True)
DGL_CHEB = Convention(0.5, 0.5, laplacian=True, zero_as_one=True)


def _jacobi(k: int, a: float, b: float) -> tuple[float, float, float]:
    if k == 0:
        return (a + b + 2) / 2, (a - b) / 2, 0.0
    s = 2 * k + a + b
    d = 2 * (k + 1) * (k + a + b + 1) * s
    return (
        (s + 1) * (s + 2) * s / d,
        (s + 1) * (a * a - b * b) / d,
        -2 * (k + a) * (k + b) * (s + 2) / d,
    )


# Each is a `Basis`, once the Jacobi basis has been given its a and b.
BASES: dict[str, Callable[..., tuple[float, float, float]]] = {
    "monomial": lambda k: (1.0, 0.0, 0.0),
    "chebyshev": lambda k: (2.0, 0.0, -1.0) if k else (1.0, 0.0, 0.0),
    "jacobi": _jacobi,
}
MONOMIAL, CHEBYSHEV = BASES["monomial"], BASES["chebyshev"]
