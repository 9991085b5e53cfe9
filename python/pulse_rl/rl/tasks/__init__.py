"""Tasks, chosen by their settings. Nothing here imports PyTorch."""

from pulse_rl.rl.settings import TaskSettings
from pulse_rl.rl.tasks.arithmetic import Arithmetic
from pulse_rl.rl.tasks.task import Problem, Score, Task

__all__ = ["Problem", "Score", "Task", "load_task"]


def load_task(settings: TaskSettings) -> Task:
    return Arithmetic(settings.validation_size)
