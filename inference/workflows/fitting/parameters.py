"""Flattens the user's parameters to one vector, and restores their structure."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from ....runtime.array_types import NumpyArray, Operand
from ....runtime.errors import Error


class ParameterLayout:
    """The layout of `params`: numbers and arrays, alone or nested in dicts, lists and tuples."""

    def __init__(self, params: Any) -> None:
        self._template = params
        leaves = list(_iter_leaves(params, "params"))
        self.initial_point = np.concatenate([np.zeros(0), *(values.ravel() for _, values in leaves)])
        self.names = [
            name + (str(list(index)) if index else "") for name, values in leaves for index in np.ndindex(values.shape)
        ]
        if not self.names:
            raise Error("`params` must contain at least one number")
        if (nonfinite_indices := np.flatnonzero(~np.isfinite(self.initial_point))).size:
            raise Error(
                f"{self.names[nonfinite_indices[0]]} must be finite, got {self.initial_point[nonfinite_indices[0]]}"
            )

    def unflatten_point(
        self, point: Operand, wrap_container: Callable[[Any], Any] = lambda container: container
    ) -> Any:
        """Return `point`, which may be symbolic, in the structure of `params`.

        `wrap_container` is applied to each new dict and list.
        """
        offset = 0

        def rebuild_node(node: Any) -> Any:
            nonlocal offset
            if isinstance(node, Mapping):
                return wrap_container({key: rebuild_node(item) for key, item in node.items()})
            if isinstance(node, list):
                return wrap_container([*map(rebuild_node, node)])
            if isinstance(node, tuple):
                return getattr(node, "_make", tuple)(map(rebuild_node, node))
            shape = np.shape(node)
            start = offset
            offset += math.prod(shape)
            value = np.reshape(point[start:offset], shape) if shape else point[start]
            return value if not isinstance(point, np.ndarray) else value.copy() if shape else float(value)

        return rebuild_node(self._template)


def _iter_leaves(node: Any, name: str) -> Iterator[tuple[str, NumpyArray]]:
    if isinstance(node, Mapping | list | tuple):
        for key, item in node.items() if isinstance(node, Mapping) else enumerate(node):
            yield from _iter_leaves(item, f"{name}[{key!r}]")
    elif (values := np.asarray(node)).dtype.kind in "iuf":
        yield name, values.astype(float)
    else:
        raise Error(f"{name} must be a real number or an array of real numbers, got {node!r}")
