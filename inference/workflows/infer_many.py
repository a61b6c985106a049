"""`infer_many`: a posterior for each of many programs, such as one model on many data sets."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, overload

from ...runtime.errors import Error, InferenceWarning
from ...runtime.execution import create_seed_sequence
from ...runtime.model import Program, as_program
from ...runtime.state_copying import reseed_generators
from ...runtime.steering import find_program_generators
from ..infer import infer_quietly
from ..parallel.executors import as_executor, map_tasks
from ..parallel.thread_pool import ThreadPool
from ..posterior.posterior import Posterior

_MAX_REPORTED_COUNT = 3


@overload
def infer_many[Key](programs: Mapping[Key, Program], method: str = ..., **options: Any) -> dict[Key, Posterior]: ...
@overload
def infer_many(programs: Iterable[Program], method: str = ..., **options: Any) -> list[Posterior]: ...
def infer_many(
    programs: Any,
    method: str = "auto",
    *,
    seed: int | None = None,
    executor: object = None,
    return_errors: bool = False,
    progress: bool | None = None,
    **options: Any,
) -> Any:
    """Run `infer` on each of `programs`, as one task of `executor`. Return a dict for a mapping, otherwise a list.

    With `return_errors`, the result of a program that fails is its `sg.Error`, and the other programs still run.
    """
    if not isinstance(programs, Iterable) or isinstance(programs, str):
        raise Error(f"`programs` must be a list or a dict of programs, got {type(programs).__name__}")
    items = programs.items() if isinstance(programs, Mapping) else enumerate(programs)
    programs_by_key = {key: as_program(program, "infer_many") for key, program in items}
    is_remote = executor is not None
    pool = as_executor(executor)
    is_copied = pool is not None and not pool.shares_memory

    def infer_task(task: tuple[str, Program, int]) -> Posterior | Error:
        name, program, task_seed = task
        if is_copied:  # every task receives the user's generators in the same state
            reseed_generators(find_program_generators(program), task_seed)
        try:
            posterior = infer_quietly(program, method, seed=task_seed, progress=False, **options)
        except Error as error:
            if return_errors:
                return error
            raise type(error)(f"program {name}: {error}") from error
        if is_remote:
            with contextlib.suppress(Error):
                _ = posterior.log_evidence_error  # computed now, since the density is not serialized
        return posterior

    tasks = list(
        zip(map(repr, programs_by_key), programs_by_key.values(), derive_seeds(seed, len(programs_by_key)), strict=True)
    )
    results = dict(
        zip(programs_by_key, map_with_progress("fitting", infer_task, tasks, executor, progress), strict=True)
    )
    posteriors = {key: posterior for key, posterior in results.items() if isinstance(posterior, Posterior)}
    if is_remote:
        results |= {key: posterior.with_program(programs_by_key[key]) for key, posterior in posteriors.items()}
    if problems := [
        f"program {key!r}: {'; '.join(posterior.problems)}"
        for key, posterior in posteriors.items()
        if posterior.problems
    ]:
        suffix = "\nsee `problems` of each posterior for the others" * (len(problems) > _MAX_REPORTED_COUNT)
        message = "\n".join(
            [f"{len(problems)} of {len(results)} posteriors may be wrong", *problems[:_MAX_REPORTED_COUNT]]
        )
        warnings.warn(message + suffix, InferenceWarning, stacklevel=2)
    return results if isinstance(programs, Mapping) else list(results.values())


def derive_seeds(seed: int | None, count: int) -> list[int]:
    """Derive `count` seeds from `seed`. The seed at each index does not depend on `count`."""
    return [int(word) for word in create_seed_sequence(seed).generate_state(count, "uint64")]


def map_with_progress[Item, Result](
    stage: str, function: Callable[[Item], Result], items: Sequence[Item], executor: object, progress: bool | None
) -> list[Result]:
    """Return `function(item)` for each of `items` in order, on `executor`, or sequentially if it is None."""
    with ThreadPool(progress) as thread_pool:
        thread_pool.start_stage(stage, len(items))
        return map_tasks(as_executor(executor), function, items, thread_pool)
