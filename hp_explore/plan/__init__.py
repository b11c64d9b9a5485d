"""Plans, their name patterns, source rules and the plan file. Loads no torch."""

from hp_explore.plan.model_record import ModelRecord
from hp_explore.plan.pins import Pins
from hp_explore.plan.pipeline import Pipeline
from hp_explore.plan.plan import SECTIONS, Plan
from hp_explore.plan.source_rules import SourceRule

__all__ = ["SECTIONS", "ModelRecord", "Pins", "Pipeline", "Plan", "SourceRule"]
