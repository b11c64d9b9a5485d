"""The order of a training step: pipeline schedules, microbatches and recomputation."""
