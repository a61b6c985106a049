"""Replaces a file atomically, and removes the temporary files that killed writers left behind.

A writer holds an exclusive `flock` on its temporary file, which the system releases however the process ends. So a
temporary file that can be locked has no live writer. Where locks are unsupported, no file counts as abandoned.
"""

import contextlib
import os
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_SUFFIX = ".sitegraph.part"


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yields a temporary file, open for reading and writing, that replaces `path` if the block raises nothing."""
    _remove_abandoned_files(path.parent)
    while True:
        temporary_path = path.parent / f".{uuid.uuid4().hex}{_SUFFIX}"
        try:
            with temporary_path.open("x+b") as file:
                _lock_file(file, blocking=True)
                if not temporary_path.exists():  # another writer removed it before it was locked
                    continue
                yield file
                file.flush()
                os.fsync(file.fileno())
                if sys.platform == "win32":  # an open file cannot be renamed there
                    file.close()
                temporary_path.replace(path)
                return
        finally:
            with contextlib.suppress(OSError):
                temporary_path.unlink()


def _remove_abandoned_files(directory: Path) -> None:
    for path in directory.glob(f".*{_SUFFIX}"):
        with contextlib.suppress(OSError), path.open("r+b") as file:
            if _lock_file(file, blocking=False):
                path.unlink()


def _lock_file(file: BinaryIO, *, blocking: bool) -> bool:
    """Whether an exclusive lock was acquired. It lasts until `file` is closed."""
    try:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | (0 if blocking else fcntl.LOCK_NB))
    except ImportError, OSError:
        return False
    return True
