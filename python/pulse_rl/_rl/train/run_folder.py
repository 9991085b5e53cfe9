"""The `--output` folder: whether it holds a run, and whether this command continues it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pulse_rl._errors import InvalidArgumentError
from pulse_rl._rl.files import lock_folder
from pulse_rl._rl.settings import SettingError
from pulse_rl._rl.tasks import Task
from pulse_rl._rl.tasks.user_code import located
from pulse_rl._rl.train.flags import spell
from pulse_rl._rl.train.log import Line, Log
from pulse_rl._rl.train.replicas import Replicas
from pulse_rl._rl.train.settings import CHANGEABLE, TrainSettings

_LOG_FILE = "log.jsonl"


class RunFolder:
    def __init__(self, path: Path, replicas: Replicas) -> None:
        self.path = path
        self.log = Log(path / _LOG_FILE)
        self._replicas = replicas
        has_checkpoints = any(path.glob("checkpoint-*"))
        if has_checkpoints and self.log.header is None:
            raise InvalidArgumentError(
                f"{path} holds checkpoints but no {_LOG_FILE}, so it is not a run that can be "
                "resumed; give --output a new folder, and --model the checkpoint to start from"
            )
        self.started = has_checkpoints or self.log.last_step > 0
        self._earlier = self.log.header if self.started else None
        if self._earlier is not None and not has_checkpoints:
            earlier = TrainSettings.from_values(self._earlier["settings"])
            first_save = earlier.run.save_every
            if replicas.count > 1 or earlier.site.store is not None:
                first_save += -first_save % earlier.loco.sync_every
            if self.log.last_step > (first_save or earlier.run.steps - 1):
                raise InvalidArgumentError(
                    f"the run in {path} reached step {self.log.last_step}, but has no checkpoint "
                    "to go on from; give --output a new folder"
                )

    def settings(self, given: Mapping[str, Any]) -> TrainSettings:
        """The run's own settings fill in the flags that were not given."""
        given = {name: _absolute(name, value) for name, value in given.items()}
        if self._earlier is None:
            return TrainSettings.from_values(given)
        if self._earlier.get("replicas") != self._replicas.count:
            raise InvalidArgumentError(
                f"the run in {self.path} has {self._earlier.get('replicas')} replicas, "
                f"not {self._replicas.count}"
            )
        # A resumed run uses the sandbox unless the flag is given again.
        saved = self._earlier["settings"] | {"unsafe_no_sandbox": False}
        if "store" in given and saved.get("store") is None:
            raise SettingError(
                "store",
                f"was not given to the run in {self.path}. For a new run, give --output a new "
                "folder; --model may name a checkpoint",
            )
        for name, value in given.items():
            if name not in CHANGEABLE and name in saved and spell(value) != spell(saved[name]):
                raise SettingError(
                    name,
                    f"is {spell(value)}, but the run in {self.path} has {spell(saved[name])}. For "
                    "a new run, give --output a new folder; --model may name a checkpoint",
                )
        return TrainSettings.from_values(saved | given)

    def header(self, settings: TrainSettings, task: Task) -> Line:
        """Raises if the problems are not those that the run started with."""
        task_sha256 = task.sha256()
        if self._earlier is not None and self._earlier.get("task_sha256") != task_sha256:
            raise InvalidArgumentError(
                f"the problems are not those that the run in {self.path} started with; restore "
                "them, or give --output a new folder"
            )
        return {
            "model": settings.run.model,
            "replicas": self._replicas.count,
            "task_sha256": task_sha256,
            "settings": settings.values(),
        }


@contextmanager
def claim_run_folder(out: Path, replicas: Replicas) -> Iterator[RunFolder]:
    """Each replica has a folder of its own, so `out` may be shared or not."""
    if out.exists() and not out.is_dir():
        raise InvalidArgumentError(f"--output: {out} is not a folder")
    if replicas.count == 1 and any(out.glob(f"rank-*/{_LOG_FILE}")):
        raise InvalidArgumentError(f"the run in {out} has several replicas; start it by torchrun")
    if replicas.count > 1 and (out / _LOG_FILE).exists():
        raise InvalidArgumentError(f"the run in {out} has one replica, not {replicas.count}")
    path = out if replicas.count == 1 else out / f"rank-{replicas.rank}"
    with lock_folder(path, "another process is training"):
        yield RunFolder(path, replicas)


def _absolute(name: str, value: Any) -> Any:
    """A path must name the same place when the run is resumed from another folder."""
    if name in ("reward", "task"):
        return located(value, Path())
    if name in ("model", "data"):
        is_path = Path(value).exists()  # Or else it is a name on the hub.
    else:
        is_path = name in ("publish", "key", "store", "trust") and "://" not in value
    # The link of a pipe such as /dev/stdin leads to no path.
    return str(Path(value).resolve()) if is_path and value and not Path(value).is_fifo() else value
