"""`sitegraph run`: imports a model, infers it on data from files, and prints the summary."""

import argparse
import importlib.machinery
import importlib.util
import os
import sys
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .console import print_output, print_warning
from .data.options import DataOptions, add_data_options, load_data_options
from .runtime.errors import Error, InferenceWarning
from .runtime.model import get_signature


def add_target_argument(command: argparse.ArgumentParser) -> None:
    command.add_argument("target", type=_parse_target, metavar="models.py[::name]")


def _parse_target(text: str) -> tuple[Path, str]:
    file, _, name = text.partition("::")
    return Path(file), name


def add_run_options(run: argparse.ArgumentParser) -> None:
    add_target_argument(run)
    add_data_options(run)
    run.add_argument("--seed", type=int, metavar="N")
    run.add_argument("--method", default="auto", help="auto, or any other method of infer, such as nuts or smc")
    run.add_argument("--chains", type=int, metavar="N")
    run.add_argument("--draws", type=int, metavar="N", help="for each chain")
    run.add_argument("--particles", type=int, metavar="N", help="for a particle method")
    run.add_argument("--explain", action="store_true", help="print the explanation before the summary")
    run.add_argument("--out", type=Path, metavar="FILE", help="save the posterior as netCDF")
    run.set_defaults(action=_run_inference_command)


def _run_inference_command(options: argparse.Namespace) -> int:
    from .inference.infer import infer

    file, name = options.target
    # Made absolute now, since the model's file may change the working directory.
    output_path = options.out and _validate_output_path(options.out, [file, *options.data])
    data = load_data_options(options) or DataOptions()
    program, labels = _bind_program(_select_model(_import_model_file(file), name, file), data)
    with warnings.catch_warnings(action="ignore", category=InferenceWarning):  # the summary starts with it
        sizes = {name: getattr(options, name) for name in ("chains", "draws", "particles")}
        posterior = infer(program, options.method, seed=options.seed, coords=labels, **sizes)
    try:
        if output_path:
            posterior.save(output_path)  # first, so that a closed pipe cannot lose the draws
    finally:
        if options.explain:
            from .report.explain import explain

            print_output(explain(posterior.plan))
            print()
        print_output(str(posterior.summary()))
        for problem in posterior.problems if not sys.stdout.isatty() else ():
            print_warning(problem)
    return 1 if posterior.problems else 0


def _validate_output_path(output_path: Path, input_paths: Sequence[Path]) -> Path:
    try:
        if output_path.exists():
            if not output_path.is_file():
                raise Error(f"--out {output_path}: this is not a regular file; name one, such as posterior.nc")
            if any(path.exists() and output_path.samefile(path) for path in input_paths):
                raise Error(f"--out {output_path}: saving would overwrite an input of this run")
            if not os.access(output_path, os.W_OK):
                raise Error(f"--out {output_path}: the file is read-only")
        tempfile.TemporaryFile(dir=output_path.parent).close()
    except OSError as error:
        raise Error(
            f"--out {output_path}: cannot write in the directory {output_path.parent.absolute()}: {error.strerror}"
        ) from None
    return output_path.absolute()


def _bind_program(model: Any, data: DataOptions) -> tuple[Any, dict[str, list[str]]]:
    """The program of `model` on `data`, and the labels of its encoded inputs."""
    from .analyzer.analysis import analyze

    parameters = [
        parameter
        for parameter in get_signature(model.function).parameters.values()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]
    required = [parameter.name for parameter in parameters if parameter.default is parameter.empty]
    inputs = data.build_inputs([parameter.name for parameter in parameters], required, lambda: analyze(model).model_ir)
    keywords = dict(inputs.values)
    positional = [
        keywords.pop(parameter.name, parameter.default)
        for parameter in parameters
        if parameter.kind is parameter.POSITIONAL_ONLY
    ]
    return model(*positional, **keywords), inputs.labels


def _import_model_file(file: Path) -> Mapping[str, Any]:
    from .analyzer.walker.modules import check_syntax, read_source
    from .runtime.error_attribution import attach_source_context
    from .runtime.trace import Trace

    check_syntax(str(file), read_source(file))
    name = file.stem if file.stem not in sys.modules else f"{file.stem}_model"
    loader = importlib.machinery.SourceFileLoader(name, str(file))
    spec = importlib.util.spec_from_loader(name, loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(file.absolute().parent))  # for sibling modules; last, so that none shadows a dependency
    try:
        exec(loader.get_code(name), vars(module))  # type: ignore[arg-type]
    except Exception as error:
        raise attach_source_context(error, Trace()) from None
    return vars(module)


def _select_model(module_globals: Mapping[str, Any], name: str, file: Path) -> Any:
    from .runtime.model import Model

    models = {key: value for key, value in module_globals.items() if isinstance(value, Model)}
    local_names = [key for key, value in models.items() if value.__module__ == module_globals["__name__"]] or list(
        models
    )
    if name in models or (not name and len(local_names) == 1):
        return models[name or local_names[0]]
    if not local_names:
        raise Error(f"{file} has no @model")
    problem = f"no model `{name}`" if name else "several models"
    raise Error(f"{file} has {problem}; choose one of {', '.join(local_names)}, as in {file}::{local_names[0]}")
