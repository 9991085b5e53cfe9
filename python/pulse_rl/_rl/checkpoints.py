"""A run's checkpoints: folders that `from_pretrained` loads, each whole or absent."""

import re
import shutil
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from safetensors import SafetensorError

from pulse_rl import _core
from pulse_rl._errors import CorruptError, InvalidArgumentError, UnsupportedError, first_line
from pulse_rl._rl.learner import Learner, Snapshot
from pulse_rl._rl.policy import Policy
from pulse_rl._rl.settings import SettingError

_FORMAT = 1
# `pulse publish` and `pulse analyze` know to leave out a file of this name.
_STATE_FILE = "optimizer.pt"
_UNREADABLE = (
    OSError,
    RuntimeError,
    EOFError,
    UnpicklingError,
    SafetensorError,
    InvalidArgumentError,
)
_NAME = re.compile(r"checkpoint-(0|[1-9][0-9]*)")


class Checkpoints:
    """The `checkpoint-N` folders of one folder, which one process writes at a time."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def steps(self) -> list[int]:
        names = (_NAME.fullmatch(path.name) for path in self._folder.glob("checkpoint-*"))
        return sorted(int(name[1]) for name in names if name)

    def save(self, step: int, learner: Learner, extra: dict[str, Any]) -> None:
        """`extra` holds tensors and plain values, and comes back from `load`."""
        self.write(step, learner.policy, learner.snapshot(), extra)

    def load(self, step: int, learner: Learner) -> dict[str, Any]:
        snapshot, extra = self.read(step, learner.policy)
        learner.restore(snapshot)
        return extra

    def write(self, step: int, policy: Policy, snapshot: Snapshot, extra: dict[str, Any]) -> None:
        _core.make_folders(self._folder)
        partial = self._empty_scratch()
        state = {"format": _FORMAT, "optimizer": snapshot.optimizer, "extra": extra}
        try:
            policy.save_weights(snapshot.weights, partial)
            policy.tokenizer.save_pretrained(partial)
            for name, contents in policy.processor_files.items():
                (partial / name).write_bytes(contents)
            torch.save(state, partial / _STATE_FILE)
            _core.sync_tree(partial)
        except (OSError, RuntimeError, SafetensorError) as error:
            shutil.rmtree(partial, ignore_errors=True)
            raise OSError(f"cannot write {self._path(step)}; is the disk full? {error}") from error
        _core.move_entry(partial, self._path(step))

    def read(self, step: int, policy: Policy) -> tuple[Snapshot, dict[str, Any]]:
        folder = self._path(step)
        try:
            state = torch.load(folder / _STATE_FILE, map_location="cpu", weights_only=True)
            if (found := state.get("format")) != _FORMAT:
                raise UnsupportedError(f"{folder} has format {found}; upgrade pulse-rl")
            weights = policy.read_weights(folder)
        except SettingError:
            raise
        except _UNREADABLE as error:
            raise CorruptError(
                f"cannot read the checkpoint ({first_line(error)}); move {folder} away to resume "
                "from an earlier step"
            ) from error
        return Snapshot(weights, state["optimizer"]), dict(state["extra"])

    def keep_newest(self, count: int) -> None:
        """0 keeps them all."""
        for step in self.steps()[:-count]:
            self._remove(step)

    def set_aside(self, step: int) -> Path:
        aside = self._folder / f"set-aside-{step}"
        shutil.rmtree(aside, ignore_errors=True)
        _core.move_entry(self._path(step), aside)
        return aside

    def _remove(self, step: int) -> None:
        # A half-deleted folder must not keep a checkpoint's name.
        scratch = self._empty_scratch()
        _core.move_entry(self._path(step), scratch)
        shutil.rmtree(scratch)

    def _path(self, step: int) -> Path:
        return self._folder / f"checkpoint-{step}"

    def _empty_scratch(self) -> Path:
        scratch = self._folder / ".checkpoint.partial"
        shutil.rmtree(scratch, ignore_errors=True)
        return scratch
