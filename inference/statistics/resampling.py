"""The resampling schemes (Douc, Cappé and Moulines 2005). Mean offspring counts are proportional to weights."""

import numpy as np

from ...runtime.array_types import NumpyArray
from ..base.particle_settings import RESAMPLING_SCHEMES
from ..compiler.kernels.counter_rng import derive_key, uniform
from ..compiler.kernels.intrinsics import jit_nogil

SYSTEMATIC, STRATIFIED, RESIDUAL, MULTINOMIAL = range(len(RESAMPLING_SCHEMES))


def draw_parent_indices(log_weights: NumpyArray, count: int, scheme: str, rng: np.random.Generator) -> NumpyArray:
    """Return the parent index of each of `count` children, in increasing order. Some weight must be positive."""
    parents = np.empty(count, np.int64)
    fill_parent_indices(
        np.exp(log_weights - log_weights.max()), parents, RESAMPLING_SCHEMES.index(scheme), int(rng.integers(2**63))
    )
    return parents


@jit_nogil
def fill_parent_indices(weights: NumpyArray, parents: NumpyArray, scheme: int, key: int) -> None:
    """Fill `parents` by resampling from `weights`, which need not sum to one. `key` seeds the counter-based RNG."""
    count = len(parents)
    last_index = len(weights) - 1
    while weights[last_index] == 0:
        last_index -= 1
    scale_factor = count / weights.sum()
    cumulative = 0.0
    offset = uniform(key)
    parents[:] = 0
    if scheme <= STRATIFIED:
        # Each particle marks the index at which the next one's copies start, which avoids an unpredictable branch.
        for index in range(last_index):
            cumulative += weights[index] * scale_factor
            start = int(cumulative)
            start += cumulative - start > (offset if scheme == SYSTEMATIC else uniform(derive_key(key, start)))
            if start < count:
                parents[start] = index + 1
        max_parent = 0
        for child in range(count):
            parents[child] = max_parent = max(max_parent, parents[child])
        return
    residuals = np.empty(last_index + 1)
    residual_count = count
    for index in range(last_index + 1):
        integer_count = int(weights[index] * scale_factor) * (scheme == RESIDUAL)
        residuals[index] = weights[index] * scale_factor - integer_count
        residual_count -= integer_count
    # The first n arrival times of a Poisson process, divided by the next one, are n sorted uniform variates.
    arrivals = np.empty(residual_count + 1)
    for index in range(residual_count + 1):
        arrivals[index] = cumulative = cumulative - np.log(uniform(derive_key(key, index)))
    arrival_scale = cumulative / max(residuals.sum(), 1e-300)
    cumulative = 0.0
    child = 0
    arrival_index = 0
    for index in range(last_index + 1):
        copy_count = int(weights[index] * scale_factor) * (scheme == RESIDUAL)
        cumulative += residuals[index] * arrival_scale
        while arrival_index < residual_count and (arrivals[arrival_index] < cumulative or index == last_index):
            arrival_index += 1
            copy_count += 1
        parents[child : child + copy_count] = index
        child += copy_count
