"""The manual's examples run, and it lists every public name."""

import re
from pathlib import Path

import matplotlib
import pytest

import jaxsysid as sid

ROOT = Path(__file__).parents[1]
MANUAL = [pytest.param(page, marks=pytest.mark.slow) for page in sorted(ROOT.glob("docs/*.md"))]
PAGES = [ROOT / "README.md", *MANUAL]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_links_resolve(page, tmp_path, monkeypatch):
    matplotlib.use("Agg")
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text(encoding="utf-8"), {}
    for block in re.findall(r"^```python\n(.*?)^```", text, re.S | re.M):
        exec(compile(block, str(page), "exec"), names)
    links = re.findall(r"\]\(([\w./-]+\.md)", text)
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_api_page_lists_every_public_name():
    text = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    assert [name for name in sid.__all__ if not re.search(rf"`{name}\b", text)] == []
