"""The training loop."""

import logging
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import asdict, replace
from typing import Any

import torch

import pulse_rl
from pulse_rl import _core
from pulse_rl._errors import InvalidArgumentError, PulseError
from pulse_rl._rl.checkpoints import Checkpoints
from pulse_rl._rl.learner import Learner
from pulse_rl._rl.policy import Policy
from pulse_rl._rl.rollouts import Sampler, ScoredGroup
from pulse_rl._rl.settings import SettingError
from pulse_rl._rl.tasks import Task
from pulse_rl._rl.train import batches
from pulse_rl._rl.train.flags import spell
from pulse_rl._rl.train.log import Line
from pulse_rl._rl.train.replicas import Replicas
from pulse_rl._rl.train.reporter import Reporter
from pulse_rl._rl.train.run_folder import RunFolder
from pulse_rl._rl.train.settings import CHANGEABLE, TrainSettings
from pulse_rl._rl.train.streaming import Streaming

_logger = logging.getLogger("pulse_rl")

# How long a checkpoint waits for the uploads of the steps before it.
_FLUSH_SECONDS = 60.0
_URGENT_FLUSH_SECONDS = 3.0


class _Stopped(Exception):
    """Leaves LoCo's block without a flush, which would make the saved state out of date."""


class Loop:
    """Starts from the newest checkpoint in `folder` that every replica has. `stack` closes it."""

    def __init__(
        self,
        settings: TrainSettings,
        task: Task,
        folder: RunFolder,
        replicas: Replicas,
        stack: ExitStack,
    ) -> None:
        self._settings, self._replicas = settings, replicas
        self._checkpoints = Checkpoints(folder.path)
        self.step = self._common_step(folder.started)
        model = settings.model
        if replicas.count > 1 and model.device == "auto" and torch.cuda.is_available():
            model = replace(model, device=f"cuda:{replicas.local_rank % torch.cuda.device_count()}")
        policy = Policy(settings.run.model, model)
        self._learner = Learner(policy, settings.grpo, settings.sampling.temperature)
        self._streaming = None
        if settings.stream.publish is not None and replicas.rank == 0:
            self._streaming = Streaming(settings, policy, stack)
        worker = (self._streaming and self._streaming.worker) or policy
        self._sampler = Sampler(worker.working, policy.tokenizer, task, settings.sampling)
        self._evaluator = Sampler(policy.working, policy.tokenizer, task, settings.sampling)
        # A prompt that does not fit the model stops the run now, and not hours into it.
        for problem in (*task.train, *task.validation):
            self._sampler.prompt_tokens(problem)
        self._seed = settings.run.seed
        self._loco = None
        if replicas.count > 1 or settings.site.store is not None:
            self._loco = self._make_loco()
        if settings.site.store is not None and settings.stream.key is not None:
            # Sites that run the same command must still train on different rollouts.
            self._seed ^= int(_core.SigningKey.load(settings.stream.key).public_key()[:15], 16)
        self._batch: list[ScoredGroup] = []
        if self.step in self._checkpoints.steps():
            self._resume()
        self._last_shared_step = self.step - (self._loco.local_steps if self._loco else 0)

    def run(self, reporter: Reporter, stopping: threading.Event) -> None:
        """Until the last step, or the end of the one during which `stopping` is set."""
        try:
            with suppress(_Stopped), self._loco or nullcontext():
                self._run(reporter, stopping)
        except PulseError:
            # A failure of the store, the task or the gradient leaves the last step's state whole.
            if self._settings.run.save_every and self._loco is None:
                with suppress(PulseError):
                    reporter.flush(_URGENT_FLUSH_SECONDS)
                if self.step > max(self._checkpoints.steps(), default=0):
                    self._save()
                    _logger.info("saved step %d, from which the same command goes on", self.step)
            raise

    def _run(self, reporter: Reporter, stopping: threading.Event) -> None:
        run = self._settings.run
        if self._loco is not None:
            self._learner.policy.refresh()
            if run.save_every and self.step and self.step not in self._checkpoints.steps():
                self._save_own()  # This replica's folder was lost.
        if self.step == 0:
            self._report(reporter, {"step": 0})
        else:
            self._publish()
        while self.step < run.steps:
            self._report(reporter, self._take_step(stopping))
            if not self._has_shared_weights():
                continue
            stops = stopping.is_set()
            if run.save_every and (self._is_due(run.save_every) or stops):
                # A resumed run needs every line up to its checkpoint.
                reporter.flush(_URGENT_FLUSH_SECONDS if stops else _FLUSH_SECONDS)
                self._save()
            self._last_shared_step = self.step
            if stops:
                break
        if self._streaming is not None:
            self._streaming.finish()
        reporter.flush(_FLUSH_SECONDS)
        if self.step < run.steps:
            raise _Stopped

    def _report(self, reporter: Reporter, line: Line) -> None:
        receipt = None
        try:
            receipt = self._publish()
            line |= self._evaluate()
        finally:
            reporter.report(line, receipt)

    def _take_step(self, stopping: threading.Event) -> Line:
        run, replicas = self._settings.run, self._replicas
        start = time.perf_counter()
        number, uses = divmod(self.step, run.reuse)
        if uses == 0 or not self._batch:
            if self._streaming is not None:
                self._streaming.update_worker(stopping)
            own = number * replicas.count + replicas.rank
            self._batch = batches.sample_batch(self._sampler, self._seed, own)
        report = self._learner.step(self._batch)
        self.step += 1
        line = {"step": self.step, **asdict(report)}
        if self._loco is not None:
            line |= self._end_loco_step(self._loco)
        return line | {"seconds": time.perf_counter() - start}

    def _end_loco_step(self, loco: "pulse_rl.LoCo") -> Line:
        """The figures of a round that this step ended. The flush is not one."""
        is_last = self.step == self._settings.run.steps
        if is_last or (self.step % self._settings.loco.sync_every == 0 and loco.local_steps):
            loco.sync()
        done = loco.last_round
        if is_last:
            loco.flush()
        if done is None or not self._has_shared_weights():
            return {}
        self._learner.policy.refresh()
        return {
            "loco_round": done.round,
            "loco_replicas": done.replicas,
            "loco_share_sent": done.share_sent,
            "loco_message_bytes": done.message_bytes,
        }

    def _has_shared_weights(self) -> bool:
        """Only those are published, evaluated and saved."""
        return self._loco is None or self._loco.local_steps == 0

    def _publish(self) -> pulse_rl.Receipt | None:
        if self._streaming is None or not self._has_shared_weights():
            return None
        return self._streaming.publish(self.step)

    def _evaluate(self) -> Line:
        problems, every = self._evaluator.task.validation, self._settings.run.eval_every
        if self._replicas.rank == 0 and problems and every and self._is_due(every):
            return {"pass_at_1": self._evaluator.pass_at_1(problems)}
        return {}

    def _is_due(self, every: int) -> bool:
        """What falls due in the middle of a round waits for its end."""
        has_passed = self.step // every > self._last_shared_step // every
        is_an_end = self.step in (0, self._settings.run.steps)
        return self._has_shared_weights() and (has_passed or is_an_end)

    def _make_loco(self) -> "pulse_rl.LoCo":
        settings, site = self._settings.loco, self._settings.site
        return pulse_rl.LoCo(
            self._learner.policy.stored,
            self._learner.optimizer,
            sync_every=settings.sync_every,
            **asdict(site),
            key=None if site.store is None else self._settings.stream.key,
            group=self._replicas.group,
            mode=settings.loco,
            gain=settings.loco_gain,
            value_bits=settings.loco_value_bits,
            floor=settings.loco_floor,
            outer_lr=settings.outer_lr,
            outer_momentum=settings.outer_momentum,
            timeout=settings.loco_timeout,
        )

    def _common_step(self, started: bool) -> int:
        """The newest that every replica has saved, apart from any with a new folder.

        A newer checkpoint is moved aside.
        """
        own = self._checkpoints.steps()
        fixed = {
            k: v for k, v in self._settings.values().items() if k not in {*CHANGEABLE, "model"}
        }
        reports = self._replicas.gather("starting", (own, started, fixed))
        steps_by_rank, have_started, flags = zip(*reports, strict=True)
        of_started = [set(steps) for steps, has_started, _ in reports if has_started]
        step: int = max(set.intersection(*of_started) if of_started else (), default=0)
        if step and not all(have_started):
            _check_new_replicas(flags, have_started.index(True))
        unshared = {saved for steps in steps_by_rank for saved in steps if saved > step}
        # No replica saves again until all have saved, so a crash leaves one such step at most.
        if len(unshared) > 1:
            raise InvalidArgumentError(
                f"the replicas share no recent checkpoint; by rank they hold "
                f"{list(steps_by_rank)}. Give each the folder that it had before, or move the "
                "newer checkpoints away"
            )
        for saved in unshared.intersection(own):
            aside = self._checkpoints.set_aside(saved)
            _logger.warning("not every replica saved step %d; moved it to %s", saved, aside)
        return step

    def _resume(self) -> None:
        _logger.info("resuming from step %d", self.step)
        extra = self._checkpoints.load(self.step, self._learner)
        self._batch = batches.from_plain(extra["batch"])
        if self._loco is not None:
            self._loco.load_state_dict(extra["loco"])

    def _save_own(self) -> None:
        extra = {
            "batch": batches.to_plain(self._batch if self.step % self._settings.run.reuse else []),
            "loco": None if self._loco is None else self._loco.state_dict(),
        }
        self._checkpoints.save(self.step, self._learner, extra)

    def _save(self) -> None:
        self._save_own()
        # An older checkpoint is needed until all the replicas have this one.
        self._replicas.gather(f"saving step {self.step}")
        self._checkpoints.keep_newest(self._settings.run.keep_checkpoints)


def _check_new_replicas(flags_by_rank: Sequence[Mapping[str, Any]], resumed_rank: int) -> None:
    """A new folder holds none of the run's flags, so the command must give them."""
    for rank, flags in enumerate(flags_by_rank):
        for name, value in flags_by_rank[resumed_rank].items():
            if flags[name] != value:
                raise SettingError(
                    name,
                    f"is {spell(flags[name])} on rank {rank}, but the run has {spell(value)}; give "
                    "a replica with a new folder all the flags that the run began with",
                )
