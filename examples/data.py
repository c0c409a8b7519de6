"""The examples' data, read from the folder GCN_EXT_DATA or else from a framework's download."""

import contextlib
import csv
import math
import os
import pickle
import re
import warnings
from pathlib import Path
from typing import NamedTuple

import networkx
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

DOWNLOADS = Path.home() / ".cache" / "gcn_ext"
SEPARATORS = ",;\t"


class Nodes(NamedTuple):
    x: Tensor
    edge_index: Tensor
    y: Tensor
    train: Tensor
    val: Tensor
    test: Tensor


def _folder(name):
    """The data set's folder, or None where GCN_EXT_DATA is not set."""
    if "GCN_EXT_DATA" not in os.environ:
        return None
    if not (folder := Path(os.environ["GCN_EXT_DATA"]) / name).is_dir():
        raise SystemExit(f"GCN_EXT_DATA is set, but {folder} does not exist: see docs/examples.md.")
    return folder


def _download(load, name):
    try:
        return load()
    except Exception as error:  # each framework has its own errors for a failed download
        raise SystemExit(
            f"Could not download {name} ({error}). Set GCN_EXT_DATA: see docs/examples.md."
        ) from None


def _require(holds, path, cause):
    if not holds:
        raise SystemExit(f"Cannot read {path}: {cause}.")


def _rows(path):
    """The cells of each line that is not blank, by its number. All have the same length."""
    try:
        lines = path.read_text("utf-8-sig").splitlines()
        # The sniffer sees the last row alone, since a header's names may hold any punctuation.
        # It refuses a sample with no separator, which is all that a single column has to offer.
        sample = next((s for s in map(str.strip, lines[::-1]) if set(s) & set(SEPARATORS)), ",")
        separator = csv.Sniffer().sniff(sample, SEPARATORS).delimiter
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        rows = {line: row for line, row in enumerate(reader, 1) if "".join(row).strip()}
    except OSError as error:
        _require(False, path, error.strerror)
    except (UnicodeError, csv.Error) as error:
        _require(False, path, f"{error}. Save it as CSV in UTF-8")
    _require(rows, path, "it is empty")
    for line, row in rows.items():
        _refuse_decimal_commas(path, line, lines[line - 1])
        while not row[-1].strip():  # a separator at the line's end
            row.pop()
    first = min(rows)
    for line, row in rows.items():
        if len(row) != len(rows[first]):
            cause = f"line {first} has {len(rows[first])} cell(s), but line {line} has {len(row)}"
            advice = "It must hold one table, with no title, no gaps and no decimal commas"
            _require(False, path, f"{cause}. {advice}")
    return rows


def _refuse_decimal_commas(path, line, text):
    """Between semicolons or tabs, 1,234 may be a fraction, a thousand and more, or two numbers."""
    cells = [cell.strip(' "') for cell in re.split("[;\t]", text.strip(SEPARATORS + " "))]
    for cell in cells if len(cells) > 1 else []:
        if re.fullmatch(r"[-+]?[\d.]*,\d[\d.eE+-]*", cell):
            advice = "Write numbers with a decimal point, and with no decimal or thousands comma"
            _require(False, path, f"line {line} has {cell[:40]!r}. {advice}")


def _numbers(path, rows, kind):
    def number(line, cell):
        try:
            if math.isfinite(value := float(cell)) and (kind is float or value.is_integer()):
                return kind(value)
        except ValueError:
            pass
        wanted = "a finite number" if kind is float else "a whole number"
        advice = (
            "Use commas, semicolons or tabs between numbers, with no labels, no gaps and no "
            "decimal commas"
        )
        _require(False, path, f"line {line} has {cell[:40]!r} in place of {wanted}. {advice}")

    return torch.tensor([[number(line, cell) for cell in row] for line, row in rows.items()])


def _integers(path, columns=1):
    table = _numbers(path, _rows(path), int)
    cause = f"it has {table.size(1)} column(s) in place of {columns}. Save it with no index"
    _require(table.size(1) == columns, path, cause)
    return table.squeeze(1)


def _undirected(pairs):
    index = torch.tensor([pair for pair in pairs if pair[0] != pair[1]]).T
    return torch.cat([index, index.flip(0)], 1).unique(dim=1)


def nodes(name, framework):
    """A graph whose nodes are to be classified, with row-normalised features."""
    if name == "karate":
        found = _karate()
    elif name == "generated":
        found = _generated()
    elif folder := _folder(name):
        found = _planetoid(folder / "raw", name.lower())
    else:
        found = _download(lambda: _downloaded_nodes(name, framework), name)
    return found._replace(x=F.normalize(found.x, p=1))


def _karate():
    """Zachary's karate club. Only the two leaders are labelled, and nodes have no features."""
    graph = networkx.karate_club_graph()
    y = torch.tensor([int(club == "Officer") for _, club in graph.nodes("club")])
    leaders = torch.tensor([0, 33])
    return Nodes(torch.eye(34), _undirected(graph.edges), y, leaders, leaders, torch.arange(1, 33))


def _generated(count=20_000, classes=8, links=10, vocabulary=512, words=20):
    """Documents that mostly cite their own class, and lean to its words. It is all made up."""
    generator, y = torch.Generator().manual_seed(0), torch.arange(count) % classes

    def draw(limit, each, loyalty):
        """Ids below `limit` for each document. That share of them have its class as remainder."""
        ids = torch.randint(limit, (count, each), generator=generator)
        loyal = torch.rand(count, each, generator=generator) < loyalty
        return torch.where(loyal, ids // classes * classes + y[:, None], ids)

    cited = draw(count, links, 0.6).flatten().tolist()
    edges = _undirected((i // links, other) for i, other in enumerate(cited))
    x = torch.zeros(count, vocabulary).scatter_(1, draw(vocabulary, words, 0.2), 1)
    return Nodes(x, edges, y, *torch.arange(count).tensor_split([count // 10, count // 5]))


def _planetoid(folder, name):
    def read(part):
        with warnings.catch_warnings():  # the files name modules that NumPy and SciPy have moved
            warnings.simplefilter("ignore")
            return pickle.loads((folder / f"ind.{name}.{part}").read_bytes(), encoding="latin1")

    test = _integers(path := folder / f"ind.{name}.test.index")
    neighbours, known, labelled = read("graph"), read("allx"), len(read("y"))
    count, low, high = len(read("ty")), known.shape[0], len(neighbours) - 1
    _require(
        len(test) == len(test.unique()) == count and low <= test.min() and test.max() <= high,
        path,
        f"it must list {count} different nodes from {low} to {high}, with no header, but has "
        f"{len(test)} lines that list {len(test.unique())} from {test.min()} to {test.max()}",
    )
    rows = torch.cat([torch.arange(known.shape[0]), test])
    x, y = (
        torch.zeros(len(neighbours), known.shape[1]),
        torch.zeros(len(neighbours), dtype=torch.long),
    )
    x[rows] = torch.from_numpy(np.vstack([known.toarray(), read("tx").toarray()])).float()
    y[rows] = torch.from_numpy(np.vstack([read("ally"), read("ty")]).argmax(1))
    edges = _undirected((a, b) for a, others in neighbours.items() for b in others)
    return Nodes(x, edges, y, torch.arange(labelled), torch.arange(labelled, labelled + 500), test)


def _downloaded_nodes(name, framework):
    if framework == "pyg":
        from torch_geometric.datasets import Planetoid

        fields = Planetoid(DOWNLOADS, name)[0]
        x, edges, y = fields.x, fields.edge_index, fields.y
    else:
        import dgl

        graph = (dgl.data.CoraGraphDataset if name == "Cora" else dgl.data.CiteseerGraphDataset)()[
            0
        ]
        fields = graph.ndata
        x, edges, y = fields["feat"], torch.stack(graph.edges()), fields["label"]
    return Nodes(
        x, edges, y, *[fields[f"{part}_mask"].nonzero()[:, 0] for part in ("train", "val", "test")]
    )


def graphs(name, framework):
    """A list of (one-hot node labels, edge_index), and each graph's class."""
    if folder := _folder(name):
        folder /= "raw"
    elif framework == "pyg":
        from torch_geometric.datasets import TUDataset

        folder = Path(_download(lambda: TUDataset(DOWNLOADS, name), name).raw_dir)
    else:
        from dgl.data import TUDataset

        folder = Path(_download(lambda: TUDataset(name), name).raw_path) / name

    def path(part):
        return folder / f"{name}_{part}.txt"

    def labels(part, count, what):
        found = _integers(path(part))
        cause = f"it has {len(found)} lines, but {indicator.name} has {count} {what}"
        _require(len(found) == count, path(part), f"{cause}. Neither may have a header")
        return found.unique(return_inverse=True)[1]

    owner = _integers(indicator := path("graph_indicator")) - 1
    ids, sizes = owner.unique_consecutive(return_counts=True)
    cause = "graphs must be numbered 1, 2, 3 and so on, in order, with no header"
    _require(torch.equal(ids, torch.arange(len(ids))), indicator, cause)
    x = F.one_hot(labels("node_labels", len(owner), "nodes")).float()
    edges = _integers(path("A"), 2).T - 1
    cause = f"nodes must be numbered from 1 to {len(owner)}, with no header"
    _require(0 <= edges.min() and edges.max() < len(owner), path("A"), cause)
    cause = f"an edge joins two graphs of {indicator.name}"
    _require(torch.equal(*owner[edges]), path("A"), cause)
    parts = enumerate(zip(x.split(sizes.tolist()), sizes.cumsum(0) - sizes))
    found = [(rows, edges[:, owner[edges[0]] == i] - start) for i, (rows, start) in parts]
    return found, labels("graph_labels", len(ids), "graphs")


def _counts(values):
    """Whether these rise in equal steps, as an index does and measurements do not."""
    steps = values.diff()
    return len(steps) > 1 and bool(steps[0] > 0) and bool((steps == steps[0]).all())


def _adjacency(path):
    table = _numbers(path, _rows(path), float)
    height, width = table.shape
    cause = f"it must be square, with no header or index, but has {height} rows of {width} numbers"
    _require(
        height == width, path, cause + (". Use no decimal commas" if width > height + 1 else "")
    )
    return table


def _speeds(path, sensors, adjacency_path):
    rows = _rows(path)
    header = rows.pop(line := min(rows))
    _require(
        len(header) == sensors,
        path,
        f"it has {len(header)} column(s), but {adjacency_path.name} has {sensors}. Both need one "
        "per sensor, separated by commas, semicolons or tabs, with no index or time column",
    )
    _require(rows, path, "it has a header and no speeds")
    speeds = _numbers(path, rows, float)
    # Both files may have been saved with an index, and then their sizes agree.
    cause = "its first column counts the rows. Save it with no index"
    _require(not _counts(speeds[:, 0]), path, cause)
    _require(
        not _could_be_speeds(header, speeds),
        path,
        f"line {line} looks like speeds ({', '.join(header[:3])}, ...), but must be a header of "
        "sensor ids. Add one, or put a letter before each id",
    )
    cause = f"line {line} leaves a column unnamed. Save it with no title and no index"
    _require(all(cell.strip() for cell in header), path, cause)
    cause = f"line {min(rows)} looks like a second header. Keep only one"
    _require(len(speeds) == 1 or speeds[0].min() <= 10 * speeds[1:].max(), path, cause)
    return speeds


def _could_be_speeds(header, speeds):
    """Ids may be numbers too, but whole and distinct ones, which count up or dwarf any speed."""
    numbers = []
    for cell in header:
        with contextlib.suppress(ValueError):  # a name, or a speed that is missing
            numbers.append(float(cell))
    if not numbers:
        return False
    ids = torch.tensor(numbers, dtype=torch.float64)
    if ids.frac().any() or len(ids.unique()) < len(ids):
        return True
    return ids.max() <= 2 * speeds.max() and not (ids[0] <= 1 and (ids.diff() == 1).all())


def traffic():
    """Speeds as [time, sensors], the adjacency matrix, and what they are."""
    if folder := _folder("los_loop"):
        adjacency = _adjacency(path := folder / "los_adj.csv")
        return _speeds(folder / "los_speed.csv", len(adjacency), path), adjacency, "los_loop"
    generator, ring = torch.Generator().manual_seed(0), torch.eye(30)
    adjacency, states = ring.roll(1, 0) + ring.roll(-1, 0), [torch.zeros(30)]
    for _ in range(800):
        spread = 0.2 * states[-1] + 0.39 * adjacency @ states[-1]
        states.append(spread + torch.randn(30, generator=generator))
    return (
        55 + 4 * torch.stack(states),
        adjacency,
        "a simulated diffusion (GCN_EXT_DATA is not set)",
    )
