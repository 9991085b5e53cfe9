"""Decides when the next window opens. Its clock only sets the pace: no rollout is judged by it."""

from collections.abc import Collection

from pulse_rl.rl.nodes.layout import Slot
from pulse_rl.rl.nodes.settings import WindowSettings
from pulse_rl.rl.nodes.windows import Window


class Schedule:
    def __init__(self, settings: WindowSettings) -> None:
        self._settings = settings
        self._absent: dict[str, int] = {}  # Each with the window in which it was given up on.

    def due_after_steps(self, window: Window, seconds: float, step: int) -> bool:
        return step - window.step >= self._settings.steps and seconds >= self._settings.min_seconds

    def due_for_more_rollouts(
        self, window: Window, seconds: float, answered: Collection[Slot]
    ) -> bool:
        """For a trainer with too few to step: whether this window has given what it will.

        One that nobody has answered stays the newest, however slow the workers or validators are.
        """
        for slot in answered:
            if slot.window >= self._absent.get(slot.worker, slot.window + 1):
                del self._absent[slot.worker]
        silent = {slot.worker for slot in window.slots() if slot not in answered}
        if len(silent) == len(window.workers) or seconds < self._settings.min_seconds:
            return False
        if seconds >= self._settings.patience:
            self._absent = {worker: self._absent.get(worker, window.number) for worker in silent}
        return silent <= self._absent.keys()
