"""The table that `Posterior.summary` gives."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ...runtime.array_types import NumpyArray
from ...runtime.draws import SiteDraws
from ...runtime.errors import UnknownSiteError
from ...runtime.sites import format_address
from ..parallel.thread_pool import ThreadPool
from ..statistics.diagnostics import compute_diagnostics, compute_mean_ess
from ..statistics.scalar_components import ScalarComponents, fill_masked_with_minimum, iter_scalar_components
from .coordinates import AxisLabels
from .query import QUANTILES, Query
from .table import ResultTable

COLUMNS = ("mean", "sd", "2.5%", "50%", "97.5%", "r_hat", "ess_bulk", "ess_tail", "mcse")
_MAX_DISPLAYED_ROW_COUNT = 60
_TRUNCATED_SITE_ROW_COUNT = 10


class Summary(ResultTable):
    """A row for each scalar element, under a label such as "theta[3]": `summary["mu"]["r_hat"]` reads a cell."""

    def __init__(
        self,
        blocks: Iterable[SiteDraws],
        chain_count: int | None,
        weights: NumpyArray,
        axes: AxisLabels,
        problems: Sequence[str],
        notes: Sequence[str],
    ) -> None:
        """`chain_count` is None for a population of particles."""
        self.chains = chain_count or 0
        self.draws = len(weights) // (chain_count or 1)
        self.notes = tuple(notes)
        blocks = list(blocks)
        all_components = [components for block in blocks for components in iter_scalar_components(block)]
        with ThreadPool() as workers:
            tables = workers.map(
                lambda item: (
                    _summarize_chains(item, chain_count) if chain_count else _summarize_particles(item, weights)
                ),
                all_components,
            )
        rows_by_site: dict[str, list[tuple[tuple[Any, ...], dict[str, float]]]] = {block.name: [] for block in blocks}
        for components, table in zip(all_components, tables, strict=True):
            for key, row in zip(components.get_keys(), table.tolist(), strict=True):
                cells = dict(zip(COLUMNS, row, strict=True)) | {"chains": self.chains, "draws": self.draws}
                rows_by_site[components.block.name].append((key, cells))
        labeled_rows = {
            name: {format_address(axes.to_labeled_key(key)): row for key, row in _sort_rows(site_rows)}
            for name, site_rows in rows_by_site.items()
        }
        self._rows_by_index = (
            {format_address(key): row for site_rows in rows_by_site.values() for key, row in site_rows}
            if axes.coords
            else {}
        )
        self._labels_by_site = {name: list(site_rows) for name, site_rows in labeled_rows.items()}
        super().__init__(
            {key: row for site_rows in labeled_rows.values() for key, row in site_rows.items()}, {}, "", problems
        )

    def __getitem__(self, key: Any) -> Mapping[str, float]:
        if (name := format_address(key)) in self._rows:
            return self._rows[name]
        if name in self._rows_by_index:
            return self._rows_by_index[name]
        if rows := self._labels_by_site.get(name):  # a whole site: each column is an array
            return {column: np.array([self._rows[row][column] for row in rows]) for column in self._rows[rows[0]]}  # type: ignore[misc]
        raise UnknownSiteError(f"the summary has no row `{name}`; its sites are {', '.join(self._labels_by_site)}")

    def _iter_cell_rows(self) -> Iterator[list[str]]:
        yield ["", *COLUMNS]
        for name, labels in self._labels_by_site.items():
            displayed_labels = (
                labels
                if len(self) <= _MAX_DISPLAYED_ROW_COUNT or len(self._labels_by_site) == 1
                else labels[:_TRUNCATED_SITE_ROW_COUNT]
            )
            yield from ([row, *_format_row(self._rows[row])] for row in displayed_labels)
            if len(displayed_labels) < len(labels):
                yield [f"… {len(labels) - len(displayed_labels)} more of {name}"]

    def _format_footer(self) -> list[str]:
        chains = f"{self.chains} chain{'s' * (self.chains != 1)} of {self.draws} draws"
        return [
            chains if self.chains else f"{self.draws} weighted particles",
            *(f"note: {note}" for note in self.notes),
        ]


def _sort_rows(rows: list[tuple[tuple[Any, ...], dict[str, float]]]) -> list[tuple[tuple[Any, ...], dict[str, float]]]:
    has_integer_indices = all(isinstance(index, int) for key, _ in rows for index in key[1:])
    return sorted(rows, key=lambda row: row[0]) if has_integer_indices else rows


def _summarize_chains(components: ScalarComponents, chain_count: int) -> NumpyArray:
    values = components.get_values(chain_count)
    flat = values.reshape(len(values), -1)
    filled = fill_masked_with_minimum(values)
    diagnostics = compute_diagnostics(filled)
    sd = np.ma.filled(flat.std(axis=1, ddof=min(flat.shape[1] - 1, 1)), np.nan)
    if np.ma.is_masked(values):
        quantiles = np.nanquantile(flat.filled(np.nan), QUANTILES, axis=1)
        mcse = sd / np.sqrt(diagnostics.ess_bulk * flat.count(axis=1) / flat.shape[1])
    else:
        quantiles = np.quantile(np.sort(np.asarray(flat)), QUANTILES, axis=1)
        mcse = sd / np.sqrt(compute_mean_ess(filled))
    return np.stack([np.ma.filled(flat.mean(axis=1), np.nan), sd, *quantiles, *diagnostics, mcse], axis=1)


def _summarize_particles(components: ScalarComponents, weights: NumpyArray) -> NumpyArray:
    """Duplicates of a continuous value count as one particle in the ESS, since they come from resampling."""
    query = Query(components.get_values(1)[:, 0].T, weights)
    columns = np.ma.filled(query.samples, np.nan).T
    is_integer = np.all(np.isnan(columns) | (columns % 1 == 0), axis=1)
    merged_weights = (np.bincount(np.unique(column, return_inverse=True)[1], weights) for column in columns)
    ess = np.where(
        is_integer, 1 / np.sum(weights**2), [1 / np.sum(value_weights**2) for value_weights in merged_weights]
    )
    undefined = np.full(len(ess), np.nan)
    return np.stack(
        [query.mean, query.sd, *query.quantile(QUANTILES), undefined, ess, undefined, query.sd / ess**0.5], axis=1
    )


def _format_row(row: Mapping[str, float]) -> list[str]:
    """Format `row`, with as many digits in its estimates as its standard deviation makes significant."""
    scale = row["sd"] if 0 < row["sd"] < np.inf else abs(row["mean"]) if 0 < abs(row["mean"]) < np.inf else 1.0
    digits = 2 - int(np.floor(np.log10(scale)))
    estimate_format = f".{max(digits, 0)}f" if -6 < digits < 9 else ".3g"
    formats = (*[estimate_format] * 5, ".3f" if row["r_hat"] < 1000 else ".2g", ".0f", ".0f", ".2g")
    return [
        "-" if row[column] != row[column] else format(row[column], column_format)
        for column, column_format in zip(COLUMNS, formats, strict=True)
    ]
