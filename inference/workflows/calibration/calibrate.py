"""`calibrate` (Talts et al. 2018), its uniformity test of the ranks, and their plot."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from scipy import stats

from ....runtime.array_types import NumpyArray
from ....runtime.draws import Draws, stack_draws
from ....runtime.errors import Error
from ....runtime.model import Program, as_program
from ....runtime.resource_limits import validate_integer
from ....runtime.sites import Address
from ...posterior.arviz_export import import_plotting_library
from ...posterior.table import ResultTable
from ..infer_many import derive_seeds, map_with_progress
from .data_substitution import DataSubstituter
from .replicates import Rebuild, Replicate, draw_prior_trace, run_replicate

_SIGNIFICANCE_LEVEL = 0.01
"""The maximum probability that a correct posterior fails the test."""
_MIN_SIMULATION_COUNT = 10
_MAX_SIMULATION_COUNT = 10**6
_MAX_DISPLAYED_COUNT = 12


def calibrate(
    program: Program,
    simulations: int = 200,
    method: str = "auto",
    *,
    rebuild: Callable[[Mapping[Address, NumpyArray]], Program] | None = None,
    seed: int | None = None,
    executor: object = None,
    progress: bool | None = None,
    **infer_options: Any,
) -> Calibration:
    """Fit `simulations` prior predictive data sets, and test whether the true values rank uniformly among the draws.

    Simulated data replace the inputs that `program` observes. If it observes transformed inputs, `rebuild` must build
    the program from one simulation's values by site.
    """
    program = as_program(program, "calibrate")
    options = {"method": method, **infer_options}
    seeds = derive_seeds(
        seed, validate_integer("simulations", simulations, _MIN_SIMULATION_COUNT, _MAX_SIMULATION_COUNT)
    )
    if rebuild is not None and not callable(rebuild):
        raise Error(f"`rebuild` must be a function from a simulation's values to a program, got {rebuild!r}")
    rebuild_program = (
        DataSubstituter(program, draw_prior_trace(program, seeds[0])[0]) if rebuild is None else _adapt_rebuild(rebuild)
    )
    replicates = map_with_progress(
        "calibrating",
        lambda replicate_seed: run_replicate(program, rebuild_program, replicate_seed, options),
        seeds,
        executor,
        progress,
    )
    if not any(result.ranks for result in replicates):
        raise Error(f"no simulation could be fitted: {replicates[0].problem}")
    return Calibration(replicates)


def _adapt_rebuild(rebuild: Callable[[Any], Program]) -> Rebuild:
    def rebuild_program(values: Mapping[Address, NumpyArray]) -> Program:
        return as_program(rebuild(_SingleDraw(stack_draws([values]), 1)), "calibrate's `rebuild`")

    return rebuild_program


class _SingleDraw(Draws):
    def __getitem__(self, key: Address) -> Any:
        return Draws([block for site_blocks in self.blocks.values() for block in site_blocks], 1)[key][0]


def compute_rank_statistics(ranks: NumpyArray) -> dict[str, float]:
    """Test `ranks` for uniformity by the mean and the variance of their normal scores, and by Kolmogorov's test."""
    scores = np.asarray(stats.norm.ppf(ranks))
    count = len(ranks)
    sum_of_squares = float(scores @ scores)
    upper_tail = stats.chi2.sf(sum_of_squares, count)
    lower_tail = stats.chi2.cdf(sum_of_squares, count)
    mean_z = scores.sum() / math.sqrt(count)
    variance_z = stats.norm.isf(upper_tail) if upper_tail < lower_tail else stats.norm.ppf(lower_tail)
    min_p_value = min(2 * stats.norm.sf(max(abs(mean_z), abs(variance_z))), stats.kstest(ranks, "uniform").pvalue)
    return {
        "simulations": count,
        "too_low": mean_z,
        "too_narrow": variance_z,
        "p_value": min(3 * float(min_p_value), 1.0),
    }


class Calibration(ResultTable):
    """One row for each quantity. `too_low` and `too_narrow` are z-scores of bias and overconfidence."""

    def __init__(self, replicates: Sequence[Replicate]) -> None:
        ranks = defaultdict(list)
        for name, rank in (pair for result in replicates for pair in result.ranks.items()):
            ranks[name].append(rank)
        self.ranks = {name: np.array(quantity_ranks) for name, quantity_ranks in ranks.items()}
        """For each quantity, the fraction of the draws below the true value, in each simulation that contains it."""
        rows = {name: compute_rank_statistics(quantity_ranks) for name, quantity_ranks in self.ranks.items()}
        p_values = {name: row["p_value"] for name, row in rows.items()}
        self._names_by_p_value = sorted(p_values, key=p_values.__getitem__)
        self.p_value = min(len(p_values) * min(p_values.values()), 1.0)
        """The smallest p-value of the quantities, with the Bonferroni correction."""
        self.warnings = [result.problem for result in replicates if result.ranks and result.problem]
        self.errors = [result.problem for result in replicates if not result.ranks]
        self.passed = self.p_value >= _SIGNIFICANCE_LEVEL and not self.errors
        failing = [
            f"`{name}`" for name in self._names_by_p_value if p_values[name] * len(p_values) < _SIGNIFICANCE_LEVEL
        ]
        problems = [f"the ranks of {', '.join(failing[:_MAX_DISPLAYED_COUNT])} are not uniform"] if failing else []
        problems += [f"{len(self.errors)} fits failed, the first with: {self.errors[0]}"] if self.errors else []
        super().__init__(rows, {"simulations": "d", "p_value": ".2g"}, ".1f", problems)
        self._summary_line = (
            f"{'passed' if self.passed else 'failed'}: p = {self.p_value:.2g} over {len(replicates)} simulations"
        )

    def _iter_cell_rows(self) -> Any:
        header, *rows = super()._iter_cell_rows()
        displayed_names = set(self._names_by_p_value[:_MAX_DISPLAYED_COUNT])
        return [header, *(row for row in rows if len(rows) <= _MAX_DISPLAYED_COUNT or row[0] in displayed_names)]

    def _format_footer(self) -> list[str]:
        truncation_note = [f"these are the {_MAX_DISPLAYED_COUNT} worst of {len(self)} quantities"] * (
            len(self) > _MAX_DISPLAYED_COUNT
        )
        warning_note = [f"`infer` warned in {len(self.warnings)}, first: {text}" for text in self.warnings[:1]]
        return [*truncation_note, self._summary_line, *warning_note]

    def plot(self, quantities: Sequence[str] | str | None = None) -> Any:
        """Plot the rank ECDF minus the uniform CDF for `quantities`, by default those with the smallest p-values."""
        pyplot = import_plotting_library("matplotlib.pyplot")
        names = (
            [quantities]
            if isinstance(quantities, str)
            else list(quantities or self._names_by_p_value[:_MAX_DISPLAYED_COUNT])
        )
        titles = [f"{name}: p = {self[name]['p_value']:.2g}" for name in names]
        column_count = min(len(names), 3) or 1
        grid = np.linspace(0, 1, 201)
        row_count = math.ceil(len(names) / column_count) or 1
        figure = pyplot.figure(figsize=(3.6 * column_count, 2.4 * row_count + 0.4), layout="constrained")
        for index, (name, title) in enumerate(zip(names, titles, strict=True), 1):
            axes = figure.add_subplot(row_count, column_count, index)
            ranks = np.sort(self.ranks[name])
            band = stats.norm.ppf(1 - _SIGNIFICANCE_LEVEL / 2) * np.sqrt(grid * (1 - grid) / len(ranks))
            axes.fill_between(grid, -band, band, color="0.88")
            axes.plot(grid, np.searchsorted(ranks, grid, "right") / len(ranks) - grid)
            axes.set_title(title, parse_math=False)
        figure.supxlabel(f"rank of the true value; {1 - _SIGNIFICANCE_LEVEL:.0%} pointwise band", size="medium")
        figure.supylabel("ECDF − uniform", size="medium")
        return figure
