"""Rounds among sites that meet in a store. The protocol is in src/sites."""

import logging
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch
from torch.distributed import ProcessGroup

from pulse_rl import _core
from pulse_rl._errors import CorruptError, InvalidArgumentError, PulseError
from pulse_rl._loco import agreement, state
from pulse_rl._loco.buffers import Buffers
from pulse_rl._loco.owners import Owners
from pulse_rl._loco.parameters import Parameters
from pulse_rl._loco.peers import Peers
from pulse_rl._loco.rounds import Rounds, Trainer
from pulse_rl._loco.settings import Meeting, Settings
from pulse_rl._records import LoCoRound

_log = logging.getLogger("pulse_rl")
_Result = TypeVar("_Result")
# The fields of SiteState in src/sites/site.h.
_SiteState: TypeAlias = tuple[bytes, str, float, bytes, list[bytes]]

# A message that misses its round is sent again at once. It then has a whole round to arrive in.
_MOST_SENDS = 2
_MOST_FLUSHES = 5
_MOST_DIVERGENCES_IN_A_ROW = 5
_MISSES_FOR_A_WARNING = 4


class StoreRounds(Rounds):
    """Each rank that owns parameters is a *shard*, with a chain of rounds of its own."""

    def __init__(
        self,
        peers: Peers,
        trainer: Trainer,
        choose: Callable[[], Settings],
        meeting: Meeting,
        group: ProcessGroup | None,
        timeout: float,
    ) -> None:
        def setup() -> dict[str, Any]:
            self.settings = choose()
            if meeting.overlap > self.settings.sync_every:
                raise InvalidArgumentError(
                    f"overlap is {meeting.overlap}, but a round has only "
                    f"{self.settings.sync_every} steps"
                )
            model, optimizer, threads, on_gpu = trainer
            self._parameters = Parameters(model, optimizer, threads, self._owners.owns)
            self._buffers = Buffers(self._parameters, self.settings, (0, 1), threads, on_gpu)
            # Ranks with keys of their own were meant as sites, and need groups of their own.
            site = {"key": _core.SigningKey.load(meeting.key).public_key()}
            site |= {"store": meeting.store, "overlap": str(meeting.overlap)}
            return {"settings": asdict(self.settings) | site, "model": self._parameters.describe()}

        super().__init__(peers, trainer.threads)
        self._meeting, self._timeout = meeting, timeout
        self._owners = Owners(group)
        self._site: _core.LocoSite | None = None
        self._saved: _SiteState | None = None  # While there is no `_site`.
        self._is_sending = False
        self._is_expected = False
        self._has_compared_ranks = False
        self._divergences = 0
        self._misses = 0
        self._seconds = 0.0
        self._traffic = 0, 0
        peers.together("making LoCo", setup, agreement.same_setup)
        counts = peers.gather("making LoCo", self._weight_count)
        self._shards = [rank for rank, count in counts.items() if count]

    @property
    def replicas(self) -> int:
        return self.last_round.replicas if self.last_round else 1

    def start(self) -> None:
        self._peers.wait_for_ever()
        self._peers.together("entering LoCo", self._join)
        self._has_theta = True
        self._catch_up()
        self._is_sending = any(self._on_shards(lambda site: site.is_sending()))
        self._announce()
        self._pass_on()
        self._traffic = self._site.traffic() if self._site else (0, 0)
        self._expected_weights = self._parameters.checksums()

    def sync(self) -> None:
        def own_steps() -> int:
            self._check_weights()
            return self.local_steps

        if any(self._peers.gather("sync", own_steps).values()):
            self._run()
        elif self._is_sending:
            self._finish()

    def flush(self) -> None:
        self.sync()
        if self._has_stepped_since_flush:
            self._run(flush=True)
            self._has_stepped_since_flush = self._is_expected = False

    def finish_uploads(self) -> None:
        self._on_shards(lambda site: site.wait_for_upkeep())

    def disconnect(self) -> None:
        if (site := self._site) is not None:
            self._site = None
            # With no state, the next block takes the shared weights from the store.
            with suppress(PulseError):
                self._saved = site.state()
            site.close()
        super().disconnect()

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """A state from a process group loads too, and can begin a run."""
        state.check_fields(saved)
        site = None
        if self._peers.rank in self._shards:
            if saved["format"] == state.SITE_FORMAT:
                state.check_place(saved, self._place())
                site = _site_state_from(saved.get("site"))
            self._load_buffers(saved)
        self._load_progress(saved)
        self._saved = site

    def _own_fields(self) -> dict[str, Any]:
        site = self._saved if self._site is None else self._site.state()
        return {"format": state.SITE_FORMAT, "place": self._place(), "site": _plain(site)}

    def _place(self) -> str:
        if self._peers.rank not in self._shards:
            return "a site's rank that owns no shard"
        return f"a site's shard {self._shards.index(self._peers.rank)} of {len(self._shards)}"

    def _terms(self) -> dict[str, str]:
        terms = {name: str(value) for name, value in asdict(self.settings).items()}
        del terms["sync_every"]
        parameters = self._parameters
        parts = [
            (info, self._owners.describe(parameters.trained[info.name]))
            for info in parameters.infos
        ]
        return terms | {
            "the parameters": state.fingerprint(parameters.describe_whole()),
            "the number of shards": str(len(self._shards)),
            "the way of sharding": state.fingerprint(parts),
            "the values of frozen weights": state.fingerprint(parameters.frozen_checksums()),
        }

    def _join(self) -> None:
        self._update_theta()
        self._check_weights()
        if self._peers.rank not in self._shards:
            return
        meeting = self._meeting
        location = f"{meeting.store.rstrip('/')}/shard-{self._shards.index(self._peers.rank)}"
        self._site = _core.LocoSite(
            self._buffers.native,
            location if meeting.store else "",
            meeting.key,
            meeting.trust,
            self._terms(),
            meeting.quorum,
            meeting.deadline,
            self._timeout,
        )
        with self._weights():
            self._site.join(self._saved)

    def _on_shards(self, work: Callable[[_core.LocoSite], _Result]) -> list[_Result]:
        """Every rank gets the results of all the shards."""
        site = self._site
        results = self._peers.gather(f"round {self.done + 1}", lambda: site and work(site))
        return [results[rank] for rank in self._shards]  # type: ignore[misc]

    def _announce(self) -> None:
        self._on_shards(lambda site: site.announce())
        self._is_expected = True

    def _after_step(self) -> None:
        overlap = self._meeting.overlap
        if not self._is_expected:
            self._announce()
        if self._is_sending and self.local_steps >= overlap:
            self._finish()
        if self.local_steps < self.settings.sync_every:
            return
        if overlap:
            self._send(flush=False)
            self._pass_on()
        else:
            self._run()

    def _run(self, flush: bool = False) -> None:
        # The tuned mode sends nothing without a new move, so its old one waits for the next.
        sends = 1 if self.settings.mode == "tuned" else _MOST_SENDS
        for _ in range(_MOST_FLUSHES if flush else sends):
            self._send(flush)
            if self._finish():
                return
        if flush:
            _log.warning(
                "LoCo's flush missed %d rounds, so this site's last move is not in the shared "
                "weights",
                _MOST_FLUSHES,
            )

    def _catch_up(self) -> None:
        """To the newest round that has ended for every shard."""

        def catch_up(site: _core.LocoSite) -> int:
            with self._writing_weights() as weights:
                site.catch_up(newest, weights)
            return site.round()

        newest = min(self._on_shards(lambda site: site.newest_round()))
        self.done = min(self._on_shards(catch_up))

    def _send(self, flush: bool) -> None:
        def send(site: _core.LocoSite) -> bool:
            with self._writing_weights() as weights:
                return site.send(self.done + 1, flush, weights)

        if self._is_sending:
            self._finish()
        began = time.perf_counter()
        self._compare_ranks()
        self._catch_up()
        is_healthy = all(self._on_shards(send))
        self._is_sending, self.local_steps = True, 0
        self._seconds += time.perf_counter() - began
        if not is_healthy:
            self._start_again()

    def _finish(self) -> bool:
        """False if a shard's move has been kept for a later round."""
        entries = message_bytes = 0

        def finish(site: _core.LocoSite) -> tuple[str, int, int]:
            nonlocal entries, message_bytes
            with self._writing_weights() as weights:
                outcome, sites, entries, message_bytes = site.finish(weights)
            return outcome, sites, site.round()

        began = time.perf_counter()
        outcomes, sites, rounds = zip(*self._on_shards(finish), strict=True)
        self._is_sending, self.done = False, min(rounds)
        self._catch_up()  # After an outage, the next move must not start from old weights.
        self._pass_on()
        before, self._traffic = self._traffic, self._site.traffic() if self._site else (0, 0)
        self.last_round = LoCoRound(
            round=self.done,
            share_sent=entries / max(self._weight_count(), 1),
            message_bytes=message_bytes,
            dense_bytes=4 * self._weight_count(),
            sent_bytes=self._traffic[0] - before[0],
            received_bytes=self._traffic[1] - before[1],
            seconds=self._seconds + time.perf_counter() - began,
            digest=self._buffers.native.digest(),
            replicas=min(sites),
            merged=set(outcomes) == {"merged"},
        )
        self._seconds = 0.0
        if "diverged" in outcomes:
            self._start_again()
        elif self.last_round.merged:
            self._divergences = 0
        is_kept = "kept" in outcomes
        self._misses = self._misses + 1 if is_kept else 0
        if self._misses and self._misses % _MISSES_FOR_A_WARNING == 0:
            _log.warning(
                "this site's last %d messages came too late or were left out, so it adds nothing "
                "to the run; if its link is slow, raise the other sites' deadline",
                self._misses,
            )
        return not is_kept

    def _pass_on(self) -> None:
        self._owners.pass_on(self._parameters.trained.values())
        self._parameters.mark_written()
        self._expected_weights = None

    def _start_again(self) -> None:
        self._parameters.forget_optimizer_state()
        self._divergences += 1
        if self._divergences >= _MOST_DIVERGENCES_IN_A_ROW:
            self._pass_on()
            raise InvalidArgumentError(
                f"this site's training has diverged in {self._divergences} rounds in a row; the "
                "shared weights are unharmed"
            )

    def _compare_ranks(self) -> None:
        """Ranks that train apart would otherwise lose all their steps but the first rank's."""
        if self._has_compared_ranks or len(self._shards) > 1 or self._peers.is_alone:
            return
        found = self._peers.gather("sync", lambda: state.fingerprint(self._parameters.checksums()))
        if len(set(found.values())) > 1:
            raise InvalidArgumentError(
                "this site's ranks took different steps; wrap the model in DDP, or make each rank "
                "a site, with a key and a group of its own"
            )
        self._has_compared_ranks = True


def _plain(site: _SiteState | None) -> dict[str, Any] | None:
    """In the types that `torch.load` takes by default."""
    if site is None:
        return None
    result, checksum, move, message, parts = site
    return {
        "result": result.decode(),
        "checksum": checksum,
        "unmerged_move": move,
        "message": message.decode(),
        "parts": [torch.from_numpy(np.frombuffer(part, np.uint8).copy()) for part in parts],
    }


def _site_state_from(plain: Any) -> _SiteState | None:
    if plain is None:
        return None
    try:
        return (
            plain["result"].encode(),
            str(plain["checksum"]),
            float(plain["unmerged_move"]),
            plain["message"].encode(),
            [part.cpu().numpy().tobytes() for part in plain["parts"]],
        )
    except (KeyError, TypeError, ValueError, AttributeError):
        raise CorruptError("the LoCo state has no valid 'site'") from None
