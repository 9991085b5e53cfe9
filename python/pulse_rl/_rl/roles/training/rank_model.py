"""One rank's part of the trainer's model, with its optimizer, its publisher and its LoCo site."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import pulse_rl
from pulse_rl._errors import InvalidArgumentError
from pulse_rl._rl.learner import Learner, Snapshot
from pulse_rl._rl.policy import Policy
from pulse_rl._rl.roles.config import Config
from pulse_rl._rl.roles.training.ranks import Ranks
from pulse_rl._rl.rollouts import Rollout, Sampler, ScoredGroup
from pulse_rl._rl.settings import SettingError
from pulse_rl._rl.tasks import Score

_logger = logging.getLogger("pulse_rl")


class RankModel:
    """Every rank makes the same calls, through `Ranks`: first `load`, and last `close`."""

    learner: Learner
    sampler: Sampler
    _publisher: pulse_rl.Publisher

    def __init__(self, config: Config, key_file: Path, ranks: Ranks) -> None:
        self._config, self._key_file, self._ranks = config, key_file, ranks
        self.site: pulse_rl.LoCo | None = None
        self._stream, self._rounds = ExitStack(), ExitStack()

    def load(self) -> dict[str, Any]:
        """Returns what must be the same on every rank."""
        settings = self._config.settings
        task = self._config.load_task(scoring=self._ranks.shards.rank == 0)
        policy = self._load_policy()
        self.sampler = Sampler(policy.working, policy.tokenizer, task, settings.sampling)
        self.learner = Learner(policy, settings.grpo, settings.sampling.temperature)
        tables = ("sampling", "grpo", "lora", "loco")
        return {f"[{name}]": asdict(getattr(settings, name)) for name in tables} | {
            "model.weights": settings.model.weights,
            "model.compute": str(policy.working.dtype),
            "the weights of model.name": policy.first_digest,
            "the problems of [task]": task.sha256(),
        }

    def restore(self, snapshot: Snapshot | None = None) -> None:
        self.learner.restore(snapshot)

    def snapshot(self) -> Snapshot:
        return self.learner.snapshot()

    def open_stream(self) -> None:
        settings, policy = self._config.settings, self.learner.policy
        self._publisher = self._stream.enter_context(
            pulse_rl.Publisher(
                self._config.stream,
                key=self._key_file,
                **policy.publisher_options(),
                retention=pulse_rl.Retention(versions=settings.windows.keep, anchors=2),
                collect_garbage=True,
                skip_in_outage=True,  # So that a role can be stopped while the store is down.
                group=self._ranks.group,
            )
        )

    def join_sites(self) -> None:
        """Takes the shared weights, unless this is the first site."""
        config, learner = self._config, self.learner
        options = asdict(config.settings.loco)
        options["store"] = config.location(options["store"])
        options["trust"] = config.path(options["trust"])
        self.site = self._rounds.enter_context(
            pulse_rl.LoCo(learner.policy.trained, learner.optimizer, key=self._key_file, **options)
        )
        learner.policy.refresh()

    def leave_sites(self) -> None:
        """Ends the round, so that its steps count and the model holds the shared weights."""
        self._rounds.close()
        self.learner.policy.refresh()

    def step(self, groups: Sequence[Any]) -> dict[str, Any]:
        """Takes what `plain_group` gives. Returns the figures for the log."""
        before = self.site and self.site.last_round
        figures = asdict(self.learner.step(list(map(_group, groups))))
        if self.site is not None and (done := self.site.last_round) and done is not before:
            figures |= {
                "loco_round": done.round,
                "loco_replicas": done.replicas,
                "loco_share_sent": done.share_sent,
                "loco_message_bytes": done.message_bytes,
            }
        return figures

    def publish(self, step: int, anchor: bool) -> pulse_rl.Receipt | None:
        return self._publisher.publish(self.learner.policy.published, step=step, anchor=anchor)

    def greedy(self, prompts: Sequence[Sequence[int]]) -> list[tuple[int, ...]]:
        """The responses to this rank's share of the prompts."""
        shards = self._ranks.shards
        with shards.matching_passes(self.sampler.model):
            return self.sampler.greedy(list(map(tuple, prompts[shards.rank :: shards.count])))

    def close(self) -> None:
        # As after Ctrl-C: an upload that is cut off is harmless, and the store may be down.
        for stack in (self._rounds, self._stream):
            stack.__exit__(KeyboardInterrupt, KeyboardInterrupt(), None)

    def _load_policy(self) -> Policy:
        config, ranks = self._config, self._ranks
        _logger.info("loading %s", config.settings.model.name)
        model = replace(config.settings.model, device=ranks.device)
        with config.naming_keys():
            try:
                name = config.model_name_or_path()
                return Policy(name, model, lora=config.settings.lora, shards=ranks.shards)
            except SettingError:
                raise
            except InvalidArgumentError as error:
                raise SettingError("name", f"is wrong: {error}") from None


def plain_group(group: ScoredGroup) -> Any:
    """In the types that JSON holds."""
    rollouts = [(rollout.tokens, rollout.logprobs) for rollout in group.rollouts]
    return group.prompt, rollouts, [(score.reward, score.correct) for score in group.scores]


def _group(plain: Any) -> ScoredGroup:
    prompt, rollouts, scores = plain
    return ScoredGroup(
        tuple(prompt),
        tuple(Rollout(tuple(tokens), tuple(logprobs)) for tokens, logprobs in rollouts),
        tuple(Score(*score) for score in scores),
    )
