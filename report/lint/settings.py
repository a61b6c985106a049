"""Lint settings: `[tool.sitegraph]` in the nearest pyproject.toml, overridden by the command line."""

import tomllib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pathspec import GitIgnoreSpec

from ...runtime.errors import Error
from .rules import resolve_rule_names

_SETTING_NAMES = ("select", "ignore", "exclude")


@dataclass(frozen=True)
class IgnorePatterns:
    """Patterns in .gitignore syntax, relative to the directory `root`."""

    root: Path
    spec: GitIgnoreSpec

    def match_path(self, path: Path, is_directory: bool = False) -> bool | None:
        """Return whether the last pattern that matches the absolute `path` excludes it, or None if none matches."""
        if self.root not in path.parents:
            return None
        return self.spec.check_file(path.relative_to(self.root).as_posix() + "/" * is_directory).include


@dataclass(frozen=True)
class LintSettings:
    rules: frozenset[str]
    exclude: IgnorePatterns


@dataclass
class SettingsResolver:
    """Resolves the settings of each directory.

    `select` replaces a project's `select` and `ignore`. `ignore` extends the project's `ignore`.
    """

    select: Sequence[str] | None = None
    ignore: Sequence[str] = ()
    _cache: dict[Path, LintSettings] = field(default_factory=dict)

    def __post_init__(self) -> None:
        resolve_rule_names([*(self.select or ()), *self.ignore])  # Validates the names even if no file is found.

    def get_settings(self, directory: Path) -> LintSettings:
        if directory not in self._cache:
            file = directory / "pyproject.toml"
            table = _read_settings_table(file) if file.is_file() else None
            inherits = table is None and directory.parent != directory
            self._cache[directory] = (
                self.get_settings(directory.parent) if inherits else self._merge_settings(file, table or {})
            )
        return self._cache[directory]

    def _merge_settings(self, file: Path, table: dict[str, list[str]]) -> LintSettings:
        try:
            project_rules = resolve_rule_names(table.get("select", ["default"])) - resolve_rule_names(
                table.get("ignore", ())
            )
            exclude = IgnorePatterns(file.parent, GitIgnoreSpec.from_lines(table.get("exclude", ())))
        except (Error, ValueError) as error:
            raise Error(f"{file}: {error}") from None
        return LintSettings(
            (project_rules if self.select is None else resolve_rule_names(self.select))
            - resolve_rule_names(self.ignore),
            exclude,
        )


def _read_settings_table(file: Path) -> dict[str, list[str]] | None:
    try:
        table = tomllib.loads(file.read_text("utf-8-sig")).get("tool", {}).get("sitegraph")
        entries: Iterable[tuple[str, object]] = (table or {}).items()
    except (OSError, ValueError, AttributeError) as error:
        raise Error(f"{file}: cannot read the settings: {error}") from None
    for key, value in entries:
        if key not in _SETTING_NAMES:
            raise Error(f"{file}: [tool.sitegraph] has no setting `{key}`; it has {', '.join(_SETTING_NAMES)}")
        if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
            raise Error(f"{file}: `{key}` in [tool.sitegraph] must be a list of strings, got {value!r}")
    return table  # type: ignore[no-any-return]
