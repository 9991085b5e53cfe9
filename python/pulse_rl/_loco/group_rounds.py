"""Rounds among the ranks of a process group, each of which receives every message."""

import logging
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np

from pulse_rl import _core
from pulse_rl._arrays.array import HostBytes
from pulse_rl._loco import agreement, state
from pulse_rl._loco.buffers import Buffers
from pulse_rl._loco.parameters import Parameters
from pulse_rl._loco.peers import Peers
from pulse_rl._loco.rounds import Rounds, Trainer
from pulse_rl._loco.settings import Settings
from pulse_rl._records import LoCoRound

_log = logging.getLogger("pulse_rl")
_NOTHING = np.zeros(1, np.uint8)  # A link carries no empty part.


class Encoded(NamedTuple):
    parts: list[HostBytes]
    entries: int = 0
    move: float = 0.0  # Its Euclidean norm.
    divergence: str = ""


class GroupRounds(Rounds):
    def __init__(self, peers: Peers, trainer: Trainer, choose: Callable[[], Settings]) -> None:
        def setup() -> dict[str, Any]:
            self.settings = choose()
            self._parameters = Parameters(trainer.model, trainer.optimizer, trainer.threads)
            self._parameters.refuse_ddp_over(peers.world_ranks)
            place = peers.replica, peers.replicas
            self._buffers = Buffers(
                self._parameters, self.settings, place, trainer.threads, trainer.state_on_gpu
            )
            return {"settings": asdict(self.settings), "model": self._parameters.describe()}

        super().__init__(peers, trainer.threads)
        self._usual_move = 0.0
        # The model's fingerprint at the start, until the replicas are seen to move apart from it.
        self._unmoved: str | None = None
        peers.find()
        peers.together("making LoCo", setup, agreement.same_setup)
        self._segments = range(self._buffers.native.segments())
        if peers.replicas == 1:
            _log.warning("LoCo has only one replica, so there is nothing to average with")

    @property
    def replicas(self) -> int:
        return self._peers.replicas

    def start(self) -> None:
        self._share_with_new_replicas()
        self._peers.together("entering LoCo", self._starting_point, agreement.same_start)
        self._has_theta = True
        self._expected_weights = self._expected_weights or self._parameters.checksums()
        if self.done == 0 and self.replicas > 1:
            self._unmoved = state.fingerprint(self._expected_weights)

    def sync(self) -> None:
        # A rank that has skipped fewer steps may be in a round of its own before it gets here.
        while self.run():
            pass

    def flush(self) -> None:
        self.sync()
        stepped = self._peers.gather("flush", lambda: self._has_stepped_since_flush)
        if any(stepped.values()) and self.settings.mode in ("tuned", "paper"):
            self._exchange(flush=True)
        self._has_stepped_since_flush = False

    def run(self) -> bool:
        """False if no rank has taken a step since the last round."""
        began = time.perf_counter(), self._peers.traffic
        if not self._has_anyone_stepped():
            return False
        self._exchange(flush=False, began=began)
        return True

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        state.check_fields(saved)
        state.check_place(saved, self._own_fields()["place"])
        self._load_buffers(saved)
        self._load_progress(saved)

    def _own_fields(self) -> dict[str, Any]:
        shard = f", shard {self._peers.shard}" if self._peers.shard else ""
        place = f"replica {self._peers.replica} of {self._peers.replicas}{shard}"
        return {"format": state.GROUP_FORMAT, "place": place}

    def _after_step(self) -> None:
        if self.local_steps >= self.settings.sync_every:
            self.run()

    def _of_peers(self, notes: Mapping[int, Any]) -> dict[int, Any]:
        return {rank: note for rank, note in notes.items() if rank in self._peers.world_ranks}

    def _share_with_new_replicas(self) -> None:
        """A replica that has no state, as after a lost disk, takes theta from one that has."""
        call, native = "entering LoCo", self._buffers.native
        own = [self.done, self.local_steps] if self._has_theta else None
        everyone = self._peers.gather(call, lambda: own)
        if not any(note and any(note) for note in everyone.values()) or all(everyone.values()):
            return
        notes = list(self._of_peers(everyone).values())
        donor = next((replica for replica, note in enumerate(notes) if note), None)
        for segment in self._segments if donor is not None and not all(notes) else ():
            part = native.pack(segment) if donor == self._peers.replica else _NOTHING
            received = self._peers.exchange([part])
            if own is None and donor is not None:
                native.unpack(segment, received[donor][0])
        if own is None and donor is not None:
            with self._writing_weights() as weights:
                native.restart(weights)
            self.done, self.local_steps = notes[donor]
            self._has_theta = True
            _log.warning(
                "this replica has no LoCo state, and starts from the others' round %d", self.done
            )

    def _starting_point(self) -> dict[str, Any]:
        self._update_theta()
        self._check_weights()
        buffers = self._buffers.tensors()
        theta = {name: self._digest({name: one}) for name, one in buffers["theta"].items()}
        return {
            "shard": self._peers.shard,
            "rounds": self.done,
            "weights": {**theta, **self._parameters.frozen_checksums()},
            "momentum": self._digest(buffers["momentum"]),
        }

    def _has_anyone_stepped(self) -> bool:
        def own_note() -> dict[str, Any]:
            self._check_weights()
            weights = self._unmoved and state.fingerprint(self._parameters.checksums())
            moved = None if weights == self._unmoved else weights
            return {"steps": self.local_steps, "shard": self._peers.shard, "weights": moved}

        def check(found: dict[int, Any]) -> None:
            notes.update(found)
            if any(note["steps"] for note in found.values()):
                agreement.refuse_identical_moves(found)

        notes: dict[int, Any] = {}
        self._peers.together(f"round {self.done + 1}", own_note, check)
        if any(note["weights"] for note in notes.values()):
            self._unmoved = None
        return any(note["steps"] for note in notes.values())

    def _exchange(self, flush: bool, began: tuple[float, tuple[int, int]] | None = None) -> None:
        start, (sent_before, received_before) = began or (time.perf_counter(), self._peers.traffic)
        number = self.done + 1
        call = f"round {number}"
        own, left_out = self._encode_together(call, number, flush)
        received = self._peers.exchange(own.parts)
        messages = [
            [part[:0] if out else part for part, out in zip(parts, left_out, strict=True)]
            for parts in zip(*received, strict=True)
        ]
        is_out = left_out[self._peers.replica]
        self._peers.together(call, lambda: self._check(number, messages, flush))

        self._is_half_written = True
        end = self._peers.together(
            call, lambda: self._apply(number, messages, flush, is_out), agreement.same_end
        )
        self._is_half_written = False
        self.done, self.local_steps = number, 0

        sent, received_bytes = self._peers.traffic
        self.last_round = LoCoRound(
            round=number,
            share_sent=own.entries / max(self._weight_count(), 1),
            message_bytes=sum(map(len, own.parts)),
            dense_bytes=4 * self._weight_count(),
            sent_bytes=sent - sent_before,
            received_bytes=received_bytes - received_before,
            seconds=time.perf_counter() - start,
            digest=end["digest"],
            replicas=left_out.count(False),
            merged=not is_out,
        )

    def _encode_together(self, call: str, number: int, flush: bool) -> tuple[Encoded, list[bool]]:
        """This replica's message, and for each replica whether it is left out."""
        own = Encoded([])
        notes: dict[int, Any] = {}

        def encode() -> dict[str, Any]:
            nonlocal own
            own = self._encode(number, flush)
            return {"shard": self._peers.shard, "move": own.move, "divergence": own.divergence}

        def check(found: dict[int, Any]) -> None:
            agreement.refuse_divergence_of_all(found)
            notes.update(self._of_peers(found))

        self._peers.together(call, encode, check)
        moves = [note["move"] for note in notes.values()]
        most, self._usual_move = _core.limit_loco_moves(
            moves, self._usual_move, self._weight_count()
        )
        if all(note["divergence"] or note["move"] > most for note in notes.values()):
            most = math.inf  # They agree, as after a rise in the learning rate.
        left_out = []
        for rank, note in notes.items():
            reason = note["divergence"]
            if note["move"] > most:
                reason = f"it moved by {note['move']:.3g}, and the limit was {most:.3g}"
            if reason:
                text = "LoCo's %s left out rank %d, which starts again from the shared weights: %s"
                _log.warning(text, call, rank, reason)
            left_out.append(bool(reason))
        return own, left_out

    def _encode(self, number: int, flush: bool) -> Encoded:
        self._check_not_half_written()
        parts, entries, squares = [], 0, 0.0
        with self._weights() as weights:
            for segment in self._segments:
                part, count, more, divergence = self._buffers.native.encode(
                    number, segment, weights, flush
                )
                if divergence:
                    return Encoded([_NOTHING] * len(self._segments), divergence=divergence)
                parts.append(part)
                entries, squares = entries + count, squares + more
        return Encoded(parts, entries, math.sqrt(squares))

    def _check(self, number: int, messages: list[list[HostBytes]], flush: bool) -> None:
        for segment, of_segment in enumerate(messages):
            self._buffers.native.check(number, segment, of_segment, flush)

    def _apply(
        self, number: int, messages: list[list[HostBytes]], flush: bool, is_out: bool
    ) -> dict[str, Any]:
        native = self._buffers.native
        with self._writing_weights() as weights:
            for segment, of_segment in enumerate(messages):
                native.apply(number, segment, of_segment, weights, flush)
            if is_out:
                native.restart(weights)
                self._parameters.forget_optimizer_state()
        return {"shard": self._peers.shard, "digest": native.digest()}
