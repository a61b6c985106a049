"""The `sitegraph` command. Exit status: 0 clean, 1 findings, failed inference or warnings, 2 bad usage or input."""

import argparse
import dataclasses
import os
import sys
import threading
from collections.abc import Sequence
from pathlib import Path

from .console import print_output, print_warning
from .data.options import add_data_options, load_data_options
from .run_command import add_run_options, add_target_argument
from .runtime.errors import Error, InferenceError


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="sitegraph", description="Reads Bayesian models from their source, and infers them."
    )
    commands = parser.add_subparsers(required=True, metavar="command")
    explain = commands.add_parser("explain", help="show a model's sites, facts and plan, without running the file")
    lint = commands.add_parser("lint", help="find defects in sitegraph, NumPyro, Pyro and PyMC models, running nothing")
    rule = commands.add_parser("rule", help="describe a lint rule, or list them all")
    run = commands.add_parser("run", help="draw from a model's posterior, and print its summary")
    add_target_argument(explain)
    add_data_options(explain)
    explain.add_argument("--format", choices=("text", "json", "dot", "html"), default="text")
    explain.set_defaults(action=_run_explain_command)
    add_data_options(lint)
    lint.add_argument("paths", nargs="+", type=Path, metavar="PATH", help="Python files, notebooks or directories")
    lint.add_argument("--format", choices=("text", "json", "github", "sarif"), default="text")
    for option, description in (("--select", "run only these"), ("--ignore", "leave these out")):
        lint.add_argument(
            option, type=_parse_rule_names, action="extend", metavar="RULES", help=f"{description}; separate by commas"
        )
    lint.add_argument("--force-exclude", action="store_true", help="apply the setting `exclude` to named paths too")
    lint.set_defaults(action=_run_lint_command)
    rule.add_argument("name", nargs="?", metavar="NAME")
    rule.set_defaults(action=_run_rule_command)
    add_run_options(run)
    return parser


def _parse_rule_names(text: str) -> list[str]:
    if not (names := text.replace(",", " ").split()):
        raise argparse.ArgumentTypeError("name at least one rule")
    return names


def main(arguments: Sequence[str] | None = None) -> int:
    options = _build_parser().parse_args(arguments)
    try:
        status: int = options.action(options)
        sys.stdout.flush()
    except Error as error:
        print(f"sitegraph: error: {error}", file=sys.stderr)
        return 1 if isinstance(error, InferenceError) else 2
    except (RecursionError, MemoryError) as error:
        cause = "the input is nested too deeply" if isinstance(error, RecursionError) else "there is too little memory"
        print(f"sitegraph: error: {cause}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("sitegraph: interrupted", file=sys.stderr, flush=True)
        if any(thread.name.startswith("sitegraph") for thread in threading.enumerate()):
            os._exit(130)  # Python would wait for a compilation to end
        return 130
    except BrokenPipeError:  # as in `sitegraph explain … | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return int(options.action is _run_lint_command)  # its findings were truncated
    return status


def _run_explain_command(options: argparse.Namespace) -> int:
    from .analyzer.graph import SiteGraph
    from .analyzer.model_loader import find_model, find_models
    from .report.explain import build_view_model, render_explanation
    from .report.source_files import read_document

    file, name = options.target
    document = read_document(file)
    models = [find_model(str(file), name, document.text)] if name else find_models(str(file), document.text)
    data = load_data_options(options)
    for syntax_error in document.syntax_errors:
        print_warning(
            f"{document.get_position(syntax_error.line).format_with_file(str(file))}: "
            f"the cell is skipped: {syntax_error.message}"
        )
    if not models:
        raise Error(f"{file} has no @model, and no model of another library; name a function as {file}::name")
    outlines = []
    for model in models:
        inputs = data.get_static_inputs(model, is_only=len(models) == 1) if data else None
        outlines.append(dataclasses.replace(build_view_model(SiteGraph(model.walk_model(inputs))), document=document))
    print_output(render_explanation(outlines, options.format))
    return 0


def _run_lint_command(options: argparse.Namespace) -> int:
    from .report.lint.formats import FORMATS
    from .report.lint.runner import lint_paths
    from .report.lint.settings import SettingsResolver

    projects = SettingsResolver(options.select, options.ignore or ())
    data = load_data_options(options)
    report = lint_paths(options.paths, projects, data.get_static_inputs if data else None, options.force_exclude)
    for warning in report.remarks:
        print_warning(warning)
    if text := FORMATS[options.format](report):
        print_output(text)
    return int(bool(report.findings))


def _run_rule_command(options: argparse.Namespace) -> int:
    from .report.lint.rule_docs import format_rule_list, format_rule_section
    from .report.lint.rules import get_rule

    print_output(format_rule_section(get_rule(options.name)) if options.name else format_rule_list())
    return 0
