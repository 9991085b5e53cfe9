"""A task is a set of problems and a reward for any response. Nothing here imports PyTorch.

`arithmetic` makes its own problems. `maths` and `coding` read `rows` of a file or data set, and
score in other processes: `maths` by `equivalence`, and `coding` in the `sandbox`. A user's own
reward or task is `custom`, and runs in a `user_process`.
"""

from pathlib import Path

from pulse_rl._rl.settings import SettingError, TaskSettings
from pulse_rl._rl.tasks.arithmetic import Arithmetic
from pulse_rl._rl.tasks.coding import Coding
from pulse_rl._rl.tasks.custom import RewardFunction, TaskClass
from pulse_rl._rl.tasks.maths import Maths
from pulse_rl._task import Problem, Score, Task

__all__ = ["Problem", "Score", "Task", "load_task"]


def load_task(settings: TaskSettings, folder: Path = Path(), scoring: bool = True) -> Task:
    """A user's code is looked for in `folder` first. Without `scoring`, `score` may not work."""
    if settings.reward is not None:
        return RewardFunction(settings, folder.absolute(), scoring)
    if ":" in settings.task:
        return TaskClass(settings, folder.absolute(), scoring)
    if settings.task == "math":
        return Maths(settings)
    if settings.task == "code":
        return Coding(settings)
    for name in ("data", "data_config", "data_split"):
        if getattr(settings, name) is not None:
            raise SettingError(
                name, "needs the task math or code, or a reward: arithmetic makes its own data"
            )
    return Arithmetic(settings.validation_size)
