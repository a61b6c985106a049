"""Generates the rule reference from the declarations. `python -m sitegraph.report.lint.rule_docs` prints it."""

from .rules import RULES, Rule

_INTRODUCTION = """\
# Lint rules

An **error** is proved from the source, and from the data when `--data` is given. A **warning** is a defect that the
author is very likely to fix. **Advice** is disabled unless it is selected, and is reported as a warning. Each rule
applies to sitegraph, NumPyro, Pyro and PyMC models, unless stated otherwise. [Linting](lint.md) covers the command.

The examples omit their imports. This page is generated from `report/lint/rules/` by
`python -m sitegraph.report.lint.rule_docs`.
"""


def format_rule_list() -> str:
    width = max(map(len, RULES))
    return "\n".join(f"{rule.name:{width}}  {rule.kind:7}  {rule.summary}" for rule in RULES.values())


def format_rule_section(rule: Rule) -> str:
    return f"## {rule.name}\n\n{rule.kind.capitalize()}. {rule.documentation}"


def format_reference_page() -> str:
    rows = [f"| [`{rule.name}`](#{rule.name}) | {rule.kind} | {rule.summary} |" for rule in RULES.values()]
    table = "\n".join([_INTRODUCTION, "| rule | kind | finds |", "|---|---|---|", *rows])
    return "\n\n".join([table, *map(format_rule_section, RULES.values())])


if __name__ == "__main__":
    print(format_reference_page())
