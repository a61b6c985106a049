"""Independent draws from a model in which the rewrites leave no latent to sample."""

from functools import partial

import numpy as np

from ...runtime.errors import Error
from ..base.method_traits import MethodTraits
from ..execution.attempt import Attempt, Method, Report
from ..execution.run_context import RunContext
from ..execution.sampling_context import get_sampling_context


def run_exact(context: RunContext, attempt: Attempt) -> Report:
    if attempt.options.method is METHOD.traits and context.executor is not None:
        raise Error("`executor` is not a valid option for method='exact'; infer_many distributes whole fits")
    model = get_sampling_context(context, attempt)
    points = np.zeros((context.chains, context.draws, 0))  # the density has dimension 0
    if model.target.compute_log_densities(points[0, :1], context.workers)[0] == -np.inf:
        model.verifier.raise_initialization_error(points[0, 0])
    return Report([], partial(model.build_result, attempt.plan, points, {}))


METHOD = Method(
    MethodTraits("exact", uses_density=True, is_sampler=False, runs_interpreted=False), ("draws",), run_exact
)
