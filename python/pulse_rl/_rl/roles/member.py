"""What workers and validators share: a key, the task, and the trainer's windows and weights."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Literal

from pulse_rl import _core
from pulse_rl._errors import CorruptError, NotFoundError, PulseError, UnsupportedError
from pulse_rl._outage import follower_retries
from pulse_rl._retries import Retries
from pulse_rl._rl.files import lock_folder
from pulse_rl._rl.proof import PROOF_VERSION
from pulse_rl._rl.roles.bucket import Bucket
from pulse_rl._rl.roles.config import Config
from pulse_rl._rl.roles.events import short_key
from pulse_rl._rl.roles.policy_copy import PolicyCopy
from pulse_rl._rl.roles.windows import Rules, Window, WindowFeed
from pulse_rl._rl.rollouts import Sampler
from pulse_rl.integrations import EngineError

_SET_BY_THE_TRAINER = (
    ("sampling", "rollouts"),
    ("sampling", "max_new_tokens"),
    ("sampling", "temperature"),
    ("windows", "groups"),
    ("validator", "agreement"),
)
_logger = logging.getLogger("pulse_rl")


class Member:
    """A worker or validator of a run. `on_version` is called after each change of its weights."""

    def __init__(
        self,
        role: Literal["worker", "validator"],
        config: Config,
        key_file: Path,
        stack: ExitStack,
        on_version: Callable[[Window, PolicyCopy], None] = lambda *_: None,
    ) -> None:
        self._config, self._stack, self._on_version = config, stack, on_version
        self.key = _core.SigningKey.load(key_file)
        self.name = self.key.public_key()
        self.bucket = Bucket(config.bucket, config.settings.poll)
        self.feed = WindowFeed(self.bucket, config.public_keys("trainer"))
        state = config.path(config.settings.state) / f"{role}-{self.name[:16]}"
        stack.enter_context(lock_folder(state, f"another {role} is already running"))
        self._model_folder = state / "model"
        self._scores = role == "validator"
        self.task = config.load_task(self._scores)
        # An upload may come late, so a validator must be able to go back to any open window.
        self._keeps_history = role == "validator"
        self._skips_versions = role == "worker" and not config.settings.worker.audit
        self._rules: Rules | None = None
        self._copy: PolicyCopy | None = None
        self._is_in_first_use = False
        _logger.info("%s is watching %s", short_key(self.name), config.bucket)

    def retries(self, wait: Callable[[float], None]) -> Retries:
        """For the role's main loop, which outlasts outages, a damaged stream and a lost server."""

        def should_retry(error: PulseError) -> bool:
            if isinstance(error, EngineError):
                return True
            has_worked = self.bucket.has_worked and self.feed.newest is not None
            return follower_retries(error, has_worked and not self._is_in_first_use)

        return Retries(self._config.settings.poll, should_retry, wait, self.bucket.warn)

    @contextmanager
    def first_use(self) -> Iterator[None]:
        """Until such a block succeeds, a refusal is a wrong set-up, which `retries` raises."""
        self._is_in_first_use = True
        yield
        self._is_in_first_use = False

    def sampler(self, window: Window) -> Sampler:
        """With that window's weights and rules. The next call may change its weights."""
        rules = window.rules
        if rules != self._rules:
            self._check_rules(rules)
            self._rules = rules
        wanted = [window] if self._skips_versions else list(self.feed.open.values())
        if self._copy is None:
            with self.first_use():
                self._copy = self._load(wanted[0], window)
            self._stack.callback(self._copy.close)
        for loaded in self._copy.load_through(wanted, window):
            self._on_version(loaded, self._copy)
        self._copy.forget_before(wanted[0].version)
        settings = replace(
            self._config.settings.sampling,
            rollouts=rules.rollouts,
            max_new_tokens=rules.max_new_tokens,
            temperature=rules.temperature,
        )
        policy = self._copy.policy
        return Sampler(policy.working, policy.tokenizer, self.task, settings)

    def current_copy(self) -> PolicyCopy:
        """The weights of the last `sampler`."""
        assert self._copy is not None
        return self._copy

    def _load(self, first: Window, fallback: Window) -> PolicyCopy:
        _logger.info("loading version %d", first.version)
        try:
            return PolicyCopy(self._config, self._model_folder, first, self._keeps_history)
        except (CorruptError, NotFoundError):
            if first == fallback:
                raise
            return PolicyCopy(self._config, self._model_folder, fallback, self._keeps_history)

    def _check_rules(self, rules: Rules) -> None:
        config = self._config
        if rules.proof != PROOF_VERSION:
            raise UnsupportedError(
                f"the run uses version {rules.proof} of the proof, and this is version "
                f"{PROOF_VERSION}; upgrade pulse-rl"
            )
        config.check_task(self.task, rules)
        if self._scores and rules.reward_sha256 != self.task.reward_sha256:
            task = config.settings.task
            raise config.mistake(
                "task.reward" if task.reward else "task.task",
                f"{task.reward or task.task} is not the trainer's reward. Compare its source, the "
                "files that it imports from beside it, and task.pass_reward",
            )
        for table, name in _SET_BY_THE_TRAINER:
            trainers = getattr(rules, name)
            if (written := config.written.get(table, {}).get(name, trainers)) != trainers:
                _logger.warning(
                    "%s.%s is %s; using the trainer's %s", table, name, written, trainers
                )
