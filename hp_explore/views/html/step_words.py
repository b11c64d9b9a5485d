"""A plan's training step in words."""

from hp_explore.plan import Plan
from hp_explore.plan.precision import Precision, precision_data

SCHEDULE_WORDS = {
    "gpipe": "GPipe",
    "1f1b": "1F1B",
    "interleaved": "interleaved",
    "zero_bubble": "zero bubble",
}


def precision_text(precision: Precision) -> str:
    if isinstance(name := precision_data(precision), str):
        return name
    products = " with fp8 products" * precision.fp8
    return f"{precision.compute}{products}, stored {precision.stored}, reduced {precision.reduce}"


def step_settings(plan: Plan) -> dict[str, str]:
    """The value of each section of the step that is set."""
    settings = {
        "microbatches": plan.microbatches > 1 and f"{plan.microbatches:,}",
        "recompute": ", ".join(plan.recompute),
        "precision": plan.precision and precision_text(plan.precision),
        "loss_chunks": plan.loss_chunks > 1 and f"{plan.loss_chunks:,}",
    }
    return {section: text for section, text in settings.items() if isinstance(text, str) and text}


def step_phrases(plan: Plan) -> list[str]:
    """Such as "interleaved ×2", "8 microbatches" and "layers recomputed"."""
    phrases = []
    if pipeline := plan.pipeline:
        virtual = (len(pipeline.starts) + 1) // plan.mesh.shape[pipeline.axis]
        phrases.append(SCHEDULE_WORDS[pipeline.schedule] + f" ×{virtual}" * (virtual > 1))
    nouns = {
        "microbatches": " microbatches",
        "recompute": " recomputed",
        "loss_chunks": " loss chunks",
    }
    return phrases + [text + nouns.get(name, "") for name, text in step_settings(plan).items()]
