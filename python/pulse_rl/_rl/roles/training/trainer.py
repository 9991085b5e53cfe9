"""The trainer: takes optimizer steps, while its transfers and its disk work beside it."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import pulse_rl
from pulse_rl import _core
from pulse_rl._errors import InvalidArgumentError, NotFoundError, PulseError
from pulse_rl._rl.files import lock_folder
from pulse_rl._rl.proof import PROOF_VERSION
from pulse_rl._rl.roles.background import Background
from pulse_rl._rl.roles.bucket import Bucket
from pulse_rl._rl.roles.config import Config
from pulse_rl._rl.roles.events import OnEvent
from pulse_rl._rl.roles.training.buffer import Drawn, ReplayBuffer
from pulse_rl._rl.roles.training.buffer_filler import BufferFiller
from pulse_rl._rl.roles.training.ranks import LostRankError, Ranks
from pulse_rl._rl.roles.training.run_log import RunLog
from pulse_rl._rl.roles.training.schedule import Schedule
from pulse_rl._rl.roles.training.standings import Standings
from pulse_rl._rl.roles.training.trained_model import TrainedModel
from pulse_rl._rl.roles.training.used_groups import UsedGroups, read_used_groups, write_used_groups
from pulse_rl._rl.roles.training.window_opener import WindowOpener
from pulse_rl._rl.roles.training.window_stats import WindowStats
from pulse_rl._rl.roles.windows import Rules, Window, WindowFeed
from pulse_rl._rl.rollouts import Sampler, ScoredGroup

_IDLE_SECONDS = 0.1
_logger = logging.getLogger("pulse_rl")


class Trainer:
    """Making it opens its first window. Closing `stack` stops it. It runs on rank 0."""

    def __init__(
        self,
        config: Config,
        key_file: Path,
        report: OnEvent,
        stack: ExitStack,
        ranks: Ranks | None = None,
    ) -> None:
        self._config, self._settings, self._report = config, config.settings, report
        settings = config.settings
        _check_keys(config, key_file)
        state = config.trainer_state
        stack.enter_context(lock_folder(state, "another trainer is already running"))
        self._used_file = state / "used.json"
        self._bucket = bucket = Bucket(config.bucket, settings.poll)
        feed = WindowFeed(bucket, config.public_keys("trainer"))
        bucket.retry(feed.refresh)
        used = bucket.retry(partial(self._read_own_state, feed.newest))

        ranks = ranks or Ranks(settings.model.device, stack)
        self._model = model = TrainedModel(config, key_file, ranks, stack)
        self.learner, sampler, task = model.learner, model.sampler, model.sampler.task
        # A prompt that does not fit the model stops the trainer now, and not a worker later.
        prompts = [sampler.prompt_tokens(problem) for problem in task.train]
        for problem in task.validation if settings.trainer.eval_every else ():
            sampler.prompt_tokens(problem)
        rules = _rules(config, sampler)
        if feed.newest is not None:
            _check_model(config, feed.newest.rules, rules)
        self.step = self._saved_step = model.resume(feed.newest, bucket)
        self._log = RunLog(config, rules, self.step)
        self._evaluated_step = self.step - 1
        model.start()

        self.buffer = ReplayBuffer[ScoredGroup](settings.buffer, used.uses)
        self._standings = standings = Standings(
            state, settings.suspension, settings.tolerances, rules.temperature
        )
        standings.take_requests(max(feed.open, default=-1) + 1)
        self.stopping = threading.Event()
        self._stats = WindowStats(first_counted=max(feed.open, default=0))
        self._schedule = Schedule(settings.windows)
        self._disk_jobs: list[Future[Any]] = []
        self._next_look = 0.0
        self._background = background = Background(bucket)
        self._on_disk = background.executor()
        self._windows = windows = WindowOpener(
            config, key_file, background, model, rules, feed.open, standings, self._on_open
        )
        stack.callback(background.close)
        self._filler = BufferFiller(
            bucket,
            windows.validators,
            prompts,
            self.buffer,
            standings,
            settings.tolerances,
            self._stats.add_verdict,
        )
        self.learner.optimizer.register_step_pre_hook(lambda *_: self._wait_for_readers())

        self._run = windows.publish_now(self.step)
        self._write_used()
        windows.open_now()
        _logger.info("window %d is open; waiting for rollouts", windows.newest.number)
        background.repeat(self._fill_buffer)

    def run(self) -> None:
        """Until `stopping` is set. It then ends its step, and saves it."""
        try:
            while not self.stopping.is_set():
                if not self.work():
                    with self._stats.waiting("rollouts"):
                        self._background.wait(_IDLE_SECONDS)
        except (PulseError, OSError) as error:
            # These errors, such as a lost stream, leave the weights whole. A site's may be its own.
            if not self._model.is_a_site and not isinstance(error, LostRankError):
                self._save_at_exit()
            raise
        self._wait_for_readers()
        self._model.finish()
        self._save_at_exit()

    def work(self) -> bool:
        """Takes one step, if the buffer has a batch."""
        self._background.raise_failure()
        windows = self._windows
        outcomes = self._filler.outcomes  # Before the draw, which then sees all of their groups.
        batch = self.buffer.draw(self._settings.sampling.prompts)
        if batch:
            self._train(batch)
        if not windows.busy and not self.stopping.is_set():
            window, seconds = windows.newest, time.monotonic() - windows.opened_at
            due = self._schedule.due_after_steps(window, seconds, self.step)
            if not due and not batch:
                due = self._schedule.due_for_more_rollouts(window, seconds, outcomes)
                due = due or self._has_new_workers(window)
            if due:
                windows.open_soon(self.step)
            elif not batch and self._schedule.is_stuck(window, seconds):
                _logger.warning(
                    "window %d has had no verdict for %.0f s: are a worker and a validator "
                    "running? Sending the weights in full, in case they were damaged",
                    *(window.number, seconds),
                )
                windows.open_soon(self.step, anchor=True)
        if self._model.has_shared_weights:
            self._save_and_evaluate()  # Last, so that the workers have their window.
        return bool(batch)

    def evaluate(self, give_up: Callable[[], bool] = lambda: False) -> None:
        """Logs held-out pass@1, once for a step."""
        problems = self._model.sampler.task.validation
        if not problems or not self._settings.trainer.eval_every:
            return
        if self._evaluated_step == self.step:
            return
        solved, size = 0, self._settings.sampling.sampling_batch * self.learner.policy.shards.count
        for first in range(0, len(problems), size):
            if give_up():
                return
            solved += self._model.count_solved(problems[first : first + size])
        self._evaluated_step = self.step
        self._log.add_pass_at_1(self.step, solved / len(problems))
        _logger.info("step %d: held-out pass@1 %.3f", self.step, solved / len(problems))

    def _save_and_evaluate(self) -> None:
        every = self._settings.trainer.save_every
        if every and self.step >= self._saved_step + every:
            self._saved_step = self.step
            write = self._model.start_saving(self.step)
            self._disk_jobs.append(self._on_disk(partial(self._save, write)))
        every = self._settings.trainer.eval_every
        if every and self.step // every > self._evaluated_step // every:
            self.evaluate(self.stopping.is_set)

    def _read_own_state(self, newest: Window | None) -> UsedGroups:
        """Refuses to put untrained weights over a run, or one run's weights into another."""
        used, bucket = read_used_groups(self._used_file), self._config.bucket
        folder = self._used_file.parent
        if used is None and newest is not None:
            raise InvalidArgumentError(
                f"{bucket} holds a run at window {newest.number}, but {folder} is not its "
                "trainer's state. Is that trainer running elsewhere? Set state to its folder, or "
                "bucket to a new prefix"
            )
        if used is not None and used.run != (newest.run if newest else self._stream_id()):
            raise InvalidArgumentError(
                f"{folder} is the state of another run than the one in {bucket}; set state to a "
                "new folder"
            )
        return used or UsedGroups("", {})

    def _stream_id(self) -> str | None:
        try:
            return next((v.stream_id for v in pulse_rl.log(self._config.stream, last=1)), None)
        except NotFoundError:
            return None

    def _fill_buffer(self) -> None:
        self._standings.take_requests(self._windows.newest.number + 1)
        if self._filler.poll(self._windows.open):
            self._background.wake.set()

    def _train(self, batch: dict[Drawn, ScoredGroup]) -> None:
        self._disk_jobs.append(self._on_disk(self._write_used))
        if self._model.is_sharded:  # A failure in the middle of a step would strand the others.
            self._wait_for_readers()
        began = time.perf_counter()
        figures = self._model.step(list(batch.values()))
        self.step += 1
        self._log.add_step(self.step, figures, time.perf_counter() - began)
        self._stats.add_step(batch)
        new = ("/".join(map(str, drawn.id)) for drawn in batch if drawn.is_new)
        _logger.debug("step %d trained on these as new: %s", self.step, " ".join(new))

    def _wait_for_readers(self) -> None:
        """Publishing and saving read the weights, so they must end before the optimizer writes."""
        with self._stats.waiting("publishing"):
            self._windows.weights_free.wait()
        with self._stats.waiting("disk"):
            while self._disk_jobs:
                self._disk_jobs.pop().result()

    def _has_new_workers(self, window: Window) -> bool:
        """Reads the workers' keys at most once a poll, and warns if there are too few."""
        if time.monotonic() < self._next_look:
            return False
        self._next_look = time.monotonic() + self._settings.poll
        workers, windows = self._windows.workers(), self._settings.windows
        if len(workers) * windows.groups * windows.open < self._settings.sampling.prompts:
            suspended = len(self._standings.suspended())
            self._bucket.warn(
                f"{len(workers)} workers cannot fill a batch of sampling.prompts; add to "
                "keys.workers, or raise windows.groups"
                + (f". `pulse-rl workers` shows why {suspended} are suspended" if suspended else "")
            )
        return not set(workers) <= set(window.workers)

    def _on_open(self, window: Window, weight_bytes: int) -> None:
        self.buffer.advance(window.oldest_open, window.number)
        line = self._stats.begin(window, weight_bytes)
        self._log.add_window(window, weight_bytes, line)
        if line is not None:
            self._report(line | {"buffer": len(self.buffer)})

    def _write_used(self) -> None:
        write_used_groups(self._used_file, UsedGroups(self._run, self.buffer.uses()))

    def _save_at_exit(self) -> None:
        self._wait_for_readers()
        if self._settings.trainer.save_every and self.step != self._saved_step:
            _logger.info("saving step %d", self.step)
            self._save(self._model.start_saving(self.step))

    def _save(self, write: Callable[[], None]) -> None:
        self._windows.weights_free.wait()  # Saving edits the configuration that publishing reads.
        write()


def _check_keys(config: Config, key_file: Path) -> None:
    if _core.SigningKey.load(key_file).public_key() not in config.public_keys("trainer"):
        raise config.mistake("keys.trainer", f"is not the public half of {key_file}")
    if not config.settings.keys.workers:
        raise config.mistake("keys.workers", "is missing: name a folder of the workers' keys")
    config.key_files("workers")
    if not (validators := len(config.public_keys("validators"))):
        raise config.mistake("keys.validators", "holds no key, so no rollout could be accepted")
    if (agreement := config.settings.validator.agreement) > validators:
        raise config.mistake(
            "validator.agreement", f"is {agreement}, but keys.validators has only {validators}"
        )


def _check_model(config: Config, earlier: Rules, rules: Rules) -> None:
    if earlier.parameters != rules.parameters:
        raise config.mistake("model.name", "is not the model that this run trains")
    if earlier.weights != rules.weights:
        raise config.mistake("model.weights", f"must serve {earlier.weights} in this run")


def _rules(config: Config, sampler: Sampler) -> Rules:
    settings = config.settings
    return Rules(
        task=config.task_name,
        task_sha256=sampler.task.sha256(),
        problems=len(sampler.task.train),
        parameters=sampler.model.num_parameters(),
        weights="fp32" if settings.model.weights == "fp32" else "bf16",
        groups=settings.windows.groups,
        rollouts=settings.sampling.rollouts,
        max_new_tokens=sampler.max_new_tokens,
        temperature=settings.sampling.temperature,
        proof=PROOF_VERSION,
        agreement=settings.validator.agreement,
        reward_sha256=sampler.task.reward_sha256,
    )
