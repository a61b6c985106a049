"""Gradient ascent by Adam (Kingma and Ba 2015), made robust to extreme gradients near the boundary of a domain."""

import numpy as np

from ....runtime.array_types import NumpyArray

_BETA_1 = 0.9
_BETA_2 = 0.99
_MAX_GRADIENT_RATIO = 10
_RESTART_GRADIENT_RATIO = 1 / 30
"""Relative to a parameter's RMS gradient. Below this ratio, its moment estimates restart."""
_DRIFT_STEP_COUNT = 15
"""The number of consecutive gradients of one sign after which a parameter's steps accelerate."""


class Adam:
    def __init__(self, size: int) -> None:
        self._first_moment, self._second_moment, self._step_count, self._last_gradient, self._same_sign_count = (
            np.zeros((5, size))
        )
        self._has_changed_sign = np.zeros(size, bool)
        self._multiplier = np.ones(size)

    def _compute_rms(self) -> NumpyArray:
        return np.sqrt(self._second_moment / (1 - _BETA_2 ** np.maximum(self._step_count, 1)))

    def compute_direction(self, gradient: NumpyArray) -> NumpyArray:
        """Update the moment estimates with `gradient`, and return the step in units of the learning rate."""
        rms = self._compute_rms()
        # Without clipping, one gradient near a singularity would shrink all subsequent steps.
        gradient = np.where(rms > 0, np.clip(gradient, -_MAX_GRADIENT_RATIO * rms, _MAX_GRADIENT_RATIO * rms), gradient)
        # So would the gradients at a poor initial point, so the moments restart once the gradient is much smaller.
        self._has_changed_sign |= gradient * self._last_gradient < 0
        self._same_sign_count = np.where(gradient * self._last_gradient > 0, self._same_sign_count + 1, 0)
        should_restart = ~self._has_changed_sign & (
            np.maximum(np.abs(gradient), np.abs(self._last_gradient)) < _RESTART_GRADIENT_RATIO * rms
        )
        self._first_moment[should_restart] = self._second_moment[should_restart] = self._step_count[should_restart] = 0
        # A parameter that drifts in one direction, as out of a saddle, accelerates up to the learning rate.
        self._second_moment[
            (self._same_sign_count >= _DRIFT_STEP_COUNT)
            & (self._second_moment > np.maximum(gradient**2, self._first_moment**2))
        ] *= 0.7
        self._first_moment += (1 - _BETA_1) * (gradient - self._first_moment)
        self._second_moment += (1 - _BETA_2) * (gradient**2 - self._second_moment)
        self._step_count = self._step_count + 1
        self._last_gradient = gradient
        return self._first_moment / (1 - _BETA_1**self._step_count) / (self._compute_rms() + 1e-12)

    def compute_step_multiplier(self, point: NumpyArray, min_gain: float) -> NumpyArray:
        """Return a multiplier for the last step, at most the magnitude of each coordinate of `point`.

        It grows while the gradient keeps its sign and the predicted gain exceeds `min_gain`.
        """
        scale = np.maximum(np.abs(point), 1)
        is_drifting = (self._same_sign_count >= _DRIFT_STEP_COUNT) & (np.abs(self._last_gradient) * scale > min_gain)
        self._multiplier = np.clip(self._multiplier * np.where(is_drifting, 1.3, 0.8), 1, scale)
        return self._multiplier

    def reset_momentum(self, is_blocked: NumpyArray) -> None:
        """Reset the momentum of the parameters in `is_blocked`, which points out of the domain."""
        self._first_moment[is_blocked] = 0
