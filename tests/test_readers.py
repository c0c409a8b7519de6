"""The examples' readers: a file as people save it gives the clean result, or names its fault."""

import pickle
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse
import torch

pytest.importorskip("networkx")
readers = SimpleNamespace(**runpy.run_path(Path(__file__).parent.parent / "examples" / "data.py"))

SPEED, ADJACENCY = "los_loop/los_speed.csv", "los_loop/los_adj.csv"
EDGES, OWNERS = "T/raw/T_A.txt", "T/raw/T_graph_indicator.txt"
NODE_LABELS, GRAPH_LABELS = "T/raw/T_node_labels.txt", "T/raw/T_graph_labels.txt"
TEST_NODES = "P/raw/ind.p.test.index"
FILES = {
    SPEED: "700123,700045,700900\n64,67,61\n62.5,68,65\n63,60.25,66\n59,61,64\n",
    ADJACENCY: "1,0.5,0\n0.5,1,0.25\n0,0.25,1\n",
    EDGES: "1, 2\n2, 1\n3, 5\n5, 3\n",
    OWNERS: "1\n1\n2\n2\n2\n",
    NODE_LABELS: "0\n3\n3\n0\n0\n",
    GRAPH_LABELS: "1\n-1\n",
    TEST_NODES: "3\n2\n",
}
PICKLES = {
    "graph": {0: [1], 1: [0], 2: [3], 3: [2]},
    "allx": scipy.sparse.csr_array(np.eye(4)[:2]),
    "tx": scipy.sparse.csr_array(np.eye(4)[2:]),
    "y": np.eye(2)[:1],
    "ally": np.eye(2),
    "ty": np.eye(2),
}


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Reads the data set that a file belongs to, after an edit to that file."""
    monkeypatch.setenv("GCN_EXT_DATA", str(tmp_path))
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    for part, value in PICKLES.items():
        (tmp_path / f"P/raw/ind.p.{part}").write_bytes(pickle.dumps(value))

    def read(name, edit=str, encoding="utf-8"):
        (tmp_path / name).write_bytes(edit(FILES[name]).encode(encoding))
        if name.startswith("los"):
            return readers.traffic()[:2]
        return readers.graphs("T", "pyg") if name.startswith("T") else readers.nodes("P", "pyg")[:3]

    return read


def indexed(text, first=0):
    return "".join(f"{i},{line}\n" for i, line in enumerate(text.splitlines(), first))


def headless(text):
    return text.partition("\n")[2]


def test_clean_files(read):
    speeds, adjacency = read(SPEED)
    assert speeds.dtype == adjacency.dtype == torch.float32
    assert speeds.tolist() == [[64, 67, 61], [62.5, 68, 65], [63, 60.25, 66], [59, 61, 64]]
    assert adjacency.tolist() == [[1, 0.5, 0], [0.5, 1, 0.25], [0, 0.25, 1]]
    graphs, classes = read(EDGES)
    assert [edges.tolist() for _, edges in graphs] == [[[0, 1], [1, 0]], [[0, 2], [2, 0]]]
    assert [x.argmax(1).tolist() for x, _ in graphs] == [[0, 1], [1, 0, 0]]
    assert classes.tolist() == [1, 0]
    assert read(TEST_NODES)[0].argmax(1).tolist() == [0, 1, 3, 2]


HARMLESS = {
    "BOM": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \n"),
    "empty rows": lambda text: ",,\n" + text + ",,\n",
    "quotes": lambda text: '"' + text.strip().replace(",", '","').replace("\n", '"\n"') + '"',
    "semicolons": lambda text: text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "comma at the end": lambda text: text.replace("\n", ",\n"),
    "semicolon at the end": lambda text: text.replace(",", ";").replace("\n", ";\r\n"),
    "tab at the end": lambda text: text.replace(",", "\t").replace("\n", "\t\n"),
    "commas at some ends": lambda text: text.replace("\n", ",,\n", 2),
    "commas padded with tabs": lambda text: text.replace(",", ",\t").replace("\n", "\t\n"),
    "semicolons and quotes": lambda text: HARMLESS["quotes"](text).replace(",", ";"),
    "semicolons and empty rows": lambda text: HARMLESS["empty rows"](text).replace(",", ";"),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("change", HARMLESS)
def test_harmless_changes_give_the_clean_result(read, name, change):
    torch.testing.assert_close(read(name, HARMLESS[change]), read(name), rtol=0, atol=0)


@pytest.mark.parametrize("header", ["0,1,2", "1,2,3", "north,east,s7"])
def test_other_sensor_ids(read, header):
    assert torch.equal(read(SPEED, lambda text: f"{header}\n{headless(text)}")[0], read(SPEED)[0])


@pytest.mark.parametrize(
    ("header", "separator"),
    [("Main St, north;St Mary's;King's", ";"), ('"a;b",c;d,e', ","), ("a, b\tc;d\te", "\t")],
)
def test_sensor_names_may_hold_the_other_separators(read, header, separator):
    speeds = read(SPEED, lambda text: f"{header}\n{headless(text).replace(',', separator)}")[0]
    assert torch.equal(speeds, read(SPEED)[0])


@pytest.mark.parametrize("name", [SPEED, ADJACENCY])
@pytest.mark.parametrize("separator", [";", "\t", ","])
@pytest.mark.parametrize("cell", ["{:g}", "{:.2f}", '"{:.2f}"'])
def test_decimal_commas_are_refused_by_name(read, name, separator, cell):
    def edit(text):
        header = [text.partition("\n")[0].split(",")] if name == SPEED else []
        rows = [line.split(",") for line in text.splitlines()[len(header) :]]
        rows = [[cell.format(float(n)).replace(".", ",") for n in row] for row in rows]
        return "\n".join(separator.join(row) for row in header + rows)

    cause = "decimal comma" if separator == "," else r"line \d has '\d+,\d+'.*decimal point"
    with pytest.raises(SystemExit, match=f"{Path(name).name}.*{cause}"):
        read(name, edit)


@pytest.mark.parametrize(
    ("name", "edit", "cause"),
    [
        (SPEED, indexed, "4 column.*los_adj.csv has 3.*no index"),
        (SPEED, headless, "line 1 looks like speeds"),
        (SPEED, lambda text: "\n" + headless(headless(text)), "line 2 looks like speeds"),
        (SPEED, lambda text: headless(text).replace("67", ""), "line 1 looks like speeds"),
        (SPEED, lambda text: ",a,b\n0,60,61\n1,62,60\n2,59,58\n", "first column counts the rows"),
        (SPEED, lambda text: text.replace("68", ""), "line 3 has ''"),
        (SPEED, lambda text: text.replace("68", "NaN"), "line 3 has 'NaN'"),
        (SPEED, lambda text: text.replace(",", " "), "separated by commas"),
        (SPEED, lambda text: text.replace(",", ";", 2), "line 1 has 1 cell"),
        (SPEED, lambda text: text.replace("65", ""), "line 3 has 2.*no gaps"),
        (SPEED, lambda text: indexed(text).replace(",", ";"), "4 column.*no index"),
        (SPEED, lambda text: headless(text).replace(",", "\t"), "line 1 looks like speeds"),
        (SPEED, lambda text: "Speeds\n" + text, "line 1 has 1 cell"),
        (SPEED, lambda text: text.partition("\n")[0], "no speeds"),
        (SPEED, lambda text: "Speeds,,\n" + text, "no title"),
        (SPEED, lambda text: "a,b,c\n" + text, "line 2 looks like a second header"),
        (SPEED, lambda text: headless(text).replace("67", "N/A"), "line 1 looks like speeds"),
        (SPEED, lambda text: "", "empty"),
        (ADJACENCY, lambda text: "0,1,2\n" + text, "no header.*4 rows of 3"),
        (ADJACENCY, lambda text: "a,b,c\n" + text, "line 1 has 'a'"),
        (ADJACENCY, indexed, "index.*3 rows of 4"),
        (ADJACENCY, lambda text: indexed("0,1,2\n" + text), "no index"),
        (EDGES, indexed, "3 column"),
        (EDGES, lambda text: "0,1\n" + text, "from 1 to 5"),
        (EDGES, lambda text: text + "2, 3\n", "joins two graphs"),
        (EDGES, lambda text: text + "1.5, 2\n", "line 5 has '1.5'"),
        (OWNERS, lambda text: "0\n" + text, "no header"),
        (OWNERS, lambda text: text + "1\n", "in order"),
        (NODE_LABELS, lambda text: "0\n" + text, "6 lines.*5 nodes"),
        (GRAPH_LABELS, lambda text: "0\n" + text, "3 lines.*2 graphs"),
        (TEST_NODES, lambda text: "0\n" + text, "no header"),
        (TEST_NODES, lambda text: "4\n3\n", "from 2 to 3"),
        (TEST_NODES, indexed, "2 column"),
    ],
)
def test_a_fault_is_named_with_its_file(read, name, edit, cause):
    with pytest.raises(SystemExit, match=cause) as caught:
        read(name, edit)
    assert Path(name).name in str(caught.value)


def test_another_encoding_and_a_missing_file(read, tmp_path):
    with pytest.raises(SystemExit, match=r"los_speed\.csv.*UTF-8"):
        read(SPEED, encoding="utf-16")
    (tmp_path / SPEED).unlink()
    with pytest.raises(SystemExit, match=r"los_speed\.csv: No such file"):
        readers.traffic()
