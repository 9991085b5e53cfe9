"""The validator: checks its share of the uploads, and publishes verdicts and scores."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path

from pulse_rl._errors import PulseError
from pulse_rl._rl.roles.background import Background
from pulse_rl._rl.roles.config import Config
from pulse_rl._rl.roles.events import OnEvent
from pulse_rl._rl.roles.member import Member
from pulse_rl._rl.roles.validating.checker import Checker
from pulse_rl._rl.roles.validating.downloader import Downloader
from pulse_rl._rl.roles.validating.rival_sample import sampled_votes
from pulse_rl._rl.roles.validating.stand_in import StandIn
from pulse_rl._rl.roles.validating.verdict_store import VerdictStore
from pulse_rl._rl.roles.verdicts import Verdict


class Validator:
    """Closing `stack` stops it."""

    def __init__(self, config: Config, key_file: Path, report: OnEvent, stack: ExitStack) -> None:
        self._settings = settings = config.settings
        self.member = member = Member("validator", config, key_file, stack)
        self._bucket, self._feed = member.bucket, member.feed
        self._report = report
        self._background = Background(self._bucket)
        stack.callback(self._background.close)
        self._verdicts = VerdictStore(member.key, self._background, self._announce)
        stand_in = StandIn(self._bucket, member.name, settings.validator.patience)
        self._downloader = Downloader(
            self._feed, self._verdicts.has_verdict, stand_in, self._background, settings.poll
        )
        votes_of = partial(sampled_votes, settings.validator.compare, member.current_copy)
        self._checker = Checker(settings.validator, settings.tolerances, member.sampler, votes_of)
        self._retries = member.retries(self._wait)
        self._joined = False

    def run(self) -> None:
        while not self._has_joined():
            self._wait(self._settings.poll)
        self._retries.for_ever(self._check_next)

    def work(self) -> bool:
        """Checks one upload, if one waits."""
        self._background.raise_failure()
        return self._has_joined() and self._retries.once(self._check_next)

    def _wait(self, seconds: float) -> None:
        self._background.wait(seconds)
        self._background.raise_failure()

    def _check_next(self) -> bool:
        download = self._downloader.take()
        if download is None:
            self._load_newest()
        elif download.window.number in self._feed.open:
            try:
                verdict, logprobs = self._checker.check(download)
            except PulseError:
                self._downloader.retry_later(download.upload_id)
                raise
            self._verdicts.record(verdict, download.body, logprobs)
        return download is not None

    def _has_joined(self) -> bool:
        self._joined = self._joined or self._bucket.retry(self._join)
        return self._joined

    def _join(self) -> bool:
        """If there is a run, reads this validator's earlier verdicts and starts its threads."""
        self._feed.refresh()
        if self._feed.newest is None:
            return False
        self._verdicts.load(self._feed.newest.run)
        self._background.repeat(self._downloader.poll)
        self._background.repeat(self._publish_scores)
        return True

    def _publish_scores(self) -> None:
        assert self._feed.newest is not None
        self._verdicts.publish_scores(self._feed.newest, self._settings.windows.keep)

    def _load_newest(self) -> None:
        """Loads the newest version while the workers are still generating on it."""
        newest = list(self._feed.open.values())[-1]
        if (name := self.member.name) not in newest.validators:
            self._bucket.warn(f"the key {name} is not in the trainer's keys.validators")
        self.member.sampler(newest)

    def _announce(self, verdict: Verdict) -> None:
        names = ("window", "worker", "version", "accepted", "rejected", "reason", "detail")
        self._report({"event": "verdict", **{name: getattr(verdict, name) for name in names}})
