"""The exceptions and warnings that sitegraph raises."""

import linecache
from typing import NamedTuple


class Error(Exception):
    """A model, its data or the arguments of a call are invalid."""


class InferenceError(Error):
    """The input is well formed, but inference on it failed."""


class UnknownSiteError(Error, KeyError):
    """No site has the requested name."""

    def __str__(self) -> str:
        return str(self.args[0])


class InferenceWarning(UserWarning):
    """The draws may not represent the posterior."""


class Location(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    def build_error(self, message: str) -> Error:
        """An error with `message` that names this location and quotes its line."""
        excerpt = f"\n  {self.line} | {self.text}" if self.text else ""
        return Error(f"{self}: {message}{excerpt}")
