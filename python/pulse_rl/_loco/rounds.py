"""One rank's part in a run, whichever way its messages travel."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import asdict
from typing import Any, NamedTuple

import torch

from pulse_rl import _core
from pulse_rl._errors import CorruptError, WrongBaseError
from pulse_rl._loco import agreement, state
from pulse_rl._loco.buffers import Buffers
from pulse_rl._loco.parameters import Parameters
from pulse_rl._loco.peers import Peers
from pulse_rl._loco.settings import Settings
from pulse_rl._records import LoCoRound


class Trainer(NamedTuple):
    model: torch.nn.Module
    optimizer: torch.optim.Optimizer
    threads: int
    state_on_gpu: bool | None


class Rounds(ABC):
    """Whatever can fail on one rank alone runs inside `peers.together`.

    Theta is the FP32 weights that all replicas share, as the last round left them.
    """

    # A subclass sets these, inside `peers.together`.
    settings: Settings
    _parameters: Parameters
    _buffers: Buffers

    def __init__(self, peers: Peers, threads: int) -> None:
        self._peers = peers
        self._threads = threads
        self.done = 0
        self.local_steps = 0
        self.last_round: LoCoRound | None = None
        self._has_stepped_since_flush = False
        self._has_theta = False
        self._is_half_written = False
        # The model's checksums. They are kept from a load, or a block's start or end, to a step.
        self._expected_weights: Mapping[str, str] | None = None

    @property
    @abstractmethod
    def replicas(self) -> int: ...

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def sync(self) -> None: ...

    @abstractmethod
    def flush(self) -> None: ...

    @abstractmethod
    def _after_step(self) -> None: ...

    @abstractmethod
    def _own_fields(self) -> dict[str, Any]:
        """The format, the place, and whatever else a saved state has under this transport."""

    @abstractmethod
    def load_state_dict(self, saved: Mapping[str, Any]) -> None: ...

    def finish_uploads(self) -> None:
        """Before `disconnect`, if all went well."""
        return

    def disconnect(self) -> None:
        self._peers.disconnect()

    def remember_weights(self) -> None:
        # Whatever ended the block may have left the device unreadable.
        with suppress(Exception):
            self._expected_weights = self._expected_weights or self._parameters.checksums()

    def release_weights(self) -> None:
        """Before a step: refuses changes that no step made, which a round would multiply."""
        self._check_weights()
        self._expected_weights = None

    def count_step(self) -> None:
        self.local_steps += 1
        self._has_stepped_since_flush = True
        self._after_step()

    def state_dict(self) -> dict[str, Any]:
        self._update_theta()
        buffers = self._buffers.tensors()
        return {
            "kind": state.KIND,
            **self._own_fields(),
            "settings": asdict(self.settings),
            "rounds": self.done,
            "local_steps": self.local_steps,
            "weights": dict(self._expected_weights or self._parameters.checksums()),
            "digests": {name: self._digest(tensors) for name, tensors in buffers.items()},
            **buffers,
        }

    def _load_buffers(self, saved: Mapping[str, Any]) -> None:
        buffers, gpus = self._buffers.tensors(), self._parameters.gpus
        state.check_buffers(saved, asdict(self.settings), buffers["theta"], gpus, self._threads)
        self._is_half_written = True
        with torch.no_grad():
            for buffer, tensors in buffers.items():
                for name, tensor in tensors.items():
                    tensor.copy_(saved[buffer][name])
        self._is_half_written = False

    def _load_progress(self, saved: Mapping[str, Any]) -> None:
        self.done, self.local_steps = saved["rounds"], saved["local_steps"]
        self._expected_weights = dict(saved["weights"])
        self._has_theta = self._has_stepped_since_flush = True
        self.last_round = None

    def _weights(self) -> AbstractContextManager[_core.Model]:
        return self._parameters.bound(self._buffers.on_gpu)

    @contextmanager
    def _writing_weights(self) -> Iterator[_core.Model]:
        with self._weights() as weights:
            self._expected_weights = None
            try:
                yield weights
            finally:
                self._parameters.mark_written()

    def _weight_count(self) -> int:
        return sum(math.prod(info.shape) for info in self._parameters.infos)

    def _digest(self, tensors: state.Tensors) -> str:
        return state.digest_of(tensors, self._parameters.gpus, self._threads)

    def _check_weights(self) -> None:
        if self._expected_weights is None:
            return
        found = self._parameters.checksums()
        for name, _, _ in agreement.differences(self._expected_weights, found):
            raise WrongBaseError(
                f"{name!r} is not as LoCo last saw it; before the block, restore the weights and "
                "the LoCo state that this rank saved at one step, or else make a new LoCo"
            )

    def _update_theta(self) -> None:
        """Until the run starts or a state is loaded, theta is a copy of the model as it now is."""
        self._check_not_half_written()
        if not self._has_theta:
            self._parameters.copy_into(self._buffers.tensors()["theta"])

    def _check_not_half_written(self) -> None:
        if self._is_half_written:
            raise CorruptError(
                "a round failed after it had begun to change the weights; restore the model and "
                "LoCo from the last checkpoint"
            )
