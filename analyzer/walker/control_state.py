"""The position of the walker in the program: its scope, call stack, enclosing loops and pending jumps."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import libcst as cst

from ..expressions.nodes import Axis, Expr
from ..model_ir import Loop
from .abstract_values import Frame
from .heap import Heap


class Path(NamedTuple):
    """The state at the end of one control-flow path. `heap` is None if the path raised an exception."""

    guard: Expr
    heap: Heap | None
    value: Any = None
    fork_serial: int = 0
    """The serial number at which it forked from the paths that end after it. Newer objects are not shared with them."""
    end_serial: float = math.inf


@dataclass
class Exits:
    """The paths that have jumped, and are joined at the end of their loop or function."""

    returns: list[Path] = field(default_factory=list)
    breaks: list[Path] = field(default_factory=list)
    continues: list[Path] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.returns) + len(self.breaks) + len(self.continues)


@dataclass(slots=True)
class ControlState:
    """The dynamically scoped state. Visitors override fields within a construct with `Walker.override_state`."""

    frame: Frame
    node: cst.CSTNode | None = None
    statement: cst.CSTNode | None = None
    exits: Exits = field(default_factory=Exits)
    fork_serial: int = 0
    """The serial number at which the innermost branch forked."""
    call_stack: tuple[tuple[cst.CSTNode, Expr], ...] = ()
    """The active functions, each with the guard under which it was entered."""
    recursive_functions: tuple[cst.CSTNode, ...] = ()
    """The functions whose recursive calls are being summarized by one walk."""
    loops: tuple[Loop, ...] = ()
    axes: tuple[Axis, ...] = ()
    """The axes of the enclosing loops that are not unrolled."""
    iterations: tuple[Expr, ...] = ()
    """The iteration index of each enclosing loop."""
    handlers: tuple[Any, ...] = ()
    """The open context managers, outermost first."""
    opaque_caller: str | None = None
    """The dotted name of the function without source that calls the current callback."""
    class_name: str = ""
    """The name of the class whose body is being walked."""
    yielded_items: Any = None
    """The list that collects the values that the current generator function yields."""
    consumed_node: cst.CSTNode | None = None
    """An expression whose value is exhausted immediately if it is a generator."""
    in_try: bool = False
