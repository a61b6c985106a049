"""The two modes of a walk: with concrete inputs, for compilation, and from source only, for static analysis."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from . import resource_limits
from .resource_limits import Budget


@dataclass(frozen=True)
class ConcretePolicy:
    """The inputs are concrete, so the walker may run any call on them that the model would run."""

    unroll_first: bool = False
    """Whether a loop is unrolled before a symbolic walk of it is attempted."""
    resample_observations: bool = False
    """Whether observations are walked as latents, as in a predictive run."""

    has_concrete_inputs: ClassVar[bool] = True
    max_array_size: ClassVar[int] = resource_limits.MAX_ARRAY_SIZE
    max_unrolled_site_count: ClassVar[int] = 4000
    """It is higher than for source only, because a loop that is not unrolled may prevent compilation."""

    def create_budget(self) -> Budget:
        return Budget(resource_limits.MAX_CONCRETE_STEP_COUNT, limits_work=False)

    def can_fold(self, function: Callable[..., object]) -> bool:
        return True

    def is_too_large(self, element_count: float) -> bool:
        return False

    def check_value_size(self, value: object) -> None:
        pass

    def check_call_size(
        self, function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
    ) -> None:
        pass


@dataclass(frozen=True)
class SourceOnlyPolicy:
    """No code of the user's is run. Only allow-listed functions are folded, and only on small arguments."""

    max_array_size: int = resource_limits.MAX_ARRAY_SIZE

    has_concrete_inputs: ClassVar[bool] = False
    unroll_first: ClassVar[bool] = False
    resample_observations: ClassVar[bool] = False
    max_unrolled_site_count: ClassVar[int] = 500

    def create_budget(self) -> Budget:
        return Budget(resource_limits.MAX_SOURCE_STEP_COUNT)

    def can_fold(self, function: Callable[..., object]) -> bool:
        return resource_limits.is_foldable(function)

    def is_too_large(self, element_count: float) -> bool:
        return element_count > self.max_array_size

    def check_value_size(self, value: object) -> None:
        resource_limits.check_value_size(value, self.max_array_size)

    def check_call_size(
        self, function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
    ) -> None:
        resource_limits.check_call_size(function, args, kwargs, self.max_array_size)


type WalkPolicy = ConcretePolicy | SourceOnlyPolicy
