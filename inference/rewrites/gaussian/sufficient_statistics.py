"""Sufficient statistics: rows that share a precision and their columns are replaced by the R factor of their QR form.

Unlike sums of products, the R factor keeps its precision when the data are far from zero.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ....analyzer.expressions.nodes import find_latents
from ....analyzer.expressions.tensor import Tensor, UnsupportedError, get_dimension_axes
from ....analyzer.model_ir import SiteNode
from ....runtime.array_types import NumpyArray
from ...base.events import Event
from ...base.messages import Code
from ..log_joint import LogDensityTerm, LogJoint
from .block_selection import is_gaussian
from .design_matrix import DesignMatrixBuilder, DesignRows, FactorVector, RowSlots
from .residuals import build_residuals

_QR_CHUNK_ELEMENT_COUNT = 2**20


def compress_normal_observations(joint: LogJoint) -> LogJoint:
    """Score each observed Normal whose mean is linear in few expressions from its sufficient statistics."""
    for site in joint.sites:
        if (
            site in joint.unmodified_sites
            and site.latent_variable not in joint.remaining_latents
            and is_gaussian(site)
            and not site.dist.event_shape  # type: ignore[union-attr]
        ):
            try:
                with np.errstate(all="ignore"):
                    joint = _compress_site(joint, site)
            except UnsupportedError, RecursionError:
                continue
    return joint


def _compress_site(joint: LogJoint, site: SiteNode) -> LogJoint:
    residuals = build_residuals(site, joint.remaining_latents)
    builder = DesignMatrixBuilder({}, FactorVector())
    read_latents = find_latents(residuals.body, residuals.scale, residuals.scored_mask)
    if not residuals.scored_mask.is_data or not read_latents or any(latent.kind == "int" for latent in read_latents):
        return joint
    original_rows = builder.build_rows(residuals)
    compressed_rows = compress_rows(original_rows)
    if len(original_rows.weights) < 32 or compressed_rows[0] is original_rows:
        return joint
    factor_vector = builder.factors.build_vector()
    terms = [term for term in joint.terms if term.site is not site]
    for rows in compressed_rows:
        mean: object = sum(
            np.sum(slot.data * Tensor.from_array(factor_vector)[slot.factors], axis=-1)
            for slot in rows.slots
            if slot.data.size
        )
        if isinstance(mean, Tensor):
            weight = builder.weights.gather_factors(rows.weights)
            terms.append(
                LogDensityTerm(site, (-0.5 * weight * (mean * mean)).body, get_dimension_axes(rows.weights.shape))
            )
    row_count = sum(len(rows.weights) for rows in compressed_rows)
    event = Event(
        Code.SUFFICIENT_STATISTICS, [site.name], row_count=row_count, original_count=len(original_rows.weights)
    )
    return replace(joint, terms=[*terms, *residuals.terms], events=(*joint.events, event))


def compress_rows(rows: DesignRows) -> list[DesignRows]:
    """Return row sets with the same sums of squares as `rows`, for all values of the variables and factors."""
    row_count = len(rows.weights)
    if row_count < 8 or not rows.slots:
        return [rows]
    varying, shared = (
        _concatenate_slots([slot for slot in rows.slots if (len(slot.factors) > 1) == varies], row_count)
        for varies in (1, 0)
    )
    varying_width = varying.data.shape[1]
    total_width = varying.data.shape[1] + shared.data.shape[1]
    if 2 * varying_width > row_count:
        return [rows]
    classes, class_representatives = _group_rows([rows.weights, rows.groups])
    cells, cell_representatives = _group_rows([classes, *varying.factors.T, *varying.variables.T])
    if (
        2 * (len(cell_representatives) * varying_width + len(class_representatives) * (total_width - varying_width))
        > row_count
    ):
        return [rows]
    matrix = np.concatenate([varying.data.T, shared.data.T])
    result = []
    for column, r_row in enumerate(_compute_grouped_qr(matrix, cells, len(cell_representatives), varying_width)):
        slots = [
            RowSlots(
                r_row[:, : varying_width - column], *(indices[cell_representatives, column:] for indices in varying[1:])
            )
        ]
        slots.append(shared._replace(data=r_row[:, varying_width - column :]))
        result.append(DesignRows(rows.weights[cell_representatives], rows.groups[cell_representatives], slots))
    if len(class_representatives) == 1 and total_width > varying_width:
        r_rows = _compute_chunked_qr(matrix[varying_width:].T)
        representatives = np.repeat(class_representatives, len(r_rows))
    else:
        r_blocks = _compute_grouped_qr(
            matrix[varying_width:], classes, len(class_representatives), total_width - varying_width
        )
        r_rows = np.concatenate(
            [
                np.zeros((0, total_width - varying_width)),
                *(np.pad(r_block, ((0, 0), (offset, 0))) for offset, r_block in enumerate(r_blocks)),
            ]
        )
        representatives = np.tile(class_representatives, len(r_blocks))
    return [
        *result,
        DesignRows(rows.weights[representatives], rows.groups[representatives], [shared._replace(data=r_rows)]),
    ]


def _concatenate_slots(slots: Sequence[RowSlots], row_count: int) -> RowSlots:
    if not slots:
        return RowSlots(np.zeros((row_count, 0)), *np.zeros((2, 1, 0), np.int64))
    return RowSlots(*(np.concatenate(arrays, axis=1) for arrays in zip(*slots, strict=True)))


def _group_rows(columns: Sequence[NumpyArray]) -> tuple[NumpyArray, NumpyArray]:
    """Return the group index of each row, and one representative row index for each group."""
    codes = np.zeros(len(columns[0]), np.int64)
    code_count = 1
    for column in columns:
        if (low := int(column.min())) < (high := int(column.max())):
            codes = codes * (high - low + 1) + column - low
            code_count = code_count * (high - low + 1)
        if code_count > len(codes):
            codes = np.unique(codes, return_inverse=True)[1]
            code_count = int(codes.max()) + 1
    representatives = np.full(code_count, -1)
    representatives[codes] = np.arange(len(codes))
    return (np.cumsum(representatives >= 0) - 1)[codes], representatives[representatives >= 0]


def _compute_grouped_qr(columns: NumpyArray, groups: NumpyArray, group_count: int, step_count: int) -> list[NumpyArray]:
    """Run modified Gram-Schmidt in all groups at once.

    Return each step's rows of R, and leave the residuals in `columns`.
    """
    r_rows = []
    for step in range(step_count):
        norms = np.sqrt(np.bincount(groups, columns[step] ** 2, group_count))
        unit = columns[step] / np.where(norms > 0, norms, 1.0)[groups]
        r_row = [norms]
        for column in columns[step + 1 :]:
            r_row.append(np.bincount(groups, unit * column, group_count))
            column -= unit * r_row[-1][groups]
        r_rows.append(np.stack(r_row, axis=1))
    return r_rows


def _compute_chunked_qr(matrix: NumpyArray) -> NumpyArray:
    chunk_size = max(_QR_CHUNK_ELEMENT_COUNT // matrix.shape[1], 4 * matrix.shape[1])
    r_factors = [np.linalg.qr(matrix[start : start + chunk_size], "r") for start in range(0, len(matrix), chunk_size)]
    r_factor = np.linalg.qr(np.concatenate(r_factors), "r") if len(r_factors) > 1 else r_factors[0]
    # Orthogonal columns, as in an indicator matrix, give only rounding errors, which would destroy the sparsity.
    return np.where(np.abs(r_factor) > 1e-16 * np.linalg.norm(r_factor, axis=0), r_factor, 0.0)
