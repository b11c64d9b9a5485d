"""Each operator family's rule, as data."""

from hp_explore.rules.registry import rule_for
from hp_explore.rules.rule import Rule
from hp_explore.rules.signature import register_rule, rule_text

__all__ = ["Rule", "register_rule", "rule_for", "rule_text"]
