"""The result of `infer`: a weighted empirical measure, and the queries on it."""

import os
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, cast

import numpy as np

from ...analyzer.expressions.tensor import Tensor
from ...runtime.array_types import NumpyArray
from ...runtime.draws import Draws, SiteDraws, build_index_table
from ...runtime.errors import Error, InferenceWarning, UnknownSiteError
from ...runtime.execution import create_seed_sequence
from ...runtime.model import Program, as_program
from ...runtime.operations import log_softmax
from ...runtime.resource_limits import validate_integer
from ...runtime.sites import Address, get_site_name
from ..base.events import Event, select_evidence_problems
from ..base.messages import Code
from ..base.walks import count_site_elements
from ..planning.plan import ExecutablePlan, Plan
from ..samplers.bridge_sampling import Evidence
from ..statistics.diagnostics import compute_mean_ess
from ..statistics.scalar_components import fill_masked_with_minimum, iter_scalar_components
from ..statistics.smc_history import SmcHistory
from ..statistics.weight_diagnostics import compute_weight_ess
from . import arviz_export, elpd, netcdf_io
from .coordinates import AxisLabels, Coords, infer_axis_labels
from .likelihood import LogLikelihood, compute_log_likelihood, get_observed_data
from .particles import DrawExecutions, Particle, Particles
from .predictive import Simulation, sample_predictive
from .query import Query, resample_indices
from .result import InferenceResult
from .staleness_check import ProgramSnapshot
from .summary import Summary

Quantity = Address | Hashable | Callable[[Any], Any]
"""A site, a key of the model's result, or a function of that result."""
_MAX_IMPLICIT_ELEMENT_COUNT = 2 * 10**7
_PLOTTED_RUN_COUNT = 200
_HISTORY_FIELD_NAMES = ("ess", "resampled", "log_mean_weight", "ancestors")


@dataclass(frozen=True)
class PosteriorOrigin:
    """The program, labels and seed that a posterior was computed from."""

    program: Program | None
    coords: Coords = field(default_factory=dict)
    seed: int = 0
    """The seed for draws from the posterior that are given no seed."""
    axes: AxisLabels | None = None
    groups: Mapping[str, Any] = field(default_factory=dict)
    """Groups of ArviZ's tree. These and `axes` are used when `program` is None."""
    snapshot: ProgramSnapshot | None = None


class Posterior(Draws):
    """`post["theta"]` gives equally weighted draws, of shape (n, *site_shape), chain after chain."""

    def __init__(self, result: InferenceResult, chain_count: int | None, count: int, origin: PosteriorOrigin) -> None:
        """`chain_count` is None for a population of particles."""
        self._result = result
        self._chain_count = chain_count
        self._origin = origin
        self._weighted_draws = Draws(result.blocks, count)
        self.log_weights = np.zeros(count) if result.log_weights is None else result.log_weights
        self.weights = np.exp(log_softmax(self.log_weights))
        """The normalized weights, which sum to one."""
        has_equal_weights = np.ptp(self.log_weights) == 0
        self._resampled_indices = (
            None if has_equal_weights else resample_indices(self.weights, count, self._create_rng(None))
        )
        super().__init__(
            result.blocks if has_equal_weights else self._weighted_draws.select_draws(self._resampled_indices), count
        )
        self.plan = result.plan
        self.divergences = 0 if result.diverging is None else int(result.diverging.sum())
        """The number of divergent transitions after warm-up."""
        self.rejected = dict(result.rejected)
        """By site: how many proposals had density zero because a parameter left its domain or the density was NaN."""
        self.problems = tuple(map(str, result.problems))
        """The messages of the `InferenceWarning`, if there was one."""

    def _create_rng(self, seed: int | None) -> np.random.Generator:
        return np.random.default_rng([self._origin.seed, 1] if seed is None else create_seed_sequence(seed))

    def _get_program(self) -> Program:
        if self._origin.program is None:
            raise Error(
                "this needs the model and its data, which a loaded or pickled posterior lacks: "
                "use sg.load(path, program=model(...)) or post.with_program(model(...))"
            )
        return self._origin.program

    def _is_outdated(self) -> bool:
        """Whether a global that the program reads has changed its behavior since the fit."""
        program = self._origin.program
        snapshot = self._origin.snapshot
        return program is not None and snapshot is not None and not snapshot.matches_program(program)

    def _can_run(self) -> bool:
        return self._origin.program is not None and not self._is_outdated()

    def _check_not_outdated(self) -> None:
        if self._is_outdated():
            raise Error(
                f"a global, closure or helper that `{self._get_program().model.__name__}` reads has changed since this "
                "fit; make it an input of the model, or use post.with_program(model(...)) to accept its new value"
            )

    @cached_property
    def _unchecked_executions(self) -> DrawExecutions:
        traces = self._result.traces
        return DrawExecutions(self._weighted_draws, self._get_program, None if traces is None else traces.__getitem__)

    @property
    def _executions(self) -> DrawExecutions:
        if self._result.traces is None:
            self._check_not_outdated()
        return self._unchecked_executions

    @cached_property
    def _axes(self) -> AxisLabels:
        origin = self._origin
        if origin.axes is not None or origin.program is None:
            return origin.axes or AxisLabels()
        assert isinstance(self.plan, ExecutablePlan)
        return infer_axis_labels(self._unchecked_executions.get_trace(0), self.plan.walk, origin.program, origin.coords)

    def _to_indexed_key(self, key: Any) -> Any:
        return self._axes.to_indexed_key(key) if self._origin.coords and isinstance(key, tuple) else key

    def __getitem__(self, key: Address) -> Any:
        return super().__getitem__(self._to_indexed_key(key))

    # The measure

    @property
    def ess(self) -> float:
        """The effective sample size of the weights. `summary` has the ESS that accounts for autocorrelation."""
        return compute_weight_ess(self.log_weights)

    @property
    def log_evidence(self) -> float:
        """log p(data): exact if the plan is, and otherwise estimated when it is first asked for."""
        value = self._result.evidence.estimate[0]
        if problems := select_evidence_problems(self._result.problems):
            warnings.warn(f"the evidence may be wrong, like the draws: {problems[0]}", InferenceWarning, stacklevel=2)
        return value

    @property
    def log_evidence_error(self) -> float:
        """The standard error of `log_evidence`."""
        return self._result.evidence.estimate[1]

    @property
    def history(self) -> SmcHistory:
        """Each barrier's `address`, `ess`, `resample_indices`, `log_mean_weight` and, with `genealogy=True`,
        `ancestors`.
        """
        if self._result.history is None:
            raise Error(
                "there is no history, since independent runs are pooled; one run has its own"
                if self.plan.method in ("smc", "smc2", "batched-smc", "cascade")
                else f"there is no history: the method {self.plan.method!r} does not resample at barriers; 'smc' does"
            )
        return self._result.history

    @property
    def world_descriptors(self) -> list[Any]:
        """The world descriptor of each of `particles`."""
        if self._result.world_descriptors is None:
            raise Error("there are no world descriptors, since `infer` was given no `world=`")
        return list(self._result.world_descriptors)

    @property
    def particles(self) -> Particles:
        return Particles(self._executions, np.arange(self.count), self.log_weights)

    def resample(self, n: int, *, seed: int | None = None) -> Particles:
        """Draw `n` particles by weight."""
        return Particles(
            self._executions,
            resample_indices(self.weights, validate_integer("n", n, 1), self._create_rng(seed)),
            np.zeros(n),
        )

    def predict(self, function: Callable[[Particle], Any], n: int, *, seed: int | None = None) -> list[Any]:
        """Apply `function` to each of `n` particles drawn by weight."""
        return [function(particle) for particle in self.resample(n, seed=seed)]

    def _get_samples(self, quantity: Quantity) -> NumpyArray:
        """Return the value of `quantity` for each particle."""
        if callable(quantity):
            return self._executions.map_results(quantity)
        if (
            isinstance(quantity, str | tuple)
            and quantity
            and (get_site_name(quantity) in self or not self._origin.program)
        ):
            return cast(NumpyArray, self._weighted_draws[self._to_indexed_key(quantity)])
        if not isinstance(quantity, Hashable):
            raise Error(f"a quantity is one site, a key of the result or a function, not a {type(quantity).__name__}")
        return self._executions.get_result_draws(quantity)

    def query(self, quantity: Quantity = None) -> Query:
        """Return the weighted moments and quantiles of `quantity`, or of the model's result if it is None."""
        if (samples := self._get_samples(quantity)).dtype.kind not in "biuf":
            raise Error(f"`{quantity}` is not made of real numbers")
        return Query(samples, self.weights)

    def distinct_count(self, quantity: Quantity) -> int:
        """Return the number of distinct values of `quantity` among the particles."""
        rows = np.ma.filled(self._get_samples(quantity), 0).reshape(self.count, -1)
        return len(set(map(repr, rows.tolist())) if rows.dtype == object else np.unique(rows, axis=0))

    # Chains

    def _get_chain_shape(self) -> tuple[int, int]:
        if self._chain_count is None:
            raise Error("a population of particles is not a set of chains; `post[site]` gives draws by weight")
        return self._chain_count, self.count // self._chain_count

    def chains(self, quantity: Quantity) -> Any:
        """Return the draws of `quantity`, with the shape (chain, draw, *shape)."""
        chain_shape = self._get_chain_shape()
        values = self._get_samples(quantity)
        return values.reshape(*chain_shape, *values.shape[1:])

    def thinned(self, every: int) -> Posterior:
        """One draw in `every` of each chain, ending with its last."""
        (chain_count, draw_count) = self._get_chain_shape()
        every = validate_integer("every", every, 1)
        retained = slice((draw_count - 1) % every, None, every)
        draw_indices = np.arange(self.count).reshape(chain_count, draw_count)[:, retained].ravel()
        diverging = self._result.diverging
        if diverging is not None:  # the divergences of a dropped draw are added to the next retained draw
            diverging = np.diff(np.cumsum(diverging, axis=1)[:, retained], prepend=0)
        result = replace(self._result, blocks=self._weighted_draws.select_draws(draw_indices), diverging=diverging)
        result = replace(result, traces=result.traces and [result.traces[index] for index in draw_indices.tolist()])
        return Posterior(result, chain_count, len(draw_indices), replace(self._origin, groups={}))

    def final_states(self) -> Posterior:
        """The last draw of each chain."""
        return self.thinned(self._get_chain_shape()[1])

    def summary(self, quantity: Quantity = None) -> Summary:
        """Return the moments, quantiles and diagnostics of each element of `quantity`, or of all sites."""
        if quantity is None or (isinstance(quantity, str) and quantity in self):
            names = self.keys() if quantity is None else [quantity]
            blocks = [block for name in names for block in self._weighted_draws.get_site_blocks(name)]
        else:
            name = getattr(quantity, "__name__", "value").strip("<>") if callable(quantity) else quantity
            name, *indices = name if isinstance(name, tuple) and name else (name,)
            blocks = [SiteDraws(str(name), build_index_table([tuple(indices)]), self._get_samples(quantity)[:, None])]
        notes = [f"`{name}` has {count} missing" for name, count in self.plan.missing.items()]
        notes += [
            f"{rejected_count} proposal{'s' * (rejected_count != 1)} had density zero at `{name}`, "
            "from an invalid parameter or a NaN"
            for name, rejected_count in self.rejected.items()
        ]
        axes = self._axes if self._origin.coords else AxisLabels()
        return Summary(blocks, self._chain_count, self.weights, axes, self.problems, notes)

    # Predicting and checking

    def predictive(
        self,
        n: int | None = None,
        program: Program | None = None,
        interventions: Mapping[Any, Any] | None = None,
        *,
        hold: Iterable[Address] | Address | None = None,
        seed: int | None = None,
    ) -> Simulation:
        """Runs with the latents held and the observations drawn afresh; without `n`, one for each draw, in order.

        New addresses are drawn from their priors. Latents downstream of an intervention are too, unless in `hold`.
        """
        if not isinstance(interventions, Mapping | None):
            raise Error(f"interventions must map sites to values, not be a {type(interventions).__name__}")
        if program is None:
            self._check_not_outdated()
        program = self._get_program() if program is None else as_program(program, "predictive")
        rng = self._create_rng(seed)
        draw_indices = np.arange(self.count) if self._resampled_indices is None else self._resampled_indices
        draw_indices = draw_indices if n is None else resample_indices(self.weights, validate_integer("n", n, 1), rng)
        interventions = {self._to_indexed_key(key): value for key, value in (interventions or {}).items()}
        return sample_predictive(program, self._weighted_draws, draw_indices, interventions, hold, rng)

    def log_likelihood(self, program: Program | None = None) -> LogLikelihood:
        """Return the log-likelihood of each observed element for each row of `post[site]`.

        `program` may supply other data.
        """
        if program is None:
            traces = self._result.traces
            draw_indices = range(self.count) if self._resampled_indices is None else self._resampled_indices
            if traces is None:
                self._check_not_outdated()
            return compute_log_likelihood(
                DrawExecutions(
                    self, self._get_program, None if traces is None else lambda draw: traces[draw_indices[draw]]
                )
            )
        # The imputations of the fitted data's missing values do not apply to other data.
        other_program = as_program(program, "log_likelihood")
        imputed_names = self.plan.missing
        blocks = [
            block for name, site_blocks in self.blocks.items() if name not in imputed_names for block in site_blocks
        ]
        return compute_log_likelihood(DrawExecutions(Draws(blocks, self.count), lambda: other_program))

    def loo(self) -> elpd.Elpd:
        """Leave-one-out cross-validation by Pareto-smoothed importance sampling."""
        return elpd.compute_loo(self.log_likelihood(), self._compute_relative_ess())

    def waic(self) -> elpd.Elpd:
        return elpd.compute_waic(self.log_likelihood())

    def _compute_relative_ess(self) -> float:
        """Return the mean ESS divided by the draw count, as ArviZ defines it."""
        if self._chain_count is None or self._chain_count == 1:
            return self.ess / self.count
        all_components = [
            components
            for site_blocks in self.blocks.values()
            for block in site_blocks
            for components in iter_scalar_components(block)
        ]
        sizes = [
            compute_mean_ess(fill_masked_with_minimum(components.get_values(self._chain_count)))
            for components in all_components
        ]
        return float(
            np.nan_to_num(np.concatenate([*sizes]) if sizes else self.count, nan=self.count).mean() / self.count
        )

    # Export and serialization

    def to_arviz(self, *, log_likelihood: bool = True, predictive: bool = False) -> Any:
        """An `xarray.DataTree`. A weighted measure is resampled, and is one chain."""
        chain_count = self._chain_count or 1
        groups = dict(self._origin.groups)
        groups["posterior"] = arviz_export.build_dataset(arviz_export.collect_arrays(self), self._axes, chain_count)
        if (diverging := self._result.diverging) is not None:
            groups["sample_stats"] = arviz_export.build_dataset(
                {"diverging": diverging.ravel() > 0}, AxisLabels(), chain_count
            )
        if predictive:
            self._check_not_outdated()
        if self._can_run() and (observed := get_observed_data(self._executions.get_trace(0))).blocks:
            data = {name: values[0] for name, values in arviz_export.collect_arrays(observed).items()}
            groups["observed_data"] = arviz_export.build_dataset(data, self._axes, None)
            if log_likelihood:
                terms = arviz_export.drop_missing_elements(
                    arviz_export.collect_arrays(self.log_likelihood()), self._axes
                )
                groups["log_likelihood"] = arviz_export.build_dataset(*terms, chain_count)
            if predictive:
                predicted = {
                    name: values
                    for name, values in arviz_export.collect_arrays(self.predictive()).items()
                    if name in data
                }
                groups["posterior_predictive"] = arviz_export.build_dataset(predicted, self._axes, chain_count)
        return arviz_export.build_data_tree(groups)

    def plot(self, kind: str = "trace", sites: Sequence[str] | str | None = None, **options: Any) -> Any:
        """Draw ArviZ's "trace", "intervals" or "predictive" plot of `sites`. `options` are passed to ArviZ."""
        if kind not in arviz_export.PLOT_FUNCTION_NAMES:
            raise Error(f"`kind` must be one of {', '.join(map(repr, arviz_export.PLOT_FUNCTION_NAMES))}, not {kind!r}")
        sites = [sites] if isinstance(sites, str) else sites
        plotted = self
        if kind == "predictive":
            self._get_program()
            plotted = self.thinned(max(self.count // _PLOTTED_RUN_COUNT, 1)) if self._chain_count else self
        tree = plotted.to_arviz(log_likelihood=False, predictive=kind == "predictive")
        group = tree.children.get("posterior_predictive" if kind == "predictive" else "posterior", ())
        if unknown_names := [name for name in sites or () if arviz_export.escape_name(name) not in group] or [""] * (
            not group
        ):
            raise UnknownSiteError(
                f"there is no site {unknown_names[0] and f'`{unknown_names[0]}` '}to show in a {kind} plot"
            )
        return arviz_export.plot_data_tree(tree, kind, sites, options)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a netCDF file that ArviZ opens, and from which `sg.load` restores the posterior."""
        observed = get_observed_data(self._executions.get_trace(0)).blocks.values() if self._can_run() else ()
        term_count = self.count * sum(block.values.size for site_blocks in observed for block in site_blocks)
        metadata = {
            "chains": self._chain_count,
            "count": self.count,
            "seed": self._origin.seed,
            "problems": self.problems,
            "problem_codes": [problem.code.name for problem in self._result.problems],
            "rejected": self.rejected,
            "evidence": self._result.evidence.get_estimate_or_reason(),
            "plan": self.plan.to_json(),
            "axes": {"names": self._axes.names, "coords": self._axes.coords},
        }
        arrays = {"log_weights": self._result.log_weights, "diverging": self._result.diverging}
        objects: dict[str, Any] = {"world_descriptors": self._result.world_descriptors}
        if (history := self._result.history) is not None:
            arrays |= {f"history_{name}": getattr(history, name) for name in _HISTORY_FIELD_NAMES}
            objects["barriers"] = history.address
        tree = self.to_arviz(log_likelihood=term_count <= _MAX_IMPLICIT_ELEMENT_COUNT)
        netcdf_io.write_posterior(path, tree, self._weighted_draws, arrays, metadata, objects)

    def with_program(self, program: Program) -> Posterior:
        """The same draws, with the model and data that they came from."""
        origin = replace(self._origin, program=as_program(program, "with_program"), snapshot=None)
        posterior = Posterior(self._result, self._chain_count, self.count, origin)
        try:
            posterior._executions.get_trace(0)
        except Error as error:
            raise Error(f"the draws do not fit this program: {error}") from None
        return posterior

    def __copy__(self) -> Posterior:
        return Posterior(self._result, self._chain_count, self.count, self._origin)

    def __reduce__(self) -> tuple[Any, ...]:
        """The program is not pickled, as another process may be unable to import it."""
        origin = replace(self._origin, program=None, axes=self._axes)
        return Posterior, (self._result, self._chain_count, self.count, origin)

    def __repr__(self) -> str:
        return f"<posterior of {', '.join(self.keys())}: {self.count} draws by {self.plan.method}>"

    def _repr_html_(self) -> str | None:
        """Return None above `_MAX_IMPLICIT_ELEMENT_COUNT` elements, where the summary is too costly."""
        sites = self.plan.density.recorded_sites if isinstance(self.plan, ExecutablePlan) and self.plan.density else ()
        element_count = sum(count_site_elements(site) for site in sites if isinstance(site.value, Tensor))
        return self.summary()._repr_html_() if element_count * self.count <= _MAX_IMPLICIT_ELEMENT_COUNT else None


def _restore_problems(metadata: Mapping[str, Any]) -> list[Event]:
    """Files without `problem_codes` mark path degeneracy, which leaves the evidence valid, by a fixed prefix."""
    names = metadata.get("problem_codes") or [
        "PATH_DEGENERACY" if message.startswith("the earliest values of") else "" for message in metadata["problems"]
    ]
    codes = [Code.__members__.get(name, Code.SAVED) for name in names]
    return [Event(code, message=message) for code, message in zip(codes, metadata["problems"], strict=True)]


def load(path: str | os.PathLike[str], program: Program | None = None) -> Posterior:
    """Load the posterior that `save` wrote to `path`. Methods that execute the model again need `program`."""
    blocks, arrays, metadata, groups, objects = netcdf_io.read_posterior(path)
    history = None
    if (barriers := objects.get("barriers")) is not None:
        ess, resampled_at, log_means = (arrays[f"history_{name}"] for name in _HISTORY_FIELD_NAMES[:3])
        ancestors = arrays.get("history_ancestors")
        ancestors = None if ancestors is None else ancestors.reshape(len(barriers), metadata["count"])
        history = SmcHistory(ess, resampled_at, log_means, barriers.__getitem__, ancestors)
    evidence = metadata["evidence"]
    diverging = arrays.get("diverging")
    result = InferenceResult(
        Plan.from_json(metadata["plan"]),
        blocks,
        _restore_problems(metadata),
        metadata["rejected"],
        None if diverging is None else diverging.reshape(metadata["chains"], -1),
        Evidence(evidence if isinstance(evidence, str) else (evidence[0], evidence[1])),
        arrays.get("log_weights"),
        history,
        objects.get("world_descriptors"),
    )
    axes = AxisLabels(**metadata["axes"])
    post = Posterior(
        result,
        metadata["chains"],
        metadata["count"],
        PosteriorOrigin(None, axes.coords, metadata["seed"], axes, groups),
    )
    return post if program is None else post.with_program(program)
