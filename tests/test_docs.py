"""Every Python snippet in the README and the manual runs, page by page."""

import re
from pathlib import Path

import pytest
import torch
from conftest import INSTALLED

ROOT = Path(__file__).parent.parent
SNIPPET = re.compile(r"^```python\n(.*?)^```", re.M | re.S)
PAGES = [
    p
    for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if SNIPPET.search(p.read_text("utf-8"))
]


@pytest.mark.pyg
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_snippets_run(page, tmp_path, monkeypatch):
    if torch.__version__ < "2.7" and "torch.export.export" in page.read_text("utf-8"):
        pytest.skip("only eager use is promised on old torch")
    if torch.__version__ < "2.3" and page.name == "any-layer.md":
        pytest.skip("fused messages need torch 2.3")
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for code in SNIPPET.findall(page.read_text("utf-8")):
        if INSTALLED["dgl"] or "dgl" not in code:
            exec(compile(code, str(page), "exec"), names)
