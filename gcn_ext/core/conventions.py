"""The variants, the built-in layers' conventions and the polynomial bases, as data."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from gcn_ext.kernels.pattern import Side


class Convention(NamedTuple):
    """How a graph becomes M = D^-dst_power Â D^-src_power, or that matrix's Laplacian."""

    dst_power: float = 0
    src_power: float = 0
    # Â is A with a self-loop of weight `fill` on each node. A node's own loops come on top of
    # that ("keep"), give way to it ("drop"), or stand in for it with their "sum" or the "last".
    fill: float = 0
    loops: Literal["keep", "drop", "sum", "last"] = "keep"
    laplacian: bool = False
    dst_degree: Side = "in"
    src_degree: Side = "in"
    counted: bool = False  # degrees count edges, whatever their weights
    floor: bool = False  # a zero degree counts as 1; otherwise its power is 0
    peak: bool = False  # the default λ is twice L's largest entry


VARIANTS = {
    "sum": Convention(),
    "self_loop": Convention(fill=1, loops="sum"),
    "rw": Convention(1, 0, fill=1, loops="sum"),
    "sym": Convention(0.5, 0.5, fill=1, loops="sum"),
    "laplacian": Convention(laplacian=True),
    "laplacian_rw": Convention(1, 0, laplacian=True),
    "laplacian_sym": Convention(0.5, 0.5, laplacian=True),
}
LAPLACIANS = tuple(name for name, rule in VARIANTS.items() if rule.laplacian)

_PYG_CHEB = Convention(laplacian=True, loops="drop", peak=True)
_PYG_CHEB_OUT = _PYG_CHEB._replace(dst_degree="out", src_degree="out")
_DGL_GCN = Convention(src_degree="out", counted=True, floor=True)

CONVENTIONS = VARIANTS | {
    "unnormalised": Convention(),
    "in and out degrees": Convention(0.5, 0.5, src_degree="out"),
    "pyg edge_index": Convention(0.5, 0.5, fill=1, loops="last"),
    "pyg edge_index improved": Convention(0.5, 0.5, fill=2, loops="last"),
    "pyg torch.sparse": Convention(0.5, 0.5, fill=1),
    "pyg torch.sparse improved": Convention(0.5, 0.5, fill=2),
    "pyg SparseTensor": Convention(0.5, 0.5, fill=1, loops="drop"),
    "pyg SparseTensor improved": Convention(0.5, 0.5, fill=2, loops="drop"),
    "pyg no loops": Convention(0.5, 0.5),
    # PyG sums degrees over edge_index[0], which holds the destinations in the reversed flow.
    "pyg cheb None source_to_target": _PYG_CHEB_OUT,
    "pyg cheb None target_to_source": _PYG_CHEB,
    "pyg cheb sym source_to_target": _PYG_CHEB_OUT._replace(dst_power=0.5, src_power=0.5),
    "pyg cheb sym target_to_source": _PYG_CHEB._replace(dst_power=0.5, src_power=0.5),
    "pyg cheb rw source_to_target": _PYG_CHEB._replace(dst_power=1),
    "pyg cheb rw target_to_source": _PYG_CHEB._replace(dst_power=1),
    "dgl none": _DGL_GCN,
    "dgl right": _DGL_GCN._replace(dst_power=1),
    "dgl left": _DGL_GCN._replace(src_power=1),
    "dgl both": _DGL_GCN._replace(dst_power=0.5, src_power=0.5),
    "dgl in-degrees": Convention(0.5, 0.5, counted=True, floor=True),
    "dgl cheb": Convention(0.5, 0.5, laplacian=True, floor=True),
}

# A basis gives, for each k, the (a, b, c) of P_{k+1} = (a M + b) P_k + c P_{k-1}, with P_0 = I.
Basis = Callable[[int], tuple[float, float, float]]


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


BASES: dict[str, Callable[..., tuple[float, float, float]]] = {
    "monomial": lambda k: (1.0, 0.0, 0.0),
    "chebyshev": lambda k: (2.0, 0.0, -1.0) if k else (1.0, 0.0, 0.0),
    "jacobi": _jacobi,
}
