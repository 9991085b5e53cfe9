"""Fills the trainer's buffer, in the background, with what trusted validators have accepted."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import TypeVar

from pulse_rl._errors import CorruptError, UnavailableError, UnsupportedError, UntrustedError
from pulse_rl._rl.proof import Tolerances
from pulse_rl._rl.roles import layout
from pulse_rl._rl.roles.bucket import Bucket, in_parallel
from pulse_rl._rl.roles.events import printable, short_key
from pulse_rl._rl.roles.layout import UploadId
from pulse_rl._rl.roles.training.agreement import Accepted, Decision, decide
from pulse_rl._rl.roles.training.buffer import GroupId, ReplayBuffer
from pulse_rl._rl.roles.training.standings import Standings
from pulse_rl._rl.roles.uploads import Rejected, max_upload_bytes, sha256, unpack, unpack_logprobs
from pulse_rl._rl.roles.verdicts import Verdict, read_verdict
from pulse_rl._rl.roles.windows import Rules, Window
from pulse_rl._rl.rollouts import Rollout, ScoredGroup
from pulse_rl._rl.tasks import Score

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_logger = logging.getLogger("pulse_rl")


class BufferFiller:
    """A group enters once enough trusted validators agree on it, and leaves if another rejects it.

    `prompts` has the tokens of each problem. `on_verdict` is given the validators' joint verdict on
    each upload, before any of its groups can be drawn.
    """

    def __init__(
        self,
        bucket: Bucket,
        validators: Sequence[str],
        prompts: Sequence[tuple[int, ...]],
        buffer: ReplayBuffer[ScoredGroup],
        standings: Standings,
        tolerances: Tolerances,
        on_verdict: Callable[[Verdict], None],
    ) -> None:
        self._bucket = bucket
        self._validators = validators
        self._prompts = prompts
        self._buffer = buffer
        self._standings = standings
        self._tolerances = tolerances
        self._on_verdict = on_verdict
        self._read: set[tuple[str, UploadId]] = set()  # The verdicts, with their validators.
        self._undecided: dict[UploadId, dict[str, Verdict]] = {}  # By validator.
        # Whether each upload was accepted. One is listed only after its groups are in the buffer.
        self.outcomes: Mapping[UploadId, bool] = {}

    def poll(self, windows: Mapping[int, Window]) -> bool:
        """Returns whether an upload was decided."""
        self._read = {pair for pair in self._read if pair[1].window in windows}
        self._undecided = {u: own for u, own in self._undecided.items() if u.window in windows}
        outcomes = {u: ok for u, ok in self.outcomes.items() if u.window in windows}
        self._read_verdicts(windows)
        ready = [
            upload_id
            for upload_id, verdicts in sorted(self._undecided.items())
            if len(verdicts) >= windows[upload_id.window].rules.agreement
        ]
        decided = False
        for upload_id, decision in self._each(partial(self._decide, windows), ready):
            if decision is not None:
                outcomes[upload_id] = self._admit(decision, windows)
                del self._undecided[upload_id]
                decided = True
        if decided:
            self._standings.save()
        self.outcomes = outcomes
        return decided

    def _read_verdicts(self, windows: Mapping[int, Window]) -> None:
        folders = [(validator, w) for validator in self._validators for w in windows.values()]
        unread = [pair for _, found in self._each(self._list_unread, folders) for pair in found]
        read = partial(read_verdict, self._bucket, next(iter(windows.values())).run)
        for (validator, upload_id), verdict in self._each(lambda pair: read(*pair), unread):
            if verdict is None:
                continue
            self._read.add((validator, upload_id))
            if verdict.accepted and not verdict.logprobs_sha256:
                self._bucket.warn(
                    f"ignoring verdicts that validator {short_key(validator)} made with 0.1.0, "
                    "which did not check every group; upgrade it"
                )
            elif upload_id in self.outcomes:
                _warn_of_rejection(verdict)
                self._buffer.withdraw(upload_id, keep={one.group for one in verdict.groups})
            else:
                self._undecided.setdefault(upload_id, {})[validator] = verdict

    def _decide(self, windows: Mapping[int, Window], upload_id: UploadId) -> Decision | None:
        """None while too few of the validators' copies can be read."""
        window, signed = windows[upload_id.window], self._undecided[upload_id]
        accepted = []
        if all(verdict.accepted for verdict in signed.values()):
            copies = self._each(lambda one: self._download(window, *one), list(signed.items()))
            accepted = [groups for _, groups in copies][: window.rules.agreement]
            if len(accepted) < window.rules.agreement:
                return None
        return decide(list(signed.values()), accepted, window.rules, self._tolerances)

    def _admit(self, decision: Decision, windows: Mapping[int, Window]) -> bool:
        verdict, standings = decision.verdict, self._standings
        if standings.admits(verdict):
            votes = {name: own.votes for name, own in self._undecided[verdict.upload_id].items()}
            agreement = windows[verdict.window].rules.agreement
            standings.count(verdict, decision.failed, min(windows), votes, agreement)
            if not standings.admits(verdict):
                self._buffer.withdraw_worker(verdict.worker)
        if verdict.accepted and not standings.admits(verdict):
            decision = decision.refused("suspended", "its key was suspended")
        _warn_of_rejection(decision.verdict)
        _warn_of_failed_rewards(decision.verdict)
        self._on_verdict(decision.verdict)
        assignments = windows[verdict.window].assignments(verdict.worker)
        self._buffer.add(
            {
                GroupId(*verdict.upload_id, group): ScoredGroup(
                    self._prompts[assignments[group].problem],
                    rollouts,
                    tuple(map(Score, scored.rewards, scored.correct)),
                )
                for group, (scored, rollouts) in decision.groups.items()
            }
        )
        return bool(decision.groups)

    def _list_unread(self, folder: tuple[str, Window]) -> list[tuple[str, UploadId]]:
        validator, window = folder
        missing = {
            upload_id
            for upload_id in window.upload_ids()
            if (validator, upload_id) not in self._read
        }
        keys = self._bucket.keys(layout.verdicts(validator, window.number)) if missing else []
        return [
            (validator, upload_id)
            for upload_id in sorted(missing & set(map(layout.upload_id_of, keys)))
        ]

    def _download(self, window: Window, validator: str, verdict: Verdict) -> dict[int, Accepted]:
        upload_id, rules = verdict.upload_id, window.rules
        copy_hash, own_hash = verdict.sha256, verdict.logprobs_sha256
        body = self._get_signed(layout.accepted(validator, upload_id, copy_hash), copy_hash, rules)
        own = self._get_signed(layout.logprobs(validator, upload_id, own_hash), own_hash, rules)
        try:
            responses = unpack(body, window, verdict.worker)
            for one in verdict.groups:
                sizes = {len(one.rewards), len(one.correct), rules.rollouts}
                if not 0 <= one.group < rules.groups or len(sizes) > 1:
                    raise Rejected("malformed", f"group {one.group} does not fit the window")
            lengths = [len(r.tokens) for one in verdict.groups for r in responses[one.group]]
            logprobs = iter(unpack_logprobs(own, lengths))
        except Rejected as rejected:
            raise CorruptError(f"{layout.verdict(validator, upload_id)}: {rejected}") from None
        return {
            one.group: Accepted(
                one, tuple(Rollout(r.tokens, next(logprobs)) for r in responses[one.group])
            )
            for one in verdict.groups
        }

    def _get_signed(self, key: str, signed_sha256: str, rules: Rules) -> bytes:
        body = self._bucket.get(key, max_upload_bytes(rules))
        if body is None or sha256(body) != signed_sha256:
            raise CorruptError(f"{key} is missing, or is not what its verdict signs")
        return body

    def _each(
        self, call: Callable[[_Item], _Result], items: Sequence[_Item]
    ) -> Iterator[tuple[_Item, _Result]]:
        """Leaves out an item that fails, so that it holds up no other. The next poll asks again."""

        def attempt(item: _Item) -> list[tuple[_Item, _Result]]:
            try:
                return [(item, call(item))]
            except (CorruptError, UnavailableError, UnsupportedError, UntrustedError) as error:
                self._bucket.warn(f"cannot use a verdict yet: {error}")
                return []

        return chain.from_iterable(in_parallel(attempt, items))


def _warn_of_rejection(verdict: Verdict) -> None:
    if verdict.rejected:
        _logger.warning(
            "window %d: rejected %d rollouts of worker %s (%s): %s",
            *(verdict.window, verdict.rejected, short_key(verdict.worker)),
            *(verdict.reason, verdict.detail),
        )


def _warn_of_failed_rewards(verdict: Verdict) -> None:
    """The validator has logged each one, but on a machine that the operator may never see."""
    failed = [
        (one.group, index, error)
        for one in verdict.groups
        for index, error in enumerate(one.errors)
        if error
    ]
    for group, index, error in failed[:1]:
        _logger.warning(
            "window %d: the reward failed on %d rollouts of worker %s, first on group %d, rollout "
            "%d: %s. `pulse-rl rollouts --window %d` prints them",
            *(verdict.window, len(failed), short_key(verdict.worker), group, index),
            *(printable(error), verdict.window),
        )
