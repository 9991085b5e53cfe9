"""Runs several sites in one process, each on a thread, through `pulse_rl.LoCo` and a folder."""

import random
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pulse_rl
from benchmarks.common.folders import scratch_folder
from pulse_rl import _core

from .grpo import Trainer


@dataclass
class Run:
    """Bytes are means over the sites of all that they put into the store and took from it.

    They include the flush, and what a site moves when it closes a round.
    """

    weights: int
    rewards: list[float]  # At the start, after each round, and at the end.
    sent: float
    received: float
    anchor_share: float = 0  # The most that anchors would add to `sent` in a long run.
    # Of the patch from each round's BF16 weights to the next's.
    changed: list[float] = field(default_factory=list)
    patch_bytes: list[int] = field(default_factory=list)

    @property
    def gain(self) -> float:
        return self.rewards[-1] - self.rewards[0]


def make_keys(folder: Path, count: int) -> list[Path]:
    """In the order in which a closer adds up the sites' moves, so that runs can be repeated."""
    keys = [folder / f"{site}.key" for site in range(count)]
    for key in keys:
        pulse_rl.keygen(key)
    return sorted(keys, key=lambda key: _core.SigningKey.load(key).public_key())


def on_threads(count: int, work: Callable[[int, threading.Barrier], Any]) -> list[Any]:
    barrier = threading.Barrier(count)

    def run(site: int) -> Any:
        try:
            return work(site, barrier)
        except BaseException:
            barrier.abort()
            raise

    with ThreadPoolExecutor(count) as pool:
        futures = [pool.submit(run, site) for site in range(count)]
    futures_by_cause = sorted(
        futures, key=lambda one: isinstance(one.exception(), threading.BrokenBarrierError)
    )
    for future in futures_by_cause:
        future.result()
    return [future.result() for future in futures]


def train_sites(
    trainers: list[Trainer],
    steps: int,
    options: dict[str, Any],
    absences: random.Random | None = None,
    returns_late: bool = False,
    publishes: bool = False,
) -> Run:
    """With `absences`, a random site neither trains nor sends in each round.

    It leaves the run and joins again. With `returns_late` it stalls instead, so its next move
    starts from weights that are a round old.

    The quorum is all who take part, so no result depends on the clock.
    """
    count, every = len(trainers), options["sync_every"]
    rounds = steps // every
    absent = [absences.randrange(count) if absences else None for _ in range(rounds)]
    meeting: dict[str, Any] = (
        {"quorum": count - 1, "deadline": 0.3} if absences else {"quorum": count}
    )
    rewards = [trainers[0].held_out_reward()]
    versions: list[pulse_rl.VersionInfo] = []
    one_at_a_time = threading.Lock()  # Saves the memory of all but one site's activations.

    def publish(trainer: Trainer, step: int) -> pulse_rl.VersionInfo:
        served = {name: p.detach().bfloat16() for name, p in trainer.model.named_parameters()}
        receipt = publisher.publish(served, step=step)
        assert receipt is not None
        return receipt.wait()

    def train(site: int, barrier: threading.Barrier) -> list[pulse_rl.LoCoRound]:
        trainer, done = trainers[site], {}
        place: dict[str, Any] = {
            "store": folder / "store",
            "key": keys[site],
            "trust": folder,
            "threads": 1,
        }
        loco = pulse_rl.LoCo(trainer.model, trainer.optimizer, **place, **meeting, **options)
        with loco:
            for away in absent:
                barrier.wait()
                for _ in range(0 if site == away else every):
                    with one_at_a_time:
                        trainer.find_gradient()
                    trainer.apply_gradient()
                    done[loco.rounds] = loco.last_round
                barrier.wait()
                if site == away and not returns_late:
                    loco.__exit__(InterruptedError)
                    loco.__enter__()
                barrier.wait()
                if site == (1 if away == 0 else 0):
                    rewards.append(trainer.held_out_reward())
                    if publishes:
                        versions.append(publish(trainer, len(rewards)))
            loco.sync()
            done[loco.rounds] = loco.last_round
            barrier.wait()
        return [one for one in (*done.values(), loco.last_round) if one is not None]

    with scratch_folder() as folder, pulse_rl.Publisher(folder / "stream") as publisher:
        if publishes:
            publish(trainers[0], 0)
        keys = make_keys(folder, count)
        found = on_threads(count, train)
    if not absences and len({of_site[-1].digest for of_site in found}) != 1:
        raise SystemExit("the sites ended with different weights")
    last = max(range(count), key=lambda site: found[site][-1].round)
    rounds_of_all = [one for of_site in found for one in of_site]
    sent = sum(one.sent_bytes for one in rounds_of_all)
    return Run(
        rounds_of_all[0].dense_bytes // 4,
        [*rewards, trainers[last].held_out_reward()],
        sent / count,
        sum(one.received_bytes for one in rounds_of_all) / count,
        # An anchor is under half the size of the means since the last, which their closers sent.
        (1 - sum(one.message_bytes for one in rounds_of_all) / sent) / 2,
        [version.share_changed for version in versions],
        [version.bytes for version in versions],
    )
