"""The type aliases for arrays."""

from typing import Any

from numpy.typing import NDArray

type NumpyArray = NDArray[Any]
"""A concrete array of any dtype, never a symbolic tensor."""

type Operand = NumpyArray | Any
"""What the formulas of a family compute on: a number, an array or a symbolic tensor.

mypy checks each use of an operand against the interface of `np.ndarray`, which symbolic tensors imitate. `Any` admits
numbers, sequences and tensors as arguments, since numpy's stubs cannot express dispatch by `__array_function__`.
"""
