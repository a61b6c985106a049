"""The supported modelling libraries. This module has no slow imports."""

import re
from collections.abc import Mapping
from typing import Literal

Library = Literal["sitegraph", "numpyro", "pyro", "pymc"]
PACKAGES: Mapping[str, Library] = {
    "sitegraph": "sitegraph",
    "pymc": "pymc",
    "pymc3": "pymc",
    "numpyro": "numpyro",
    "pyro": "pyro",
    "pyroapi": "pyro",
}
_IMPORT_PATTERN = re.compile(rf"(?:\bimport\b[^\n#]*?|\bfrom\s+)\b(?:{'|'.join(PACKAGES)})\b")


def has_library_import(text: str) -> bool:
    """Return whether `text` may import a modelling library. If not, it has no model and need not be parsed."""
    return ("pyro" in text or "pymc" in text or "sitegraph" in text) and bool(_IMPORT_PATTERN.search(text))
