"""Pools independent runs of a particle method into one population, weighting each run by its evidence."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ...runtime.array_types import NumpyArray
from ...runtime.draws import LazySiteDraws, SiteDraws, get_draw_values, stack_draws
from ...runtime.execution import get_recorded_values
from ...runtime.operations import log_softmax
from ..base.events import Event
from ..base.messages import Code
from ..posterior.result import InferenceResult
from ..samplers.bridge_sampling import Evidence, pool_evidence_estimates

_MAX_LOG_EVIDENCE_SD = 2.0
"""Above this standard deviation between runs, one run dominates the pooled weights."""


def pool_results(runs: Sequence[InferenceResult], log_evidences: Sequence[float]) -> InferenceResult:
    """`log_evidences` are the runs' estimates of the log normalizing constant."""
    if len(runs) == 1:
        return runs[0]
    first_evidence = runs[0].evidence.get_estimate_or_reason()
    traces = [trace for run in runs for trace in run.traces or ()]
    problems = [*max((run.problems for run in runs), key=len)]
    if (spread := float(np.std(log_evidences, ddof=1))) > _MAX_LOG_EVIDENCE_SD:
        problems.append(Event(Code.EVIDENCE_SPREAD, run_count=len(runs), spread=spread))
    worlds = [run.world_descriptors or () for run in runs]
    return replace(
        runs[0],
        plan=runs[0].plan.append_events(Event(Code.RUNS_POOLED, run_count=len(runs))),
        blocks=stack_draws(list(map(get_recorded_values, traces))) if traces else _concatenate_runs(runs),
        traces=traces or None,
        problems=problems,
        rejected=sum((Counter(run.rejected) for run in runs), Counter[str]()),
        evidence=Evidence(
            first_evidence if isinstance(first_evidence, str) else pool_evidence_estimates(log_evidences)
        ),
        log_weights=np.concatenate(
            [log_softmax(run.log_weights) + log_evidence for run, log_evidence in zip(runs, log_evidences, strict=True)]
        ),
        history=None,
        world_descriptors=[world for descriptors in worlds for world in descriptors] or None,
    )


def _concatenate_runs(runs: Sequence[InferenceResult]) -> list[SiteDraws]:
    def get_layout(run: InferenceResult) -> list[object]:
        shapes = (None if isinstance(block, LazySiteDraws) else block.values.shape[1:] for block in run.blocks)
        return [(block.name, block.indices.tolist(), shape) for block, shape in zip(run.blocks, shapes, strict=True)]

    if any(get_layout(run) != get_layout(runs[0]) for run in runs[1:]):
        return stack_draws([get_draw_values(run.blocks, row) for run in runs for row in range(len(run.log_weights))])
    matching_blocks = zip(*(run.blocks for run in runs), strict=True)
    return [
        LazySiteDraws(blocks[0].name, blocks[0].indices, partial(_concatenate_values, blocks))
        for blocks in matching_blocks
    ]


def _concatenate_values(blocks: Sequence[SiteDraws]) -> NumpyArray:
    arrays = [block.values for block in blocks]
    return np.ma.concatenate(arrays) if any(map(np.ma.isMaskedArray, arrays)) else np.concatenate(arrays)
