"""Variable elimination in log space, by interpreting a program from `rewrites.discrete.elimination_order`.

The program holds the step count, the offset of each step, and then the steps. A step's header holds the offset and the
length of its result, the cardinality of the eliminated variable, the number of input tables, the index of that
variable, and the number of remaining variables. The header is followed by a start and an offset list for each table,
and a stride for each remaining variable. The last step sums the remaining tables, so the last element of the result is
the log of the total.
"""

from math import inf
from typing import Any

import numpy as np

from .intrinsics import jit_internal, jit_nogil, jit_ordered_inline, maximum, select
from .special_functions import exp, log

_STEP_HEADER_SIZE = 6


@jit_ordered_inline
def _add_tables(program: Any, step: int, tables: Any, row: int, log_weights: Any) -> float:
    """Write the log weight of each value of the step's variable to `log_weights`, and return the maximum."""
    value_count = int(program[step + 2])
    steps_start = 1 + int(program[0])
    max_log_weight = -inf
    for value in range(value_count):
        total = 0.0
        for table in range(int(program[step + 3])):
            table_header = step + _STEP_HEADER_SIZE + 2 * table
            total += tables[
                int(
                    program[table_header]
                    + program[steps_start + int(program[table_header + 1]) + row * value_count + value]
                )
            ]
        log_weights[value] = total
        max_log_weight = maximum(max_log_weight, total)
    return max_log_weight


@jit_ordered_inline
def _get_step_offset(program: Any, step_index: int) -> int:
    return 1 + int(program[0]) + int(program[1 + step_index])


@jit_internal
def eliminate_variables(program: Any, tables: Any, result: Any, scratch: Any, length: int, _: int) -> None:
    for i in range(length):
        # A value at which a parameter is invalid has weight zero, so that its NaN does not propagate.
        result[i] = select(tables[i] < inf, tables[i], -inf)
    for step_index in range(int(program[0])):
        step = _get_step_offset(program, step_index)
        for row in range(int(program[step + 1])):
            max_log_weight = _add_tables(program, step, result, row, scratch)
            total = 0.0
            for value in range(int(program[step + 2])):
                total += exp(scratch[value] - select(max_log_weight > -inf, max_log_weight, 0.0))
            result[int(program[step]) + row] = max_log_weight + log(total)


@jit_internal
def compute_marginals(program: Any, eliminated: Any, marginals: Any, scratch: Any, length: int, _: int) -> None:
    for i in range(length):
        marginals[i] = 0.0
    marginals[length - 1] = 1.0 if eliminated[length - 1] > -inf else 0.0
    steps_start = 1 + int(program[0])
    for step_index in range(int(program[0]) - 1, -1, -1):
        step = _get_step_offset(program, step_index)
        start = int(program[step])
        value_count = int(program[step + 2])
        for row in range(int(program[step + 1])):
            if marginals[start + row] > 0.0:
                _add_tables(program, step, eliminated, row, scratch)
                for value in range(value_count):
                    probability = marginals[start + row] * exp(scratch[value] - eliminated[start + row])
                    for table in range(int(program[step + 3])):
                        table_header = step + _STEP_HEADER_SIZE + 2 * table
                        offset = program[steps_start + int(program[table_header + 1]) + row * value_count + value]
                        marginals[int(program[table_header] + offset)] += probability


@jit_nogil
def process_rows(wants_marginals: bool, program: Any, rows: Any, results: Any) -> None:
    scratch = np.empty(len(program))
    for row in range(len(rows)):
        if wants_marginals:
            compute_marginals(program, rows[row], results[row], scratch, rows.shape[1], 1)
        else:
            eliminate_variables(program, rows[row], results[row], scratch, rows.shape[1], 1)


@jit_nogil
def draw_rows(program: Any, tables: Any, uniforms: Any, draws: Any, log_probs: Any) -> None:
    """Sample backwards into each row of `draws`, from the same row of `tables`, or from its only row."""
    eliminated = np.empty(tables.shape[1])
    scratch = np.empty(len(program))
    for draw in range(len(draws)):
        if draw < len(tables):
            eliminate_variables(program, tables[draw], eliminated, scratch, len(eliminated), 1)
        for step_index in range(int(program[0]) - 2, -1, -1):
            step = _get_step_offset(program, step_index)
            row = 0
            scope = step + _STEP_HEADER_SIZE + 2 * int(program[step + 3])
            for scope_index in range(int(program[step + 5])):
                row += draws[draw, int(program[scope + 2 * scope_index])] * int(program[scope + 2 * scope_index + 1])
            _add_tables(program, step, eliminated, row, scratch)
            variable = int(program[step + 4])
            total = eliminated[int(program[step]) + row]
            remaining_mass = uniforms[draw, variable]
            selected_value = 0
            for value in range(int(program[step + 2])):
                if remaining_mass >= 0.0 and scratch[value] > -inf:  # never select a value of weight zero
                    remaining_mass = remaining_mass - exp(scratch[value] - total)
                    selected_value = value
            draws[draw, variable] = selected_value
            log_probs[draw] += scratch[selected_value] - total
