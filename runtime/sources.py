"""Distinguishes the user's source files from installed ones."""

import re
import sysconfig

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def is_installed(file: str) -> bool:
    """Whether `file` belongs to the standard library or to an installed package."""
    return file.startswith(_STANDARD_LIBRARY) or bool(re.search(r"[/\\](site|dist)-packages[/\\]", file))
