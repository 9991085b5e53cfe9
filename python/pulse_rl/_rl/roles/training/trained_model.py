"""The trainer's model as rank 0 sees it. Only this rank reads or writes a checkpoint."""

import logging
import shutil
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import pulse_rl
from pulse_rl._errors import InvalidArgumentError, UnavailableError
from pulse_rl._rl.checkpoints import Checkpoints
from pulse_rl._rl.learner import Snapshot
from pulse_rl._rl.roles.bucket import Bucket
from pulse_rl._rl.roles.config import Config
from pulse_rl._rl.roles.training.rank_model import RankModel, plain_group
from pulse_rl._rl.roles.training.ranks import LostRankError, Ranks
from pulse_rl._rl.roles.windows import Window
from pulse_rl._rl.rollouts import ScoredGroup
from pulse_rl._rl.tasks import Problem

_logger = logging.getLogger("pulse_rl")


class TrainedModel:
    """If it `is_sharded`, only the main thread may call it. `stack` closes it."""

    def __init__(self, config: Config, key_file: Path, ranks: Ranks, stack: ExitStack) -> None:
        self._config, self._ranks = config, ranks
        self._own = own = RankModel(config, key_file, ranks)
        stack.callback(self._close)
        first, *others = ranks.collect(own.load)
        for rank, facts in enumerate(others, start=1):
            if different := [name for name in first if facts[name] != first[name]]:
                raise InvalidArgumentError(f"ranks 0 and {rank} differ in {', '.join(different)}")
        self.learner, self.sampler = own.learner, own.sampler
        self.is_sharded = ranks.shards.count > 1
        self.is_a_site = config.settings.loco.store is not None
        self._checkpoints = Checkpoints(config.trainer_state)

    @property
    def has_shared_weights(self) -> bool:
        """False in the middle of a LoCo round."""
        return self._own.site is None or self._own.site.local_steps == 0

    def resume(self, newest: Window | None, bucket: Bucket) -> int:
        """Takes the newest weights that it can go on from, and returns their step."""
        policy = self.learner.policy
        if steps := self._checkpoints.steps():
            snapshot, _ = self._checkpoints.read(steps[-1], policy)
            self._ranks.call(self._own.restore, snapshot=snapshot)
            _logger.info("resuming from step %d", steps[-1])
            return steps[-1]
        if newest is None or not newest.step:
            return 0
        if policy.adapter is not None:
            raise self._config.mistake(
                "lora.rank",
                f"is set, but the run is at step {newest.step} and no checkpoint has its adapter. "
                f"`pulse pull` {self._config.stream}, and start a new run from that model",
            )
        _logger.warning(
            "there is no checkpoint: resuming from step %d in the bucket, with a new optimizer",
            newest.step,
        )
        snapshot = bucket.retry(partial(self._read_published, newest))
        self._ranks.call(self._own.restore, snapshot=snapshot)
        return newest.step

    def start(self) -> None:
        self._ranks.call(self._own.open_stream)
        if self.is_a_site:
            _logger.info("joining the sites in %s", self._config.settings.loco.store)
            self._ranks.call(self._own.join_sites)
        # The stream has only merged weights to go on from. This comes last, since a checkpoint
        # would hold a trainer that was refused to its wrong settings.
        settings = self._config.settings
        if settings.lora.rank and settings.trainer.save_every and not self._checkpoints.steps():
            self.start_saving(0)()

    def finish(self) -> None:
        """After the last step."""
        if self.is_a_site:
            self._ranks.call(self._own.leave_sites)

    def step(self, groups: Sequence[ScoredGroup]) -> dict[str, Any]:
        """Returns the figures for the log."""
        return self._ranks.call(self._own.step, list(map(plain_group, groups)))

    def publish(self, step: int, anchor: bool) -> pulse_rl.Receipt | None:
        return self._ranks.call(self._own.publish, step, anchor)

    def count_solved(self, problems: Sequence[Problem]) -> int:
        """By greedy decoding."""
        sampler = self.sampler
        shares = self._ranks.collect(self._own.greedy, list(map(sampler.prompt_tokens, problems)))
        responses = [shares[i % len(shares)][i // len(shares)] for i in range(len(problems))]
        return sampler.count_correct(problems, responses)

    def start_saving(self, step: int) -> Callable[[], None]:
        """Returns the rest of the work, which any thread may do before the next step."""
        snapshot = self._ranks.call(self._own.snapshot)

        def write() -> None:
            self._checkpoints.write(step, self.learner.policy, snapshot, {})
            self._checkpoints.keep_newest(2)

        return write

    def _read_published(self, window: Window) -> Snapshot:
        folder = self._config.trainer_state / "published"
        trust = self._config.trainer_key_file
        pulse_rl.pull(self._config.stream, folder, version=window.version, trust=trust)
        weights = self.learner.policy.read_weights(folder)
        shutil.rmtree(folder, ignore_errors=True)
        return Snapshot(weights, {"state": {}})

    def _close(self) -> None:
        with suppress(LostRankError, UnavailableError):
            self._ranks.call(self._own.close)
        self._own.close()  # In case the other ranks are gone.
