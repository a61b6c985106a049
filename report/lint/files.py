"""Finds the files to lint."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from pathspec import GitIgnoreSpec

from ...runtime.errors import Error
from .settings import IgnorePatterns, SettingsResolver

_SOURCE_SUFFIXES = (".py", ".ipynb")
_PACKAGE_DIRECTORY_NAMES = ("site-packages", "node_modules")


def to_absolute_path(path: str | Path) -> Path:
    """Return `path` as an absolute path without `..` components. Symbolic links are not resolved."""
    return Path(os.path.abspath(path))


def format_path(path: str | Path) -> str:
    """Return the canonical display form of `path`: relative to the working directory if it is inside it."""
    absolute_path = to_absolute_path(path)
    return (
        absolute_path.relative_to(Path.cwd()) if absolute_path.is_relative_to(Path.cwd()) else absolute_path
    ).as_posix()


def find_source_files(paths: Sequence[Path], projects: SettingsResolver, force_exclude: bool = False) -> list[Path]:
    """Return the source files in `paths`, sorted.

    A path that is passed explicitly is linted even if it is ignored or, unless `force_exclude` is set, excluded.
    """
    files: list[Path] = []
    for argument in paths:
        if not os.path.exists(path := to_absolute_path(argument)):
            raise Error(f"{argument}: no such file or directory")
        if force_exclude and projects.get_settings(path.parent).exclude.match_path(path, path.is_dir()):
            continue
        files += _iter_source_files(path, path, _read_ancestor_gitignores(path), projects) if path.is_dir() else [path]
    return sorted(set(files))


def _read_gitignore(directory: Path) -> list[IgnorePatterns]:
    try:
        lines = (directory / ".gitignore").read_text("utf-8-sig", "surrogateescape").splitlines()
    except OSError:
        return []
    spec = GitIgnoreSpec([])
    for line in lines:
        with contextlib.suppress(ValueError):  # Git also skips a malformed pattern.
            spec += GitIgnoreSpec.from_lines([line])
    return [IgnorePatterns(directory, spec)]


def _read_ancestor_gitignores(directory: Path) -> list[IgnorePatterns]:
    """Return the .gitignore patterns of the ancestors of `directory` in its repository, innermost first.

    Outside a repository, the working directory is used as the root.
    """
    ancestors = [directory, *directory.parents]
    root_indices = [index for index, ancestor in enumerate(ancestors) if (ancestor / ".git").exists()]
    root_indices += [index for index, ancestor in enumerate(ancestors) if ancestor == Path.cwd()]
    ancestor_patterns = [
        patterns
        for ancestor in ancestors[1 : min(root_indices[:1], default=0) + 1]
        for patterns in _read_gitignore(ancestor)
    ]
    return [patterns for patterns in ancestor_patterns if not patterns.match_path(directory, is_directory=True)]


def _iter_source_files(
    directory: Path, root: Path, gitignores: Sequence[IgnorePatterns], projects: SettingsResolver
) -> Iterator[Path]:
    try:
        entries = list(os.scandir(directory))
    except OSError:
        yield directory  # Reading it fails, which produces the finding.
        return
    gitignores = [*_read_gitignore(directory), *gitignores]
    exclude = projects.get_settings(directory).exclude
    excludes = [] if exclude.match_path(root, is_directory=True) else [exclude]
    for entry in entries:
        path = Path(entry.path)
        is_directory = entry.is_dir(follow_symlinks=False)
        if (
            _is_tool_directory(path)
            if is_directory
            else not (entry.name.endswith(_SOURCE_SUFFIXES) and os.path.isfile(path))
        ):
            continue
        matches = (patterns.match_path(path, is_directory) for patterns in gitignores)
        is_ignored = next((match for match in matches if match is not None), False)
        if not is_ignored and not any(patterns.match_path(path, is_directory) for patterns in excludes):
            yield from _iter_source_files(path, root, gitignores, projects) if is_directory else [path]


def _is_tool_directory(directory: Path) -> bool:
    """Return whether `directory` holds tool data, such as .git or .ipynb_checkpoints, or installed packages."""
    return (
        directory.name.startswith(".")
        or directory.name in _PACKAGE_DIRECTORY_NAMES
        or os.path.exists(directory / "pyvenv.cfg")
    )
