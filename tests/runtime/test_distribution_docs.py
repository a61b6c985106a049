"""The manual agrees with the code."""

import inspect
import re
from pathlib import Path

import pytest

from sitegraph.runtime.distributions import FAMILIES
from sitegraph.runtime.supports import Support

DOCS = Path(__file__).parents[2] / "docs"
ROWS = re.findall(
    r"^\| `([A-Z]\w+)\((.*?)\)` \| (.*) \| (.*) \|$", (DOCS / "distributions.md").read_text("utf-8"), re.M
)


def test_docs_list_every_family_once():
    assert sorted(name for name, *_ in ROWS) == sorted(FAMILIES)


@pytest.mark.parametrize(("name", "signature", "support", "meaning"), ROWS, ids=[name for name, *_ in ROWS])
def test_docs_row_matches_declaration(name, signature, support, meaning):
    family = FAMILIES[name]
    parameters = inspect.signature(family).parameters.values()
    assert signature == ", ".join(p.name if p.default is p.empty else f"{p.name}={p.default!r}" for p in parameters)
    assert meaning == family.__doc__
    if isinstance(family.support, Support):  # the others depend on the parameters
        assert support == str(family.support)
