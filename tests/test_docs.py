"""The manual's code runs, and its links resolve."""

import re
from pathlib import Path

import pytest

from sitegraph.cli import main

ROOT = Path(__file__).parent.parent
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text("utf-8")
]
PAGES_WITH_OUTPUT = ("README.md", "explain.md")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_runs_as_one_script(page, module_from, monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    module = module_from("\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)))
    assert "sg" in vars(module) or "model" in vars(module)
    if page.name in PAGES_WITH_OUTPUT:
        assert re.search(r"```text\n(.*?)```", page.read_text("utf-8"), re.DOTALL)[1] in capsys.readouterr().out


def test_links_between_pages_resolve():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target, section in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
            linked = page.parent / target if target else page
            assert linked.exists(), f"{page.name} links to {target}"
            if section:
                headings = re.findall(r"^#+ (.*)", linked.read_text("utf-8").lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
                assert section in anchors, f"{page.name} links to {target}#{section}"


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.stem)
def test_example_prints_explanation_and_posterior(example, capsys):
    assert main(["run", str(example), "--data", str(example.with_suffix(".json")), "--explain", "--seed", "1"]) == 0
    assert re.search(r"Facts.*Plan.*r_hat.*4 chains of 1000 draws", capsys.readouterr().out, re.DOTALL)
