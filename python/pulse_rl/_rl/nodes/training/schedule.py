"""Decides when the next window opens. Its clock only sets the pace: no rollout is judged by it."""

from collections.abc import Mapping

from pulse_rl._rl.nodes.layout import Slot
from pulse_rl._rl.nodes.settings import WindowSettings
from pulse_rl._rl.nodes.windows import Window

_LEAST_STUCK_SECONDS = 60.0


class Schedule:
    def __init__(self, settings: WindowSettings) -> None:
        self._settings = settings
        self._absent: dict[str, int] = {}  # Each with the window in which it was given up on.
        self._stuck_after = max(settings.patience, settings.min_seconds, _LEAST_STUCK_SECONDS)

    def due_after_steps(self, window: Window, seconds: float, step: int) -> bool:
        return step - window.step >= self._settings.steps and seconds >= self._settings.min_seconds

    def due_for_more_rollouts(
        self, window: Window, seconds: float, judged: Mapping[Slot, bool]
    ) -> bool:
        """For a trainer with too few to step: whether this window has given what it will.

        `judged` says of each upload whether it was accepted. A window with no verdict stays the
        newest, until it `is_stuck`.
        """
        for slot in judged:
            if slot.window >= self._absent.get(slot.worker, slot.window + 1):
                del self._absent[slot.worker]
        silent = {slot.worker for slot in window.slots() if slot not in judged}
        if len(silent) == len(window.workers) or seconds < self._settings.min_seconds:
            return False
        if seconds >= self._settings.patience:
            self._absent = {worker: self._absent.get(worker, window.number) for worker in silent}
            return True
        # Junk is quick to make. If it could end windows, they would close on every honest worker.
        any_accepted = any(map(judged.get, window.slots()))
        return not silent or (any_accepted and silent <= self._absent.keys())

    def is_stuck(self, window: Window, seconds: float) -> bool:
        """For a window with no verdict, whose weights or uploads may be damaged.

        The workers may only be slow, or away, so each yes doubles the wait for the next.
        """
        if not window.workers or seconds < self._stuck_after:
            return False
        self._stuck_after *= 2
        return True
