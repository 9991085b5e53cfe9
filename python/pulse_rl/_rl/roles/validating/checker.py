"""Turns an upload into a verdict."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

from pulse_rl._rl.decoding import Tokens
from pulse_rl._rl.proof import (
    Claim,
    Passed,
    Rejection,
    Tolerances,
    check_group,
    check_text,
    drift_of,
)
from pulse_rl._rl.roles.settings import ValidatorSettings
from pulse_rl._rl.roles.uploads import (
    Rejected,
    Response,
    claims_of,
    max_upload_bytes,
    pack_logprobs,
    sha256,
    unpack,
)
from pulse_rl._rl.roles.validating.downloader import Download
from pulse_rl._rl.roles.verdicts import GroupRewards, Verdict
from pulse_rl._rl.roles.windows import Assignment, Window
from pulse_rl._rl.rollouts import Sampler
from pulse_rl._rl.votes import Vote

VotesOf: TypeAlias = Callable[[Sampler, Tokens, Sequence[tuple[Claim, Passed]]], list[Vote]]


class Checked(NamedTuple):
    verdict: Verdict
    logprobs: bytes  # The validator's own, for the accepted groups.


class Checker:
    def __init__(
        self,
        settings: ValidatorSettings,
        tolerances: Tolerances,
        sampler_at: Callable[[Window], Sampler],
        votes_of: VotesOf = lambda *_: [],
    ) -> None:
        self._settings = settings
        self._tolerances = tolerances
        self._sampler_at = sampler_at
        self._votes_of = votes_of

    def check(self, download: Download) -> Checked:
        """Accepts only groups that went through the model."""
        window, rules = download.window, download.window.rules
        verdict = partial(
            Verdict,
            run=window.run,
            window=window.number,
            worker=download.worker,
            version=window.version,
            sha256="" if download.body is None else sha256(download.body),
            bytes=download.size,
        )
        checked: list[int] = []
        try:
            if download.body is None:
                limit = max_upload_bytes(rules)
                raise Rejected("oversized", f"it has {download.size} bytes, and may have {limit}")
            groups = unpack(download.body, window, download.worker)
            sampler, assignments = self._sampler_at(window), window.assignments(download.worker)
            claims = list(map(claims_of, assignments, groups))
            _check_texts(sampler, claims)
            passed, first = self._check_groups(sampler, assignments, claims, checked)
        except Rejected as rejected:
            refusal = verdict(
                accepted=0,
                rejected=rules.groups * rules.rollouts,
                checked=tuple(checked),
                reason=rejected.reason,
                detail=rejected.detail,
            )
            return Checked(refusal, b"")
        logprobs = pack_logprobs(one.logprobs for group in passed.values() for one in group)
        acceptance = verdict(
            accepted=len(passed) * rules.rollouts,
            rejected=(rules.groups - len(passed)) * rules.rollouts,
            checked=tuple(checked),
            reason=first.reason if first else "",
            detail=first.detail if first else "",
            groups=_rewards(sampler, assignments, groups, passed),
            logprobs_sha256=sha256(logprobs),
            votes=self._votes(sampler, assignments, claims, passed),
        )
        return Checked(acceptance, logprobs)

    def _votes(
        self,
        sampler: Sampler,
        assignments: Sequence[Assignment],
        claims: Sequence[Sequence[Claim]],
        passed: Mapping[int, Sequence[Passed]],
    ) -> tuple[Vote, ...]:
        votes: list[Vote] = []
        for group, own in passed.items():
            prompt = sampler.prompt_tokens(sampler.task.train[assignments[group].problem])
            votes += self._votes_of(sampler, prompt, list(zip(claims[group], own, strict=True)))
        return tuple(votes)

    def _check_groups(
        self,
        sampler: Sampler,
        assignments: Sequence[Assignment],
        claims: Sequence[Sequence[Claim]],
        checked: list[int],
    ) -> tuple[dict[int, list[Passed]], Rejected | None]:
        """Returns the groups that pass and the first failure, or raises if too many fail.

        It adds each group that it checks to `checked`.
        """
        allowance = int(self._settings.forgive * sum(map(len, claims)))
        passed: dict[int, list[Passed]] = {}
        failures: list[Rejected] = []
        for group, assignment in enumerate(assignments):
            checked.append(group)
            prompt = sampler.prompt_tokens(sampler.task.train[assignment.problem])
            findings = check_group(sampler, prompt, claims[group], self._tolerances)
            failures += [
                _rejected(group, index, one)
                for index, one in enumerate(findings)
                if isinstance(one, Rejection)
            ]
            if len(failures) > allowance:
                raise failures[0]
            passes = [one for one in findings if isinstance(one, Passed)]
            if len(passes) == len(findings):
                passed[group] = passes
        return passed, next(iter(failures), None)


def _check_texts(sampler: Sampler, claims: Sequence[Sequence[Claim]]) -> None:
    """These need no forward pass, and allow for no drift, so one failure rejects the upload."""
    for group, members in enumerate(claims):
        for claim in members:
            if (rejection := check_text(sampler, claim)) is not None:
                raise _rejected(group, claim.index, rejection)


def _rewards(
    sampler: Sampler,
    assignments: Sequence[Assignment],
    groups: Sequence[Sequence[Response]],
    passed: Mapping[int, Sequence[Passed]],
) -> tuple[GroupRewards, ...]:
    attempts = [
        (sampler.task.train[assignments[group].problem], sampler.text(response.tokens))
        for group in passed
        for response in groups[group]
    ]
    scores = iter(sampler.task.score(attempts))
    rewarded = []
    for group in passed:
        own = [next(scores) for _ in groups[group]]
        rewards = tuple(float(score.reward) for score in own)
        correct = tuple(bool(score.correct) for score in own)
        errors = tuple(score.error for score in own)
        drift = drift_of([one.errors for one in passed[group]])
        rewarded.append(GroupRewards(group, rewards, correct, errors if any(errors) else (), drift))
    return tuple(rewarded)


def _rejected(group: int, index: int, rejection: Rejection) -> Rejected:
    return Rejected(rejection.check, f"group {group}, rollout {index}: {rejection.reason}")
