"""Stages versions for a live model."""

import os
from typing import TYPE_CHECKING, Literal, TypeAlias, get_args

from pulse_rl import _core
from pulse_rl._errors import InvalidArgumentError, TimedOutError, UnavailableError
from pulse_rl._handle import NativeHandle
from pulse_rl._options import (
    Places,
    Trust,
    check_counts,
    open_stream,
    reader_options,
    reporting,
    selector,
)
from pulse_rl._ranks.team import Team, join_team
from pulse_rl._receive.target import Target
from pulse_rl._receive.update import Update
from pulse_rl._records import PathLike, Weights

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Base: TypeAlias = Literal["mirror", "target", "none"]


class Subscriber:
    """Follows a stream for an engine that keeps serving while the next version is staged.

    Patches are decoded against a base: by default a mirror, which is one copy of the weights.

    Args:
        stream: A folder, s3://bucket/prefix or an http(s) address. Given a list of replicas, it
            reads the first that works and is up to date.
        trust: Files of public keys. If given, only what one of them signed is accepted.
        stream_id: If given, only this stream is accepted.
        base: "mirror", or "target" if there is one. With "none" the stream must use a `values`
            codec, and only `apply_to` checks digests.
        target: A module or state dict to use as the base, so that no mirror is kept.
        group: The ranks that share a model, as under FSDP2, each of which makes the same calls.
        group_timeout: Seconds that a rank waits for the others to join a call.
        mirror: A folder that keeps the mirror across restarts, in place of memory.
        seed: Weights to start from: a checkpoint or hf://ORG/NAME, of the stream's base or of some
            version. With no mirror it gives only the base.
        accept_new_stream: Start again from a stream that was recreated or rolled back.
        channel: A pin for `stage` to follow, in place of the newest version.
        skip_non_finite: Pass over versions that have NaN or infinite weights.
        report_to: A folder or bucket prefix in which to report to `pulse status`.
        name: This follower's name in reports and metrics. By default it starts with the host's.
        metrics: Where to export Prometheus metrics: HOST:PORT, or a file that ends in .prom. In a
            group, only rank 0 reports and exports.
        poll: Seconds between looks at the store.
        spool: A folder for downloads.
        stage_bytes: The most memory for decoded changes, past which tensors come whole. With 0, a
            tensor comes whole only if its changes would be larger than it is.
        threads: 0 is one for each core, up to 16.
        transfers: Objects that move at once.
    """

    def __init__(
        self,
        stream: Places,
        *,
        trust: Trust = None,
        stream_id: str | None = None,
        base: Base | None = None,
        target: "Weights | None" = None,
        group: "ProcessGroup | None" = None,
        group_timeout: float = 1800.0,
        mirror: PathLike | None = None,
        seed: PathLike | None = None,
        accept_new_stream: bool = False,
        channel: str | None = None,
        skip_non_finite: bool = False,
        report_to: PathLike | None = None,
        name: str | None = None,
        metrics: PathLike | None = None,
        poll: float = 0.25,
        spool: PathLike | None = None,
        stage_bytes: int = 0,
        threads: int = 0,
        transfers: int = 8,
    ) -> None:
        team = join_team(group, group_timeout)
        with team.starting():
            check_counts(poll=poll, stage_bytes=stage_bytes, threads=threads, transfers=transfers)
            base = _choose_base(base, target, mirror, group)
            self._target = _make_target(target, team)
            if not team.is_leader:
                report_to = metrics = None
            native = _core.Subscriber(
                open_stream(stream, transfers),
                reader_options(
                    trust,
                    stream_id,
                    accept_new_stream,
                    seed,
                    threads,
                    channel=channel,
                    skip_non_finite=skip_non_finite,
                    reporting=reporting(report_to, name, metrics),
                ),
                base=base,
                mirror=mirror,
                spool=spool,
                poll=poll,
                stage_bytes=stage_bytes,
            )
        self._engine = native.engine()
        self._handle = NativeHandle("subscriber", native, _core.Subscriber.free)
        self._update: Update | None = None

    def stage(
        self,
        *,
        version: int | None = None,
        step: int | None = None,
        pin: str | None = None,
        timeout: float | None = None,
    ) -> Update:
        """Waits for the chosen version, or for any newer than the last committed, or for the
        channel to move. It then downloads and verifies it. It writes to no model, and ends the
        previous update. It reads the target, or else a model in host memory that the last update
        was applied to.

        It waits out an outage of the store too. Either wait ends in TimedOutError after `timeout`
        seconds, caused by an UnavailableError if the store was down; 0 looks once. A download goes
        on past the timeout while bytes arrive, and one that is cut off resumes at the next call.
        """
        check_counts(timeout=timeout)
        choice = selector(version, step, pin)
        with self._handle.use() as (native, cancel):
            self._end_update()
            try:
                staged = self._target.stage(
                    native,
                    lambda what, base: native.stage(what, timeout, base, cancel),
                    choice,
                    cancel,
                )
            except TimedOutError as outage:
                message = f"nothing could be staged within {timeout} s: {outage}"
                raise TimedOutError(message) from UnavailableError(str(outage))
            if staged is None:
                raise TimedOutError(f"the version to stage did not appear within {timeout} s")
            self._update = Update(staged, self._handle, self._target)
            return self._update

    @property
    def version(self) -> int | None:
        """The version that the engine holds. While it is None the engine must not serve: before
        the first commit, after a failed write, and after `invalidate`. It never blocks.
        """
        return self._engine.version()

    def invalidate(self) -> None:
        """Says that the engine lost or reloaded its weights. The next `stage` does not wait for a
        newer version, and gives every tensor whole.
        """
        with self._handle.use() as (native, _):
            self._end_update()
            self._target.forget()
            native.invalidate()

    def close(self) -> None:
        """Frees the mirror. Stops a `stage` that another thread is in, with CancelledError."""
        self._handle.close()
        self._end_update()
        if not self._handle.forked:  # A child must stay off its parent's connections.
            self._target.close()

    def __enter__(self) -> "Subscriber":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _end_update(self) -> None:
        if self._update is not None:
            self._update.discard()
            self._update = None


def _make_target(base: "Weights | None", team: Team) -> Target:
    if team.group is None:
        return Target(base)
    from pulse_rl._receive.sharded_target import ShardedTarget  # It imports PyTorch.

    return ShardedTarget(base, team)


def _choose_base(base: Base | None, target: object, mirror: object, group: object) -> Base:
    if base is None:
        base = "mirror" if target is None else "target"
    if base not in get_args(Base):
        raise InvalidArgumentError(f'base is "mirror", "target" or "none", not {base!r}')
    if not isinstance(mirror, str | os.PathLike | None):
        raise InvalidArgumentError(f'mirror is a folder, not {mirror!r}; base="none" keeps none')
    if target is not None and mirror is not None:
        raise InvalidArgumentError("a subscriber has a target or a mirror, not both")
    if (base == "target") != (target is not None):
        raise InvalidArgumentError('base="target" needs a target, and no other base takes one')
    if base == "none" and mirror is not None:
        raise InvalidArgumentError('base="none" keeps no mirror, so give it no folder')
    if base == "none" and group is not None:
        raise InvalidArgumentError(
            'a group needs a mirror or a target, and base="none" has neither'
        )
    return base
