"""One rank's part in a run: its start, its rounds and its state."""

import hashlib
import logging
import math
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import numpy as np
import torch

from pulse_rl._arrays.array import HostBytes
from pulse_rl._errors import CorruptError, WrongBaseError
from pulse_rl._loco import agreement, state
from pulse_rl._loco.parameters import Parameters
from pulse_rl._loco.settings import Settings, new_replica
from pulse_rl._loco.team import Team
from pulse_rl._records import LoCoRound


class Rounds:
    """Whatever can fail on one rank alone runs inside `team.together`."""

    def __init__(
        self, team: Team, prepare: Callable[[], tuple[Settings, Parameters]], threads: int
    ) -> None:
        def setup() -> dict[str, Any]:
            self.settings, self._parameters = prepare()
            self._parameters.refuse_ddp_over(team.peer_world_ranks)
            infos = self._parameters.infos
            self._replica = new_replica(infos, self.settings, team.replica, team.replicas, threads)
            return {"settings": asdict(self.settings), "model": self._parameters.describe()}

        self.team = team
        self.done = 0
        self.local_steps = 0
        self._threads = threads
        self._has_theta = False
        self._is_torn = False
        self._has_compared_moves = False
        # The model's checksums, from a load or the edge of a block until the next step.
        self._expected_weights: Mapping[str, str] | None = None
        team.find_peers()
        team.together("making LoCo", setup, agreement.same_setup)
        self._windows = self._replica.windows()

    def start(self) -> None:
        self.team.together("entering LoCo", self._starting_point, agreement.same_start)
        self._has_theta = True
        self._expected_weights = self._expected_weights or self._parameters.checksums()

    def stop(self) -> None:
        # Whatever ended the block may have left the device unreadable.
        with suppress(Exception):
            self._expected_weights = self._expected_weights or self._parameters.checksums()

    def release_weights(self) -> None:
        """Before a step. A change that no step made would count as a move, and be multiplied."""
        self._check_weights()
        self._expected_weights = None

    def run(self) -> LoCoRound | None:
        """None if no rank has taken a step since the last round."""
        began, (sent_before, received_before) = time.perf_counter(), self.team.traffic
        number = self.done + 1
        call = f"round {number}"
        if not self._has_anyone_stepped(call):
            return None
        parts, entries = self.team.together(call, lambda: self._encode(number))
        messages = list(zip(*self.team.exchange(parts), strict=True))
        self.team.together(call, lambda: self._check(number, messages))

        self._is_torn = True
        end = self.team.together(call, lambda: self._apply(number, messages), agreement.same_end)
        self._is_torn = False
        self.done, self.local_steps, self._expected_weights = number, 0, None

        weights = sum(math.prod(info.shape) for info in self._parameters.infos)
        sent, received = self.team.traffic
        return LoCoRound(
            round=number,
            share_sent=entries / max(weights, 1),
            message_bytes=sum(map(len, parts)),
            dense_bytes=4 * weights,
            sent_bytes=sent - sent_before,
            received_bytes=received - received_before,
            seconds=time.perf_counter() - began,
            digest=end["digest"],
        )

    def state_dict(self) -> dict[str, Any]:
        self._settle_theta()
        buffers = self._buffers()
        return {
            "kind": state.KIND,
            "format": state.FORMAT,
            "place": self._place(),
            "settings": asdict(self.settings),
            "rounds": self.done,
            "local_steps": self.local_steps,
            "weights": dict(self._expected_weights or self._parameters.checksums()),
            "digests": {name: state.digest_of(b, self._threads) for name, b in buffers.items()},
            **buffers,
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        buffers = self._buffers()
        settings = asdict(self.settings)
        state.check_state(saved, self._place(), settings, buffers["theta"], self._threads)
        self._is_torn = True
        with torch.no_grad():
            for buffer, tensors in buffers.items():
                for name, tensor in tensors.items():
                    tensor.copy_(saved[buffer][name])
        self.done, self.local_steps = saved["rounds"], saved["local_steps"]
        self._expected_weights = dict(saved["weights"])
        self._has_theta = True
        self._is_torn = False

    def _starting_point(self) -> dict[str, Any]:
        self._settle_theta()
        self._check_weights()
        buffers = self._buffers()
        theta = {n: state.digest_of({n: t}, self._threads) for n, t in buffers["theta"].items()}
        return {
            "shard": self.team.shard,
            "rounds": self.done,
            "weights": {**theta, **self._parameters.frozen_checksums()},
            "momentum": state.digest_of(buffers["momentum"], self._threads),
        }

    def _has_anyone_stepped(self, call: str) -> bool:
        def own_note() -> dict[str, Any]:
            self._check_weights()
            weights = (
                None if self._has_compared_moves else _fingerprint(self._parameters.checksums())
            )
            return {"steps": self.local_steps, "shard": self.team.shard, "weights": weights}

        notes: dict[int, Any] = {}
        self.team.together(call, own_note, notes.update)
        if not any(note["steps"] for note in notes.values()):
            return False
        if not self._has_compared_moves and self.team.replicas > 1 and agreement.moved_alike(notes):
            logging.getLogger("pulse_rl").warning(
                "LoCo's replicas took identical steps: either they see the same data, or DDP "
                "still sends every gradient between them"
            )
        self._has_compared_moves = True
        return True

    def _check_weights(self) -> None:
        if self._expected_weights is None:
            return
        found = self._parameters.checksums()
        for name, _, _ in agreement.differences(self._expected_weights, found):
            raise WrongBaseError(
                f"{name!r} is not as LoCo last saw it; before the block, restore the weights and "
                "the LoCo state that this rank saved at one step, or else make a new LoCo"
            )

    def _settle_theta(self) -> None:
        """Until the run starts, theta follows the model."""
        self._check_whole()
        if not self._has_theta:
            self._parameters.check_unchanged()
            tensors = range(len(self._parameters.infos))
            self._parameters.read_as_f32(
                [self._replica.state(t)[0].view(np.uint8) for t in tensors]
            )

    def _encode(self, number: int) -> tuple[list[HostBytes], int]:
        self._check_whole()
        arrays = self._parameters.check_unchanged()
        parts, entries = [], 0
        for window, slices in enumerate(self._windows):
            with self._parameters.window(arrays, slices) as weights:
                part, count = self._replica.encode(number, window, weights)
            parts.append(part)
            entries += count
        return parts, entries

    def _check(self, number: int, messages: list[tuple[HostBytes, ...]]) -> None:
        for window, of_window in enumerate(messages):
            self._replica.check(number, window, of_window)

    def _apply(self, number: int, messages: list[tuple[HostBytes, ...]]) -> dict[str, Any]:
        arrays = self._parameters.check_unchanged()
        for window, slices in enumerate(self._windows):
            with self._parameters.window(arrays, slices, writing=True) as weights:
                self._replica.apply(number, window, messages[window], weights)
        self._parameters.mark_written()
        return {"shard": self.team.shard, "digest": self._replica.digest()}

    def _check_whole(self) -> None:
        if self._is_torn:
            raise CorruptError(
                "a round failed after it had begun to change the weights; restore the model and "
                "LoCo from the last checkpoint"
            )

    def _buffers(self) -> dict[str, state.Tensors]:
        return state.buffers_of(self._replica, self._parameters.infos)

    def _place(self) -> str:
        shard = f", shard {self.team.shard}" if self.team.shard else ""
        return f"replica {self.team.replica} of {self.team.replicas}{shard}"


def _fingerprint(checksums: Mapping[str, str]) -> str:
    return hashlib.sha256("".join(checksums.values()).encode()).hexdigest()[:16]
