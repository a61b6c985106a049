"""Limits on the size of a request. Above them, a run would exhaust the machine's memory before it failed."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from .errors import Error, InferenceError

MAX_DRAW_COUNT = 10**8
MAX_RESULT_ELEMENT_COUNT = 2 * 10**9


def validate_integer(name: str, value: object, minimum: int, maximum: int | None = MAX_DRAW_COUNT) -> int:
    if not isinstance(value, int | np.integer) or isinstance(value, bool) or value < minimum:
        raise Error(f"`{name}` must be an integer >= {minimum}, got {value!r}")
    if maximum is not None and value > maximum:
        raise Error(f"{name} may be at most {maximum:,}, not {value:,}")
    return int(value)


def check_result_size(draw_count: int, elements_per_draw: float, largest_site: str | None = None) -> None:
    """Raises if `draw_count` draws of `elements_per_draw` elements exceed the limit. The error names
    `largest_site`.
    """
    if draw_count * elements_per_draw > MAX_RESULT_ELEMENT_COUNT:
        site_text = f" of `{largest_site}`" if largest_site else ""
        raise Error(f"{draw_count:,} draws{site_text} would hold more than {MAX_RESULT_ELEMENT_COUNT:,} numbers")


@contextmanager
def translate_memory_error() -> Iterator[None]:
    """Raises `InferenceError` for a `MemoryError`, from a request within the limits that exceeds this machine's
    memory.
    """
    try:
        yield
    except MemoryError as error:
        raise InferenceError(f"there is too little memory; ask for fewer draws or particles. {error}".strip()) from None
