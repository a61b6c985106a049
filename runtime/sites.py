"""The four statements of the language. The active handler defines their effect."""

import sys
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal, Protocol

from .distributions import Distribution
from .errors import Error, Location

type Address = str | tuple[Hashable, ...]
type SiteKind = Literal["latent", "observed", "factor", "deterministic"]
type Dims = str | Sequence[str] | None
_NOT_GIVEN: Any = object()


class Handler(Protocol):
    """The interface through which reference execution and the walker run models. An unnamed site's name is None."""

    def sample(self, name: Any, distribution: Any, shape: Any, dims: Dims, location: Location) -> Any: ...
    def observe(self, name: Any, distribution: Any, value: Any, dims: Dims, location: Location) -> Any: ...
    def factor(self, name: Any, log_weight: Any, location: Location, barrier: bool) -> None: ...
    def deterministic(self, name: Any, value: Any, dims: Dims, location: Location) -> None: ...


active_handler: ContextVar[Handler | None] = ContextVar("active_handler", default=None)


@contextmanager
def activate_handler(handler: Handler | None) -> Iterator[None]:
    token = active_handler.set(handler)
    try:
        yield
    finally:
        active_handler.reset(token)


def get_caller_location(depth: int) -> Location:
    """The location of the frame that is `depth` calls above the function that calls this one."""
    frame = sys._getframe(depth + 1)
    return Location(frame.f_code.co_filename, frame.f_lineno)


def _get_handler_and_location() -> tuple[Handler, Location]:
    location = get_caller_location(2)
    if (handler := active_handler.get()) is None:
        raise location.build_error(
            "this site is not inside a running model. Decorate the model with @model, call it with its data, "
            "and pass the result to infer or simulate; a site cannot run on another thread"
        )
    return handler, location


def sample(
    name: Address | Distribution, d: Any = _NOT_GIVEN, shape: int | Sequence[int] | None = None, dims: Dims = None
) -> Any:
    """A latent value. `shape` is the full batch shape; the parameters of `d` broadcast to it."""
    handler, location = _get_handler_and_location()
    if d is _NOT_GIVEN:
        return handler.sample(None, name, shape, dims, location)
    if isinstance(name, Distribution):
        return handler.sample(None, name, d, dims, location)
    return handler.sample(name, d, shape, dims, location)


def observe(name: Address | Distribution, d: Any = _NOT_GIVEN, value: Any = _NOT_GIVEN, dims: Dims = None) -> Any:
    """Scores `value` under `d`, summed over its entries, and returns it. NaN, None and masked entries are missing."""
    handler, location = _get_handler_and_location()
    if d is not _NOT_GIVEN and value is not _NOT_GIVEN:
        return handler.observe(name, d, value, dims, location)
    if isinstance(name, str | tuple) or d is value:
        raise location.build_error("observe takes a name (optional), a distribution and a value")
    return handler.observe(None, name, value if d is _NOT_GIVEN else d, dims, location)


def factor(name: Address | Any, log_weight: Any = _NOT_GIVEN, barrier: bool = False) -> None:
    """Adds the sum of `log_weight` to the log density. SMC may resample at a `barrier`, as at an observation."""
    handler, location = _get_handler_and_location()
    if log_weight is _NOT_GIVEN:
        name, log_weight = None, name
    handler.factor(name, log_weight, location, barrier)


def deterministic[T](name: Address, value: T, dims: Dims = None) -> T:
    """Records `value` with each draw, and returns it."""
    handler, location = _get_handler_and_location()
    handler.deterministic(name, value, dims, location)
    return value


def get_site_name(address: Address) -> str:
    return address if isinstance(address, str) else str(address[0])


def build_default_site_name(location: Location) -> str:
    """The name of an unnamed site. Its address adds the count of earlier visits."""
    return f"{location.file.replace(chr(92), '/').rpartition('/')[2]}:{location.line}"


def format_address(address: Address) -> str:
    """An address as messages and tables show it: `theta[3]`."""
    if isinstance(address, str) or len(address) == 1:
        return get_site_name(address)
    return f"{address[0]}[{', '.join(map(str, address[1:]))}]"


def validate_address(name: object) -> Address:
    if isinstance(name, str):
        return name
    if isinstance(name, tuple) and name and isinstance(name[0], str):
        try:
            hash(name)
        except TypeError:
            raise Error(f"the address {name!r} has an unhashable index") from None
        return name if len(name) > 1 else name[0]
    raise Error(f"a site's name is a string, or a tuple that starts with one, not {name!r}")
