"""Turns an exception inside a model into an error that names the line, the site and the values there."""

import re
import traceback
from collections.abc import Mapping
from typing import Any

import numpy as np

from .errors import Error, Location
from .sites import format_address
from .sources import is_installed
from .trace import Trace


def attach_source_context(error: Exception, trace: Trace) -> Error:
    location, variables = find_raise_location(error)
    if isinstance(error, Error) and str(error).startswith(str(location)):
        return error
    message = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}".strip()
    referenced_names = (name for name in dict.fromkeys(re.findall(r"\w+", location.text)) if name in variables)
    if descriptions := [text for name in referenced_names if (text := _describe_variable(name, variables[name]))]:
        message += f" (here {', '.join(descriptions)})"
    return location.build_error(_guess_site_prefix(location, trace) + message)


def find_raise_location(error: Exception) -> tuple[Location, Mapping[str, Any]]:
    """The innermost line of user code in the traceback of `error`, and its local variables."""
    frames = list(traceback.walk_tb(error.__traceback__))[1:] or list(traceback.walk_tb(error.__traceback__))
    model_file = frames[0][0].f_code.co_filename
    for frame, line in reversed(frames):
        # A family's generated `__init__` has no file, so sitegraph's frames are identified by their module.
        if frame is not frames[0][0] and frame.f_globals.get("__name__", "").startswith(f"{__package__}."):
            continue
        if frame.f_code.co_filename == model_file or not is_installed(frame.f_code.co_filename):
            return Location(frame.f_code.co_filename, line), frame.f_locals
    raise AssertionError("the first frame is in the model's file")


def _describe_variable(name: str, value: object) -> str | None:
    if isinstance(value, int) and value.bit_length() > 1000:  # formatting it as a float could overflow
        return f"{name} has {value.bit_length()} bits"
    if isinstance(value, int | float | np.number):
        return f"{name} = {value:.6g}"
    if isinstance(value, np.ndarray):
        return f"{name} has shape {value.shape}"
    return f"{name} has length {len(value)}" if isinstance(value, list | tuple) else None


def _guess_site_prefix(location: Location, trace: Trace) -> str:
    """The message prefix that names the site. An exception precedes its site, so the name is read from the source."""
    following_text = "\n".join(Location(location.file, location.line + offset).text for offset in range(8))
    preceding_text = "\n".join(Location(location.file, location.line - offset).text for offset in range(8, 0, -1))
    call_pattern = r"\b(?:sample|observe|factor|deterministic)\(\s*\(?\s*f?[\"']([^\"']+)"
    if preceding_calls := list(re.finditer(call_pattern, preceding_text)):
        call_text = preceding_text[preceding_calls[-1].start() :]
        if call_text.count("(") > call_text.count(")"):
            return f"site `{preceding_calls[-1][1]}`: "
    if match := re.search(call_pattern, re.split(r"\n(?:def |@|class )", following_text)[0]):
        return f"{'before ' if chr(10) in following_text[: match.start()] else ''}site `{match[1]}`: "
    return f"after site `{format_address(next(reversed(trace.entries)))}`: " if trace.entries else ""
