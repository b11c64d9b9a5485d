"""For teachers: the collective player, exercises, naive code beside the truth, and pictures."""

from hp_explore.course.goals import reach
from hp_explore.course.naive import naive
from hp_explore.course.ordering import order
from hp_explore.course.pictures import picture
from hp_explore.course.player import play
from hp_explore.course.questions import predict

__all__ = ["naive", "order", "picture", "play", "predict", "reach"]
