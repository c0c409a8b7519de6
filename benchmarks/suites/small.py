"""Three layers on small graphs, where a step is mostly the fixed cost of calls.

Every step brings a new graph, and building and preparing it is inside the time, for everyone.
Blocks are sampled from tolokers. The floor is the row's dense products alone.
"""

from functools import partial

from harness import graphs
from harness.contenders import BUILTINS, DEFAULT
from harness.rows import blocks, cheb, gcn
from suites import layers

SECONDS = 2
BASELINES = DEFAULT, "DGL"

_INPUTS = [
    ("one molecule", partial(graphs.batches, "MUTAG", 1), (7, 32, 32, 32)),
    ("MUTAG batches of 32", partial(graphs.batches, "MUTAG", 32, epochs=8), (7, 32, 32, 32)),
    ("PROTEINS batches of 32", graphs.proteins, (3, 64, 64, 64)),
]


def _measure(row, setting):
    return layers.race(row, setting, lambda name, _: name in (*BUILTINS, *BUILTINS.values()))[0]


def rows(setting):
    found = []
    for name, graph, widths in _INPUTS:
        found.append(gcn(name, graph, *widths, x_grad=False, fresh=True))
        found.append(cheb(name, graph, 3, *widths, x_grad=False))
    sampled = partial(graphs.tolokers_blocks, 3, 16, 3)
    found.append(blocks("blocks of 16 seeds, fan-out 3", sampled, 10, 32, 32, 32))
    for row in found:
        yield f"{row.name}, training", partial(_measure, row)
        yield f"{row.name}, inference", partial(_measure, row._replace(mode="inference"))
