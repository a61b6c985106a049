"""R-hat, effective sample size and Monte Carlo error (Vehtari et al. 2021), for many quantities at once.

Arrays are (quantity, chain, draw). These run inside every `infer`, where importing ArviZ would cost more than sampling.
"""

import functools
import statistics
from typing import Literal, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ...runtime.array_types import NumpyArray

MIN_DRAW_COUNT = 4
_DIRECT_LAG_COUNT = 20


class Diagnostics(NamedTuple):
    r_hat: NumpyArray
    ess_bulk: NumpyArray
    ess_tail: NumpyArray


def compute_diagnostics(x: NumpyArray) -> Diagnostics:
    if x.shape[-1] < MIN_DRAW_COUNT:
        return Diagnostics(*np.full((3, len(x)), np.nan))
    with np.errstate(all="ignore"):
        halves = _split_chains(x)
        sorted_values, order = _sort_rows(halves.reshape(len(x), -1))
        scores = _compute_normal_scores(sorted_values, order).reshape(halves.shape)
        # Distances from the median fall and then rise, which a stable sort merges in one pass.
        distances, distance_order = _sort_rows(
            np.abs(sorted_values - _compute_quantile(sorted_values, 0.5)[..., 0]), "stable"
        )
        r_hat = np.fmax(
            _compute_r_hat(scores),
            _compute_r_hat(_compute_normal_scores(distances, order.take(distance_order)).reshape(halves.shape)),
        )
        sorted_values = sorted_values if x.shape[-1] % 2 == 0 else np.sort(x.reshape(len(x), -1))
        tails = [_compute_ess(halves <= _compute_quantile(sorted_values, q)) for q in (0.05, 0.95)]
        results = (r_hat, _compute_ess(scores), np.minimum(*tails))
    return Diagnostics(*(np.where(np.isnan(sorted_values[:, -1]), np.nan, result) for result in results))


def compute_mean_ess(x: NumpyArray) -> NumpyArray:
    with np.errstate(all="ignore"):
        return _compute_ess(_split_chains(x)) if x.shape[-1] >= MIN_DRAW_COUNT else np.full(len(x), np.nan)


def compute_mcse(x: NumpyArray) -> NumpyArray:
    """Return the Monte Carlo standard error of the mean of each quantity in `x`."""
    with np.errstate(all="ignore"):
        return x.std(axis=(1, 2), ddof=min(x[0].size - 1, 1)) / np.sqrt(compute_mean_ess(x))


def _split_chains(x: NumpyArray) -> NumpyArray:
    half = x.shape[-1] // 2
    if 2 * half == x.shape[-1]:
        return x.reshape(len(x), 2 * x.shape[1], half)
    return np.concatenate([x[..., :half], x[..., -half:]], axis=1)


def _compute_quantile(sorted_values: NumpyArray, q: float) -> NumpyArray:
    position = q * (sorted_values.shape[1] - 1)
    low = sorted_values[:, int(position), None, None]
    high = sorted_values[:, int(position) + 1, None, None]
    return np.asarray((low + high) / 2 if position % 1 == 0.5 else low + position % 1 * (high - low))


@functools.lru_cache(maxsize=8)
def _build_normal_score_table(count: int) -> NumpyArray:
    """Return the normal scores of `count` values, indexed by twice the rank, since ties have half-integer ranks."""
    inverse = statistics.NormalDist().inv_cdf
    return np.array(
        [inverse((doubled_rank / 2 + 1 - 3 / 8) / (count + 1 / 4)) for doubled_rank in range(2 * count - 1)]
    )


def _sort_rows(rows: NumpyArray, kind: Literal["stable"] | None = None) -> tuple[NumpyArray, NumpyArray]:
    """Return the sorted `rows`, and the flat index that each value came from."""
    order = np.argsort(rows, kind=kind)
    order += np.arange(0, rows.size, rows.shape[1])[:, None]
    return rows.take(order), order


def _compute_normal_scores(sorted_values: NumpyArray, order: NumpyArray) -> NumpyArray:
    """Return the normal quantiles of the ranks, in the values' original order. Ties get their mean rank."""
    count = sorted_values.shape[1]
    scores = np.empty(sorted_values.size)
    table = _build_normal_score_table(count)
    is_tie = np.zeros(sorted_values.shape, bool)
    scores[order] = table[::2]
    np.equal(sorted_values[:, 1:], sorted_values[:, :-1], out=is_tie[:, 1:])
    flat = np.append(is_tie, False)
    tie_starts, tie_ends = np.flatnonzero(flat[1:] != flat[:-1]).reshape(-1, 2).T
    scores[order.ravel()[flat[1:] | flat[:-1]]] = np.repeat(
        table[tie_starts % count + tie_ends % count], tie_ends - tie_starts + 1
    )
    return scores


def _compute_r_hat(x: NumpyArray) -> NumpyArray:
    """`x` must hold normal scores, which are small enough that their sums of squares lose no precision."""
    draw_count = x.shape[-1]
    means = x.sum(axis=2) / x.shape[-1]
    within_variance = np.maximum(np.vecdot(x, x) - draw_count * means**2, 0.0).sum(axis=1) / (
        x.shape[1] * (draw_count - 1)
    )
    return np.asarray(np.sqrt((draw_count - 1) / draw_count + means.var(axis=1, ddof=1) / within_variance))


def _compute_ess(x: NumpyArray) -> NumpyArray:
    """Use Geyer's initial monotone sequence. Most sequences end within a few lags, which cost less than an FFT."""
    quantity_count, chain_count, draw_count = x.shape
    lag_count = min(_DIRECT_LAG_COUNT, draw_count)
    size = chain_count * draw_count
    # With zeros between the chains, one dot product serves all of them.
    padded = np.zeros((quantity_count, chain_count, draw_count + lag_count))
    centred = padded[..., :draw_count]
    flat = padded.reshape(quantity_count, chain_count * (draw_count + lag_count))
    centred[:] = x
    centred -= (means := centred.sum(axis=2, keepdims=True) / draw_count)
    between_variance = means[..., 0].var(axis=1, ddof=1)
    products = np.vecdot(
        flat[:, None, : 1 - lag_count], sliding_window_view(flat, flat.shape[1] + 1 - lag_count, axis=1)
    )
    times, has_ended = _compute_autocorrelation_time(products / size, between_variance, draw_count)
    if not has_ended.all():
        spectrum = np.fft.rfft(centred[~has_ended], n=1 << (2 * draw_count - 1).bit_length())
        products = np.fft.irfft((spectrum.real**2 + spectrum.imag**2).sum(axis=1))[:, :draw_count]
        times[~has_ended] = _compute_autocorrelation_time(products / size, between_variance[~has_ended], draw_count)[0]
    is_constant = (x == x[:, :1, :1]).all(axis=(1, 2))
    return np.asarray(np.where(is_constant, size, size / np.maximum(times, 1 / np.log10(size))))


def _compute_autocorrelation_time(
    covariances: NumpyArray, between_variance: NumpyArray, draw_count: int
) -> tuple[NumpyArray, NumpyArray]:
    within_variance = covariances[:, :1] * draw_count / (draw_count - 1)
    rho = 1 - (within_variance - covariances) / (covariances[:, :1] + between_variance[:, None])
    rho[:, 0] = 1
    max_pair_count = max((draw_count - 1) // 2, 1)
    pair_count = min(rho.shape[1] // 2, max_pair_count)
    even = rho[:, : 2 * pair_count : 2]
    pairs = rho[:, : 2 * pair_count].reshape(len(rho), pair_count, 2).sum(axis=2)
    is_stop = ~(pairs > 0)
    has_ended = is_stop.any(axis=1) | (pair_count == max_pair_count)
    is_stop[:, -1] = True
    last = is_stop.argmax(axis=1)
    rows = np.arange(len(rho))
    body = np.sum(np.minimum.accumulate(pairs, axis=1), axis=1, where=np.arange(pair_count) < last[:, None])
    tail = np.where((even[rows, last] > 0) | (pairs[rows, last] >= 0), even[rows, last], 0.0)
    return 2 * body - 1 + tail, has_ended
