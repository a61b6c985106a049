"""Registers every rule. The import order is the order of the rule reference."""

# isort: off
from . import errors, domains, data_flow, identifiability, planning, priors  # noqa: F401  # Registers the rules.
from .registry import RULES, Rule, get_rule, resolve_rule_names

__all__ = ["RULES", "Rule", "get_rule", "resolve_rule_names"]
