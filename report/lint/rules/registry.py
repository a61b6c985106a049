"""The rule registry. A rule is a function from a `ModelIR` to defects, and its docstring is its reference page."""

import difflib
import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from ....analyzer.defects.defect import Defect
from ....analyzer.model_ir import ModelIR
from ....runtime.errors import Error
from ..finding import Severity

Check = Callable[[ModelIR], Iterable[Defect]]


@dataclass(frozen=True)
class Rule:
    name: str
    severity: Severity
    check: Check
    is_advice: bool
    """Whether the rule is disabled unless it is selected."""
    error_dialects: tuple[str, ...]
    """The dialects in which the rule's severity is "error" instead of "warning"."""

    @property
    def documentation(self) -> str:
        """The Markdown reference page: a summary, the rationale, a flagged example and its corrected version."""
        return inspect.getdoc(self.check) or self.name

    @property
    def summary(self) -> str:
        return " ".join(self.documentation.partition("\n\n")[0].split())

    @property
    def kind(self) -> str:
        return "advice" if self.is_advice else self.severity


RULES: dict[str, Rule] = {}


def register_rule(
    name: str, severity: Severity, *, is_advice: bool = False, error_dialects: tuple[str, ...] = ()
) -> Callable[[Check], Check]:
    def register_check(check: Check) -> Check:
        RULES[name] = Rule(name, severity, check, is_advice, error_dialects)
        return check

    return register_check


def get_rule(name: str) -> Rule:
    if name not in RULES:
        close_matches = difflib.get_close_matches(name, RULES, 1)
        hint = f"did you mean `{close_matches[0]}`?" if close_matches else "`sitegraph rule` lists them"
        raise Error(f"there is no rule `{name}`; {hint}")
    return RULES[name]


def resolve_rule_names(names: Iterable[str]) -> frozenset[str]:
    """Return the rule names that `names` selects, expanding the groups `default`, `advice_names` and `all`."""
    advice_names = {name for name, entry in RULES.items() if entry.is_advice}
    groups = {"default": RULES.keys() - advice_names, "advice": advice_names, "all": set(RULES)}
    return frozenset(entry for name in names for entry in groups.get(name) or [get_rule(name).name])
