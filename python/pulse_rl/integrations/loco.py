"""Makes a transformers `Trainer`, and so TRL's trainers, one site of a LoCo run."""

import logging
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch.distributed.fsdp import FullyShardedDataParallel
from transformers import TrainerCallback

from pulse_rl._errors import CancelledError, InvalidArgumentError, UnsupportedError
from pulse_rl._loco.loco import LoCo
from pulse_rl._options import Trust
from pulse_rl._records import PathLike
from pulse_rl.integrations.transformers import PulseCallback, _calling_handler

__all__ = ["LoCoCallback"]

_logger = logging.getLogger("pulse_rl")
_DEFAULT_SEED = 42  # Of TrainingArguments.


class LoCoCallback(TrainerCallback):  # type: ignore[misc]
    """The whole job, with DDP or FSDP2 among its ranks, meets the other sites in `store`.

    A round ends at each multiple of `sync_every` steps. An evaluation or a checkpoint that falls
    due between two waits for the next, so that it is of the shared weights. The last step flushes.
    Checkpoints gain LoCo's state. Other options are those of `pulse_rl.LoCo`.

    Attributes:
        loco: The `pulse_rl.LoCo`, once training has begun.
    """

    def __init__(
        self, store: PathLike, *, key: PathLike, trust: Trust, sync_every: int = 8, **options: Any
    ) -> None:
        self._options = {"store": store, "key": key, "trust": trust, **options}
        self._sync_every = sync_every
        self._block = ExitStack()
        self._is_training = self._has_flushed = False
        self._waiting: set[str] = set()  # The fields of TrainerControl that have been put off.
        self.loco: LoCo | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **trainer: Any) -> None:
        self.close()
        model = trainer["model"]
        if args.deepspeed or any(isinstance(m, FullyShardedDataParallel) for m in model.modules()):
            raise UnsupportedError("a LoCo site can use DDP or FSDP2, but not DeepSpeed or FSDP1")
        self._check_publishers()
        if args.seed == _DEFAULT_SEED and args.data_seed is None:
            _logger.warning(
                "this site has the default seed; unless its data is its own, it will repeat the "
                "other sites' steps, so give each site a `seed`"
            )
        self.loco = LoCo(model, trainer["optimizer"], sync_every=self._sync_every, **self._options)
        if state.global_step and (file := _state_file(args, state)).exists():
            self.loco.load_state_dict(torch.load(file, map_location="cpu", weights_only=True))
        self._block.enter_context(self.loco)
        self._is_training = True

    def on_step_end(self, args: Any, state: Any, control: Any, **trainer: Any) -> None:
        if self.loco is None or not self._is_training:
            raise InvalidArgumentError("add the callback before training begins")
        # A skipped step, or a run that was resumed after its flush, would shift the rounds.
        if state.global_step % self._sync_every == 0 and self.loco.local_steps:
            self.loco.sync()
        self._settle(state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **trainer: Any) -> None:
        self._settle(state, control)

    def on_save(self, args: Any, state: Any, control: Any, **trainer: Any) -> None:
        if self.loco is not None and self._is_training:
            file = _state_file(args, state)
            file.parent.mkdir(parents=True, exist_ok=True)
            partial = file.with_suffix(".partial.pt")
            torch.save(self.loco.state_dict(), partial)
            partial.replace(file)

    def on_train_end(self, args: Any, state: Any, control: Any, **trainer: Any) -> None:
        # The model may now be an earlier checkpoint, which a flush would send as a move.
        if args.load_best_model_at_end and not self._has_flushed:
            self.close()
        self._is_training = False
        self._block.close()

    def close(self) -> None:
        """Leaves the run without a flush. Needed only if `train` raised and the process goes on."""
        self._is_training = self._has_flushed = False
        self._waiting.clear()
        self._block.__exit__(CancelledError, CancelledError("training was cut short"), None)

    def _settle(self, state: Any, control: Any) -> None:
        if self.loco is None or not self._is_training:
            return
        if control.should_training_stop or state.global_step >= state.max_steps:
            self.loco.flush()
            self._has_flushed = True
        for field in ("should_evaluate", "should_save"):
            if getattr(control, field):
                self._waiting.add(field)
            setattr(control, field, field in self._waiting and not self.loco.local_steps)
        if not self.loco.local_steps:
            self._waiting.clear()

    def _check_publishers(self) -> None:
        callbacks = getattr(_calling_handler(), "callbacks", [self])
        for place, other in enumerate(callbacks):
            if isinstance(other, PulseCallback) and (
                place < callbacks.index(self) or other._every % self._sync_every
            ):
                raise InvalidArgumentError(
                    "PulseCallback would publish weights that only this site has; list it after "
                    f"LoCoCallback, with every={self._sync_every} or a multiple of that"
                )


def _state_file(args: Any, state: Any) -> Path:
    """`pulse publish` leaves out a file whose name starts as this one's does."""
    folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
    return folder / f"optimizer-loco-{args.process_index}.pt"
