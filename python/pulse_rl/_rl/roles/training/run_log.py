"""The trainer's log, which has the form of `pulse-rl train`'s, so `pulse-rl report` draws it."""

from dataclasses import asdict

from pulse_rl._rl.roles.config import Config
from pulse_rl._rl.roles.events import Event
from pulse_rl._rl.roles.windows import Rules, Window
from pulse_rl._rl.train.log import Log


class RunLog:
    """A step has a line of its own, and may have others for its windows and for pass@1."""

    def __init__(self, config: Config, rules: Rules, step: int) -> None:
        settings = {}
        for name, value in asdict(config.settings).items():
            table = value if isinstance(value, dict) else {"": value}
            settings.update({f"{name}.{key}".rstrip("."): one for key, one in table.items()})
        header = {
            "model": config.settings.model.name,
            "replicas": 1,
            "task_sha256": rules.task_sha256,
            "settings": settings,
        }
        self._log = Log(config.trainer_state / "log.jsonl")
        self._log.restart(header, step)

    def add_step(self, step: int, figures: Event, seconds: float) -> None:
        self._log.append({"step": step, **figures, "seconds": seconds})

    def add_pass_at_1(self, step: int, share: float) -> None:
        self._log.append({"step": step, "pass_at_1": share})

    def add_window(self, window: Window, weight_bytes: int, before: Event | None) -> None:
        """`before` is the event of the window that this one follows."""
        line: Event = {
            "step": window.step,
            "window": window.number,
            "version": window.version,
            "digest": window.digest,
            "suspended": len(window.suspended),
        }
        if window.step and weight_bytes:
            line["patch_bytes"] = weight_bytes
        if before and (judged := before["accepted"] + before["rejected"]):
            line["rejected_share"] = before["rejected"] / judged
        if before and before["staleness"] is not None:
            line["staleness"] = before["staleness"]
        self._log.append(line)
