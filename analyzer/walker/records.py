"""The output of a walk, and the source that has been loaded for it."""

import types
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import libcst as cst

from ..expressions.nodes import Expr
from ..expressions.recurrence import ArrayWrite
from ..model_ir import FailedOperation, Loop, RaiseCondition, SiteNode, StochasticBranch, UnsupportedConstruct
from .abstract_values import Frame


@dataclass
class WalkRecords:
    """The records of a walk. The lists are append-only, so that truncating them rolls back to a checkpoint."""

    sites: list[SiteNode] = field(default_factory=list)
    loops: list[Loop] = field(default_factory=list)
    unknown: list[UnsupportedConstruct] = field(default_factory=list)
    escaping: list[Expr] = field(default_factory=list)
    """The dependencies that escape into the entry of `unknown` at the same index."""
    faults: list[RaiseCondition] = field(default_factory=list)
    writes: list[tuple[object, ArrayWrite]] = field(default_factory=list)
    computed: list[Expr] = field(default_factory=list)
    """The results of the operations inside a `try`, any of which might have raised instead."""
    failures: list[FailedOperation] = field(default_factory=list)
    branches: list[StochasticBranch] = field(default_factory=list)
    blocks: list[tuple[object, dict[str, int], dict[str, int]]] = field(default_factory=list)
    """The model object of each `with` block that adds to one, and the `lengths` at the block's start and end."""

    @property
    def lengths(self) -> dict[str, int]:
        return {name: len(items) for name, items in vars(self).items()}

    def copy_tail(self, lengths: Mapping[str, int]) -> WalkRecords:
        """Return the records that were appended after the lists had `lengths`."""
        return WalkRecords(**{name: items[lengths[name] :] for name, items in vars(self).items()})

    def truncate_lists(self, lengths: Mapping[str, int]) -> None:
        for name, items in vars(self).items():
            del items[lengths[name] :]

    def extend_lists(self, other: WalkRecords) -> None:
        for name, items in vars(self).items():
            items.extend(getattr(other, name))


@dataclass
class SourceRegistry:
    """The files, modules and definitions that the walker has seen. Restoring a checkpoint does not change it."""

    lines_by_file: dict[str, list[str]]
    frames_by_file: dict[str, Frame] = field(default_factory=dict)
    """The top-level scope of each file."""
    modules_by_file: dict[str, types.ModuleType] = field(default_factory=dict)
    models: list[tuple[str, Any, Any]] = field(default_factory=list)
    """The qualified name, the function and the `expect` argument of each use of `@model`."""
    declared_pure: set[object] = field(default_factory=set)
    """The definitions and dotted names that the source passes to `pure`."""
    entered_functions: set[cst.CSTNode] = field(default_factory=set)
    overflowed_functions: set[cst.CSTNode] = field(default_factory=set)
    """The functions that were called at the maximum call depth."""
    array_names: dict[int, str] = field(default_factory=dict)
    """The name of the first variable that held each concrete array, by the array's identity."""
    distribution_texts: dict[int, tuple[object, str, dict[str, str]]] = field(default_factory=dict)
    """Each distribution with the source text of its constructor call and of its arguments, by its identity."""
