"""Each operator family's rule, as data."""

from hp_explore.rules.printing import rule_text
from hp_explore.rules.registry import rule_for
from hp_explore.rules.rule import Rule
from hp_explore.rules.users import register_rule

__all__ = ["Rule", "register_rule", "rule_for", "rule_text"]
