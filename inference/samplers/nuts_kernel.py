"""The No-U-Turn Sampler's transitions, compiled once for all models.

Multinomial sampling along the trajectory, with the generalised turning criterion (Betancourt 2017) checked within and
across subtrees. Momenta and gradients are kept in the metric's whitened coordinates, so kinetic energy is just p·p / 2.

A step that changes the energy too much is taken again in halves, as in WALNUTS (Bou-Rabee, Carpenter, Kleppe and Liu
2025). So the step size can suit the bulk of a posterior, and the chains still enter regions of high curvature.
"""

import math

import numpy as np

from ...runtime.array_types import NumpyArray
from ..compiler.kernel_abi import Workspace, evaluate_log_density
from ..compiler.kernels.intrinsics import jit_always_inline, jit_nogil, jit_without_refcounts
from .discrete_mh_kernel import DiscreteSchedule, run_discrete_sweep
from .mass_matrix import Metric

MAX_TREE_DEPTH = 10
_MAX_HALVING_COUNT = 3
_DIVERGENT_ENERGY_ERROR = 1000.0
_MAX_STABLE_ENERGY_ERROR = 5.0
_MAX_STEP_ENERGY_ERROR = 2.0
ACCEPTANCE_COLUMN, GRADIENT_COUNT_COLUMN, DIVERGENCE_COLUMN, STEP_SIZE_COLUMN = range(4)
"""The columns of the statistics."""
_POINT, _GRADIENT, _FORCE, _MOMENTUM = range(4)
"""The rows of a state."""
_TRIAL, _CANDIDATE, _CURRENT = range(3, 6)
"""Indices into the states. States 0 to 2 rotate as the two ends of the trajectory and the next step."""


@jit_without_refcounts
def _apply_low_rank_scaling(directions: NumpyArray, scale_increments: NumpyArray, vector: NumpyArray) -> None:
    """Scale `vector` in place along `directions`. They are orthogonal, so the updates are independent."""
    for k in range(0, len(scale_increments) - 3, 4):  # Four directions share each pass over `vector`.
        first = directions[k]
        second = directions[k + 1]
        third = directions[k + 2]
        fourth = directions[k + 3]
        a = b = c = d = 0.0
        for i in range(len(first)):
            a = a + first[i] * vector[i]
            b = b + second[i] * vector[i]
            c = c + third[i] * vector[i]
            d = d + fourth[i] * vector[i]
        a = a * scale_increments[k]
        b = b * scale_increments[k + 1]
        c = c * scale_increments[k + 2]
        d = d * scale_increments[k + 3]
        for i in range(len(first)):
            vector[i] += a * first[i] + b * second[i] + c * third[i] + d * fourth[i]
    for k in range(len(scale_increments) // 4 * 4, len(scale_increments)):
        projection = 0.0
        for i in range(directions.shape[1]):
            projection += directions[k, i] * vector[i]
        projection *= scale_increments[k]
        for i in range(directions.shape[1]):
            vector[i] += projection * directions[k, i]


@jit_without_refcounts
def _copy_vector(source: NumpyArray, result: NumpyArray) -> None:
    for i in range(len(result)):
        result[i] = source[i]


@jit_without_refcounts
def _copy_point_and_gradient(state: NumpyArray, destination: NumpyArray) -> None:
    _copy_vector(state[_POINT], destination[_POINT])
    _copy_vector(state[_GRADIENT], destination[_GRADIENT])


@jit_without_refcounts
def _merge_subtrees(trees: NumpyArray) -> bool:
    """Merge the second subtree into the first, and return whether the result makes a U-turn.

    A subtree is three rows: its first momentum, its last, and the sum of all.
    """
    a = b = c = d = e = f = 0.0
    old = 0
    new = 3
    for i in range(trees.shape[1]):
        first = trees[old, i]
        inner_old = trees[old + 1, i]
        inner_new = trees[new, i]
        last = trees[new + 1, i]
        total_sum = trees[old + 2, i] + trees[new + 2, i]
        left_sum = trees[old + 2, i] + inner_new
        right_sum = trees[new + 2, i] + inner_old
        a = a + total_sum * first
        b = b + total_sum * last
        c = c + left_sum * first
        d = d + left_sum * inner_new
        e = e + right_sum * inner_old
        f = f + right_sum * last
        trees[old + 1, i] = last
        trees[old + 2, i] = total_sum
    return not (a > 0 and b > 0 and c > 0 and d > 0 and e > 0 and f > 0)


@jit_without_refcounts
def _integrate_leapfrog(
    workspace: Workspace,
    metric: Metric,
    start: NumpyArray,
    end: NumpyArray,
    scratch: NumpyArray,
    length: float,
    step_count: int,
) -> tuple[float, float]:
    """Integrate over `length` in `step_count` leapfrog steps. Return the log density and the energy at `end`."""
    scales, directions, scale_increments = metric
    step = length / step_count
    point_log_density = 0.0
    kinetic_energy = 0.0
    point = end[_POINT]
    gradient = end[_GRADIENT]
    force = end[_FORCE]
    momentum = end[_MOMENTUM]
    for _ in range(step_count):
        for i in range(len(scales)):
            scratch[i] = momentum[i] = start[_MOMENTUM, i] + 0.5 * step * start[_FORCE, i]
        _apply_low_rank_scaling(directions, scale_increments, scratch)
        for i in range(len(scales)):
            point[i] = start[_POINT, i] + step * scales[i] * scratch[i]
        point_log_density = evaluate_log_density(workspace, point, gradient, True)
        if point_log_density == -math.inf:
            return point_log_density, math.inf
        for i in range(len(scales)):
            force[i] = scales[i] * gradient[i]
        _apply_low_rank_scaling(directions, scale_increments, force)
        kinetic_energy = 0.0
        start = end
        for i in range(len(scales)):
            momentum[i] = p = momentum[i] + 0.5 * step * force[i]
            kinetic_energy += 0.5 * p * p
    return point_log_density, kinetic_energy - point_log_density


@jit_always_inline
def _take_adaptive_step(
    workspace: Workspace,
    metric: Metric,
    start: NumpyArray,
    end: NumpyArray,
    trial: NumpyArray,
    scratch: NumpyArray,
    length: float,
    energy: float,
) -> tuple[float, float, int, bool]:
    """Take one step, halved until the energy changes by less than `_MAX_STEP_ENERGY_ERROR`.

    Return the log density, the energy, the gradient count, and whether the reverse step would be halved as often.
    """
    step_gradient_count = 0
    for halving_count in range(_MAX_HALVING_COUNT + 1):
        point_log_density, end_energy = _integrate_leapfrog(
            workspace, metric, start, end, scratch, length, 1 << halving_count
        )
        step_gradient_count += 1 << halving_count
        if abs(end_energy - energy) < _MAX_STEP_ENERGY_ERROR:
            break
    for reverse_halving_count in range(halving_count if end_energy - energy < _DIVERGENT_ENERGY_ERROR else 0):
        step_gradient_count += 1 << reverse_halving_count
        if (
            abs(
                _integrate_leapfrog(workspace, metric, end, trial, scratch, -length, 1 << reverse_halving_count)[1]
                - end_energy
            )
            < _MAX_STEP_ENERGY_ERROR
        ):
            return point_log_density, end_energy, step_gradient_count, False
    return point_log_density, end_energy, step_gradient_count, True


@jit_always_inline
def _run_transition(
    workspace: Workspace,
    metric: Metric,
    rng: np.random.Generator,
    states: NumpyArray,
    trees: NumpyArray,
    scratch: NumpyArray,
    point_log_density: float,
    step_size: float,
    stop: NumpyArray,
) -> tuple[float, float, int, bool]:
    """Update the current state. Return its log density, the mean acceptance, the gradient count and a divergence
    flag.
    """
    current = states[_CURRENT]
    energy = -point_log_density
    for i in range(len(scratch)):
        current[_FORCE, i] = metric.scales[i] * current[_GRADIENT, i]
        current[_MOMENTUM, i] = trees[2, i] = p = rng.standard_normal()
        energy += 0.5 * p * p
    _apply_low_rank_scaling(metric.directions, metric.scale_increments, current[_FORCE])
    for slot in range(_CANDIDATE):  # Copies the discrete coordinates, which the integrator does not write.
        _copy_vector(current[_POINT], states[slot, _POINT])
    for row in range(4):
        _copy_vector(current[row], states[0, row])
        _copy_vector(current[row], states[1, row])
    # Weights are relative to the largest seen so far, whose log is `max_log_weight`.
    max_log_weight = 0.0
    weight = 1.0
    acceptance_sum = 0.0
    leaf_count = 0
    gradient_count = 0
    diverged = False
    is_terminated = False
    front_slot = 0
    back_slot = 1
    free_slot = 2
    step = step_size
    error = 0.0
    back_error = 0.0

    for depth in range(MAX_TREE_DEPTH):
        if rng.random() < 0.5:
            front_slot, back_slot, step, error, back_error = back_slot, front_slot, -step, back_error, error
        _copy_vector(states[back_slot, _MOMENTUM], trees[0])
        _copy_vector(states[front_slot, _MOMENTUM], trees[1])
        row = 3
        subtree_weight = 0.0
        candidate_log_density = point_log_density
        for leaf in range(1, (1 << depth) + 1):
            leaf_log_density, end_energy, step_gradient_count, is_reversible = _take_adaptive_step(
                workspace, metric, states[front_slot], states[free_slot], states[_TRIAL], scratch, step, energy + error
            )
            front_slot, free_slot, leaf_count, gradient_count = (
                free_slot,
                front_slot,
                leaf_count + 1,
                gradient_count + step_gradient_count,
            )
            was_stable = abs(error) < _MAX_STABLE_ENERGY_ERROR
            error = end_energy - energy
            if not error < _DIVERGENT_ENERGY_ERROR or not is_reversible or stop[0]:
                # Entering a region of zero density is no failure of the integrator, and is counted by site.
                is_outside_support = was_stable and leaf_log_density == -math.inf
                diverged = not (error < _DIVERGENT_ENERGY_ERROR or is_outside_support)
                is_terminated = True
                if is_outside_support and leaf_count > 1:
                    acceptance_sum += acceptance_sum / (leaf_count - 1)
                break
            for row_offset in range(3):
                _copy_vector(states[front_slot, _MOMENTUM], trees[row + row_offset])
            if -error > max_log_weight:
                rescaling = math.exp(max_log_weight + error)
                max_log_weight = -error
                weight = weight * rescaling
                subtree_weight = subtree_weight * rescaling
            leaf_weight = math.exp(-error - max_log_weight)
            subtree_weight += leaf_weight
            acceptance_sum += 0.0 if step_gradient_count > 1 else 1.0 if error < 0 else math.exp(-error)
            if leaf == 1 or rng.random() * subtree_weight < leaf_weight:
                _copy_point_and_gradient(states[front_slot], states[_CANDIDATE])
                candidate_log_density = leaf_log_density
            pending = leaf
            while pending % 2 == 0 and not is_terminated:
                is_terminated = _merge_subtrees(trees[row - 3 :])
                row = row - 3
                pending = pending // 2
            if is_terminated:
                break
            row += 3
        if is_terminated:
            break
        if rng.random() * weight < subtree_weight:
            _copy_point_and_gradient(states[_CANDIDATE], current)
            point_log_density = candidate_log_density
        weight += subtree_weight
        if _merge_subtrees(trees):
            break
    return point_log_density, acceptance_sum / leaf_count, gradient_count, diverged


@jit_nogil
def run_chain(
    workspace: Workspace,
    metric: Metric,
    discrete: DiscreteSchedule | None,
    rng: np.random.Generator,
    position: NumpyArray,
    step_size: float,
    target_accept: float,
    thinning: int,
    draws: NumpyArray,
    gradients: NumpyArray,
    statistics: NumpyArray,
    progress_counter: NumpyArray,
    stop: NumpyArray,
) -> float:
    """Fills `draws` and `statistics`, and `gradients` if it has rows, and updates `position`.

    With `target_accept` above 0 the step size adapts by dual averaging (Hoffman and Gelman 2014). Returns its average.
    """
    continuous_dimension = len(metric.scales)
    total_dimension = len(position)
    states = np.empty((6, 4, total_dimension))
    trees = np.empty((3 * MAX_TREE_DEPTH + 6, continuous_dimension))
    scratch = np.empty(continuous_dimension)
    point = states[_CURRENT, _POINT]
    gradient = states[_CURRENT, _GRADIENT]
    _copy_vector(position, point)
    point_log_density = evaluate_log_density(workspace, point, gradient, True)
    initial_log_step = math.log(step_size)
    mean_log_step = math.log(step_size)
    mean_acceptance_error = 0.0

    for iteration in range(len(draws) * thinning):
        if discrete is not None:
            point_log_density = run_discrete_sweep(
                workspace,
                discrete,
                rng,
                point,
                gradient,
                states[_TRIAL, _POINT],
                states[_TRIAL, _GRADIENT],
                point_log_density,
            )
        point_log_density, acceptance, gradient_count, diverged = _run_transition(
            workspace, metric, rng, states, trees, scratch, point_log_density, step_size, stop
        )
        if stop[0]:
            break
        draw = iteration // thinning
        _copy_vector(point, draws[draw])
        if len(gradients):
            _copy_vector(gradient, gradients[draw])
        statistics[draw, ACCEPTANCE_COLUMN] += acceptance / thinning
        statistics[draw, GRADIENT_COUNT_COLUMN] += gradient_count
        statistics[draw, DIVERGENCE_COLUMN] += diverged
        statistics[draw, STEP_SIZE_COLUMN] = step_size
        progress_counter[0] += 1
        if target_accept > 0:
            count = iteration + 1.0
            mean_acceptance_error += (target_accept - acceptance - mean_acceptance_error) / (count + 10)
            log_step = min(initial_log_step - math.sqrt(count) / 0.1 * mean_acceptance_error, 20.0)
            mean_log_step += (log_step - mean_log_step) * count**-0.75
            step_size = math.exp(log_step)

    _copy_vector(point, position)
    return math.exp(mean_log_step)
