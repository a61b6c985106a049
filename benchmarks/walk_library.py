"""Walks every function of the standard library and of numpy with its inputs unknown. None may raise.

python benchmarks/walk_library.py [FILE_OR_DIRECTORY ...]
"""

import sys
import sysconfig
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from sitegraph import Error
from sitegraph.analyzer.walker import SourceFile
from sitegraph.analyzer.walker.modules import check_syntax, read_source

STEPS = 200
"""Every function is walked in its own turn, so little is spent on following the ones that it calls."""


def walk_file(path):
    """The number of functions, the failures, and the slowest function with its seconds."""
    try:
        check_syntax(str(path), text := read_source(path))
        source = SourceFile(str(path), text, max_step_count=STEPS)
    except Error:  # test data with deliberate syntax errors or odd encodings
        return 0, [], (0.0, "")
    except BaseException:
        return 0, [f"{path}\n{traceback.format_exc(-3)}"], (0.0, "")
    failures, times = [], [(0.0, "")]
    for name, function in source.iter_all_functions():
        start = time.perf_counter()
        try:
            source.walk_closure(name, function, {})
        except BaseException:
            failures.append(f"{path}::{name}\n{traceback.format_exc(-3)}")
        times.append((time.perf_counter() - start, f"{path}::{name}"))
    return len(times) - 1, failures, max(times)


def main():
    roots = [Path(name) for name in sys.argv[1:]] or [Path(sysconfig.get_path("stdlib")), Path(np.__file__).parent]
    skipped = {"site-packages", "test", "tests", "idle_test"}
    files = [
        path
        for root in roots
        for path in ([root] if root.is_file() else sorted(root.rglob("*.py")))
        if path == root or not skipped.intersection(path.relative_to(root).parts)
    ]
    total, failed, slowest = 0, 0, (0.0, "")
    with ProcessPoolExecutor() as pool:
        for count, failures, slow in pool.map(walk_file, files):
            total, failed, slowest = total + count, failed + len(failures), max(slowest, slow)
            print(*failures, sep="\n", end="", flush=True)
    print(f"{len(files)} files, {total} functions, {failed} failures; slowest {slowest[1]} in {slowest[0]:.1f} s")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
