"""When fusing pays, even on a graph that comes only once.

It goes by sizes alone. Equal calls then give equal bits, and a checkpoint's two runs save alike.
"""

from gcn_ext.kernels.buffers import LARGE
from gcn_ext.runtime.mode import Mode

SMALL = "the graph is small"
MIN_EDGES = 4096  # it is asked first, so that a tiny graph pays for no other question

# Measured on a CPU, in numbers that PyG would gather and sum. It spends as much on each edge as on
# 32 of them, and we spend as much on each head of an edge as on 6.
_MIN_WORK, _MIN_WORK_WITHOUT_GRADIENT, _PER_EDGE, _PER_HEAD = 2_000_000, 3_500_000, 32, 6
_MIN_WIDTH, _MIN_HEAD_WIDTH = 6, 4
_MIN_DEGREE, _MIN_DEGREE_WITHOUT_GRADIENT = 1, 2


def reason_not_to_fuse(
    edges: int, nodes: int, width: int, heads: int, trains: bool, mode: Mode
) -> str | None:
    """`width` counts all the numbers in a message, and `trains` tells if they need a gradient."""
    if mode.forced:
        return None
    if width < _MIN_WIDTH or width < _MIN_HEAD_WIDTH * heads:
        return "it has few features" + (" in each head" if heads > 1 else "")
    if edges < nodes * (_MIN_DEGREE if trains else _MIN_DEGREE_WITHOUT_GRADIENT):
        return "the graph has a low degree"
    if mode.gpu:  # a stand-in costs the host so much that it pays only at four times the size
        return SMALL if mode.is_small_for_gpu(edges * width / 4) else None
    if 4 * edges * width >= LARGE:  # messages of this size come in fresh pages, which are slow
        return None
    work = edges * (width + _PER_EDGE if heads == 1 else width - _PER_HEAD * heads)
    return SMALL if work < (_MIN_WORK if trains else _MIN_WORK_WITHOUT_GRADIENT) else None
