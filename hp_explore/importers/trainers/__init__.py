"""Reads the jobs of Megatron-LM, torchtitan, accelerate and DeepSpeed, and runs none of them."""

from hp_explore.importers.trainers.detect import job_in_data, job_in_text
from hp_explore.importers.trainers.job import TrainerJob
from hp_explore.importers.trainers.to_plan import plan_of_job

__all__ = ["TrainerJob", "job_in_data", "job_in_text", "plan_of_job"]
