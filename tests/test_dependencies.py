"""pyproject.toml declares every distribution that the package imports."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

ROOT = Path(__file__).parent.parent
CONFIGURATION = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
DEVELOPMENT_EXTRAS = {"test", "dev"}


def normalize_name(requirement):
    """The distribution name of a requirement, normalized as in PEP 503."""
    return re.sub(r"[-_.]+", "-", re.match(r"[\w.-]+", requirement)[0]).lower()


def find_imported_modules(nodes):
    """The top-level names of the third-party modules that the import statements among `nodes` name."""
    names = set()
    for node in nodes:
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            names.add(node.module)
    return {name.partition(".")[0] for name in names} - sys.stdlib_module_names - {"sitegraph"}


def test_every_imported_distribution_is_declared():
    project, distributions = CONFIGURATION["project"], packages_distributions()
    required = set(map(normalize_name, project["dependencies"]))
    optional = {
        normalize_name(requirement)
        for extra, requirements in project["optional-dependencies"].items()
        for requirement in requirements
        if extra not in DEVELOPMENT_EXTRAS
    }
    imported, undeclared = set(), set()
    for directory in CONFIGURATION["tool"]["setuptools"]["package-dir"].values():
        for path in (ROOT / directory).rglob("*.py"):
            tree = ast.parse(path.read_text("utf-8"))
            for module in find_imported_modules(ast.walk(tree)):
                imported.add(module)
                # An optional dependency may only be imported lazily.
                declared = required if module in find_imported_modules(tree.body) else required | optional
                if declared.isdisjoint(map(normalize_name, distributions.get(module, [module]))):
                    undeclared.add((module, str(path.relative_to(ROOT))))
    assert {"numpy", "xarray"} <= imported
    assert not undeclared
