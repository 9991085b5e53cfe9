"""What a validator signs: a verdict on each upload, and each worker's running score."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from pulse_rl._errors import CorruptError
from pulse_rl._rl.pooling import Drift
from pulse_rl._rl.roles import layout
from pulse_rl._rl.roles.bucket import Bucket
from pulse_rl._rl.votes import Vote


@dataclass(frozen=True)
class GroupRewards:
    """The rewards of an accepted group, and how far it was from the validator's own pass."""

    group: int
    rewards: tuple[float, ...]
    correct: tuple[bool, ...]
    errors: tuple[str, ...] = ()  # For each rollout, why its reward failed; empty if none did.
    drift: Drift = field(default_factory=Drift)


@dataclass(frozen=True)
class Verdict:
    run: str
    window: int
    worker: str
    version: int
    sha256: str  # Of the whole upload; empty if it was too large to read.
    bytes: int
    accepted: int  # Rollouts.
    rejected: int
    checked: tuple[int, ...] = ()  # The groups that went through the model.
    reason: str = ""  # Empty if nothing was rejected.
    detail: str = ""
    groups: tuple[GroupRewards, ...] = ()  # Those accepted.
    logprobs_sha256: str = ""  # Of the validator's own log-probabilities for those groups.
    votes: tuple[Vote, ...] = ()  # Of a sample of those groups' rollouts.

    @property
    def upload_id(self) -> layout.UploadId:
        return layout.UploadId(self.window, self.worker)

    @property
    def total_reward(self) -> float:
        return sum(sum(group.rewards) for group in self.groups)


@dataclass(frozen=True)
class WorkerScore:
    score: int = 0  # Rollouts accepted, less those rejected.
    accepted: int = 0
    rejected: int = 0
    uploads: int = 0
    clean_streak: int = 0  # The latest uploads in a row with nothing rejected.
    total_reward: float = 0.0
    last_window: int = 0


@dataclass(frozen=True)
class Scores:
    run: str
    workers: dict[str, WorkerScore]
    # The same for the windows before `settled_before` alone, whose verdicts may then be deleted.
    settled_before: int
    settled: dict[str, WorkerScore]


def add_up(
    before: Mapping[str, WorkerScore], verdicts: Iterable[Verdict]
) -> dict[str, WorkerScore]:
    scores = dict(before)
    for verdict in sorted(verdicts, key=lambda one: one.window):
        old = scores.get(verdict.worker, WorkerScore())
        scores[verdict.worker] = WorkerScore(
            score=old.score + verdict.accepted - verdict.rejected,
            accepted=old.accepted + verdict.accepted,
            rejected=old.rejected + verdict.rejected,
            uploads=old.uploads + 1,
            clean_streak=0 if verdict.rejected else old.clean_streak + 1,
            total_reward=old.total_reward + verdict.total_reward,
            last_window=verdict.window,
        )
    return scores


def read_verdict(
    bucket: Bucket, run: str, validator: str, upload_id: layout.UploadId
) -> Verdict | None:
    key = layout.verdict(validator, upload_id)
    verdict = bucket.read(Verdict, key, [validator])
    if verdict is not None and (verdict.run, verdict.upload_id) != (run, upload_id):
        raise CorruptError(f"{bucket.location}/{key}: it is a verdict on another upload")
    return verdict
