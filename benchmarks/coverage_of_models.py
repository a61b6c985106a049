"""Counts how many of the models in some directories are found, and how many of those have nothing unknown.

python benchmarks/coverage_of_models.py DIRECTORY ...

The true number is counted apart from the analyzer, by spelling: each `pm.Model(…)`, and each outermost function that
calls `sample` or `factor` with a name, unless another such function calls it.
"""

import ast
import re
import sys
import time
import warnings
from collections import Counter
from pathlib import Path

from sitegraph.analyzer.expressions.tensor import OpaqueValue
from sitegraph.analyzer.model_loader import find_models
from sitegraph.report.source_files import read_document

SITE = re.compile(r"((num)?pyro\.)?(sample|factor)")
VARIABLE = re.compile(r"(pm|pymc3?)\.[A-Z]\w+")
BLOCK = re.compile(r"(pm|pymc3?)\.Model")


def find_calls(node, pattern):
    return [n for n in ast.walk(node) if isinstance(n, ast.Call) and pattern.fullmatch(ast.unparse(n.func))]


def find_sites(node):
    named = [n for n in find_calls(node, VARIABLE) if n.args and isinstance(n.args[0], ast.Constant | ast.JoinedStr)]
    return [n for n in find_calls(node, SITE) if len(n.args) + len(n.keywords) > 1] + [
        n for n in named if not re.search("Data|Model", n.func.attr)
    ]


def find_reference_models(tree):
    """Return the first and last line of each model in `tree`."""
    functions = [n for n in ast.walk(tree) if isinstance(n, ast.FunctionDef) and find_calls(n, SITE) and find_sites(n)]
    outermost = [f for f in functions if not any(f is not g and f in ast.walk(g) for g in functions)]

    def is_called(function):
        name = re.compile(rf"(self\.)?{function.name}")
        return any(find_calls(other, name) for other in outermost if other is not function)

    return [(n.lineno, n.end_lineno) for n in outermost if not is_called(n)] + [
        (n.lineno, n.lineno) for n in find_calls(tree, BLOCK)
    ]


def count_models(path, totals):
    text = read_document(path).text
    tree, start = ast.parse(text), time.process_time()
    walks = [model.walk_model() for model in find_models(str(path), text)]
    totals["seconds"] += time.process_time() - start
    met = {site.line for walk in walks for site in walk.sites if site.location.file == str(path)}
    for first, last in find_reference_models(tree):
        totals["models by spelling"] += 1
        # A block inside a function is found at that function's line.
        around = [n for n in ast.walk(tree) if isinstance(n, ast.FunctionDef) and n.lineno <= first <= n.end_lineno]
        starts = {*range(first, last + 1), *(n.lineno for n in around)}
        if any(walk.location.line in starts for walk in walks):
            totals["of those found"] += 1
        else:
            print(f"  not found: {path}:{first}")
    totals["site calls"] += len(sites := find_sites(tree))
    totals["of those in a model"] += sum(site.lineno in met for site in sites)
    totals["models found"] += len(walks)
    totals["with no unknown"] += sum(not walk.unknown for walk in walks)
    totals["and no unknown family"] += sum(
        not walk.unknown and not any(isinstance(site.dist, OpaqueValue) for site in walk.sites) for walk in walks
    )


def main():
    warnings.simplefilter("ignore")
    totals = Counter()
    for directory in sys.argv[1:]:
        for path in sorted(path for kind in ("*.py", "*.ipynb") for path in Path(directory).rglob(kind)):
            totals["files"] += 1
            count_models(path, totals)
    print(", ".join(f"{name} {number:.0f}" for name, number in totals.items()))


if __name__ == "__main__":
    main()
