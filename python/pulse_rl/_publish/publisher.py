"""The trainer's side of a stream."""

import logging
import multiprocessing.util
import os
import sys
import threading
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeAlias

from pulse_rl import _core
from pulse_rl._arrays.copy_buffer import CopyBuffer
from pulse_rl._arrays.devices import Gpus
from pulse_rl._errors import InvalidArgumentError, PulseError
from pulse_rl._handle import NativeHandle
from pulse_rl._model.casting import Casting, ServingDtype
from pulse_rl._model.side_files import Files, read_files
from pulse_rl._options import check_counts, optional_text
from pulse_rl._publish.exit_status import fail_at_exit
from pulse_rl._publish.sending import Request, Sender
from pulse_rl._publish.transforms import TransformFunction
from pulse_rl._ranks.team import Team, join_team
from pulse_rl._records import Codec, PathLike, Retention, VersionInfo, Weights

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.nn import Module

# As in typeshed: spares a check for None to the many callers who never ask to skip.
MaybeNone: TypeAlias = Any

_logger = logging.getLogger("pulse_rl")

# How long uploads may go on after Ctrl-C, and after an exception on a rank of a sharded trainer,
# whose peers may never come to close.
_INTERRUPT_GRACE_SECONDS = 1.0
_RANK_GRACE_SECONDS = 30.0


class Receipt:
    """A version whose weights have been read. It may outlive its publisher."""

    def __init__(self, native: _core.Receipt) -> None:
        self._native = native
        self._process = os.getpid()
        info = self.info
        self.version = info.version
        self.step = info.step
        self.digest = info.digest
        self.encode_seconds = native.encode_seconds()
        self.starts_anchor = native.starts_anchor()

    @property
    def info(self) -> VersionInfo:
        """Its `bytes` and `time` are final once the version is committed."""
        return VersionInfo(**self._native.info())

    def done(self) -> bool:
        """Whether `wait` would return or raise at once."""
        return self._native.done()

    def wait(self, timeout: float | None = None) -> VersionInfo:
        """Returns once readers can see the version, or raises why they will not."""
        check_counts(timeout=timeout)
        if os.getpid() != self._process:
            raise InvalidArgumentError("this receipt was made before a fork")
        return VersionInfo(**self._native.wait(timeout))

    def __repr__(self) -> str:
        return f"Receipt(version={self.version}, step={self.step})"


class Publisher:
    """Writes versions of a model to a stream, building on its newest.

    Calls return once the weights are read. Uploads go on behind, through any outage of the store.
    A failure that cannot pass is raised by the next call or by `close`, which also runs at exit.
    It keeps one copy of the served weights, and keeps other publishers off the stream.

    Args:
        stream: A folder, or a bucket such as s3://bucket/prefix.
        base: A model that workers already have: "hf://ORG/NAME[@REVISION]", a checkpoint, or
            "STREAM@VERSION" for a fork. A new stream stores its full copies as patches on it.
        key: A file from `keygen`, to sign with.
        dtype: What weights are cast to. "auto" casts a module of F32 master weights to BF16, and
            nothing else; None never casts. A module's buffers and F32 layers are never cast.
        keep_dtype: Shell patterns for other names that are not cast.
        transform: Maps each (name, tensor), after the cast, to those that the engine loads.
        side_files: A checkpoint folder, a tokenizer, {name: bytes or path}, or a list of
            those. A transformers or PEFT model brings its own configuration.
        merge_adapters: Publish a PEFT model merged, where the default is its adapter alone.
        group: The ranks of a sharded trainer, each of which makes the same calls.
        group_timeout: Seconds that a rank waits for the others to join a call.
        anchor_every: Versions between full copies. 0 goes by the bytes sent since the last.
        retention: The policy to record in the stream. None keeps the one that it has.
        collect_garbage: Enforce the policy in the background.
        state: A folder that keeps the copy of the weights across restarts, in place of memory.
        mirror_on_gpu: Keep that copy of CUDA tensors on their GPUs, in place of pinned host memory.
            Only changes then cross the bus.
        spool: A folder for uploads that wait.
        max_pending: Versions that may wait for the store before `publish` blocks.
        skip_when_behind: Skip a step in place of blocking.
        skip_in_outage: Skip a step in place of blocking, but only while the store fails or is
            silent.
        takeover: Replace another writer, even a running one, where that would raise FencedError.
        single_writer: Vouches for a store that ignores conditional writes.
        sha256: Also store the SHA-256 of all weights, which readers check.
        buffer_bytes: The buffer, on their own device, that tensors cross when cast or strided.
        metrics: Where rank 0 exports Prometheus metrics: HOST:PORT, or a file that ends in .prom.
        threads: 0 is one for each core, up to 16.
        transfers: Objects that move at once.
    """

    def __init__(
        self,
        stream: PathLike,
        *,
        base: PathLike | None = None,
        key: PathLike | None = None,
        codec: Codec = "context",
        dtype: ServingDtype = "auto",
        keep_dtype: str | list[str] | tuple[str, ...] = (),
        transform: TransformFunction | None = None,
        side_files: Files = (),
        merge_adapters: bool = False,
        group: "ProcessGroup | None" = None,
        group_timeout: float = 1800.0,
        anchor_every: int = 0,
        retention: Retention | None = None,
        collect_garbage: bool = False,
        state: PathLike | None = None,
        mirror_on_gpu: bool = False,
        spool: PathLike | None = None,
        max_pending: int = 2,
        skip_when_behind: bool = False,
        skip_in_outage: bool = False,
        takeover: bool = False,
        single_writer: bool = False,
        sha256: bool = False,
        buffer_bytes: int = 64 << 20,
        metrics: PathLike | None = None,
        threads: int = 0,
        transfers: int = 8,
    ) -> None:
        team = join_team(group, group_timeout)
        with team.starting() as undo:
            check_counts(
                anchor_every=anchor_every,
                max_pending=max_pending,
                threads=threads,
                transfers=transfers,
            )
            if mirror_on_gpu and state is not None:
                raise InvalidArgumentError(
                    "the mirror is on the GPU or in the state folder, not both"
                )
            if base is not None and not os.fspath(base):
                raise InvalidArgumentError("base is empty; pass None for a stream with no base")
            casting = Casting(dtype, keep_dtype)
            buffer = CopyBuffer(buffer_bytes)
            files = read_files(side_files)
            policy = None if retention is None else (retention.versions, retention.anchors)
            # In no local variable, through which a traceback would keep its state folder locked.
            self._handle = NativeHandle(
                "publisher",
                _core.Publisher(
                    _core.Stream(os.fspath(stream), transfers),
                    codec=codec,
                    sha256=sha256,
                    key=key,
                    anchor_every=anchor_every,
                    retention=policy,
                    collect_garbage=collect_garbage,
                    state=state,
                    spool=spool,
                    takeover=takeover,
                    single_writer=single_writer,
                    max_pending=max_pending,
                    skip_when_behind=skip_when_behind,
                    skip_in_outage=skip_in_outage,
                    collective=team.collective,
                    mirror_on_gpu=mirror_on_gpu,
                    threads=threads,
                    base=base,
                    metrics=optional_text("metrics", metrics),
                ),
            )
            undo.callback(self._handle.close)
        self._team = team
        self._keep_dtype = [keep_dtype] if isinstance(keep_dtype, str) else list(keep_dtype)
        self._sender = Sender(casting, transform, files, merge_adapters, buffer, Gpus(), team)
        # Unlike atexit, this also runs when a multiprocessing child ends, and never after a fork.
        self._finalizer = multiprocessing.util.Finalize(
            self, _close_unattended, (self._handle, team), exitpriority=0
        )

    def publish(
        self,
        weights: Weights,
        *,
        step: int | None = None,
        metadata: Mapping[str, object] | None = None,
        like: "Module | None" = None,
        aliases: Mapping[str, str] | None = None,
        anchor: bool = False,
        full: bool = False,
        last: bool = False,
    ) -> Receipt | MaybeNone:
        """Reads a module, a state dict or an iterator of (name, tensor) as the next version.

        An iterator is always drained, and may reuse a tensor's memory for the next. Returns None
        only if `skip_when_behind` or `skip_in_outage` skipped the step.

        Args:
            step: The version's label; by default the last one plus one.
            metadata: Stored with the version, as text.
            like: The module whose parameters an iterator exports. The version is then the one that
                the module would give: its casts, ties, buffers, checkpoint names and configuration.
            aliases: Tied names, each to the name that holds its bytes. Only an iterator needs it.
            anchor: Upload a full copy as well.
            full: Upload a full copy and no patch. It needs no base, and nor do later ones.
            last: This is the run's result. It is never skipped, and waits out an outage only for as
                long as `close` does.
        """
        version = _version_options(step, metadata, anchor, full, last)
        request = Request(weights, like, aliases or {}, version)
        with self._handle.use() as (native, cancel):
            receipt = self._sender.send(native, request, cancel)
        return None if receipt is None else Receipt(receipt)

    def publish_checkpoint(
        self,
        checkpoint: PathLike,
        *,
        step: int | None = None,
        metadata: Mapping[str, object] | None = None,
        anchor: bool = False,
        full: bool = False,
        dtype: ServingDtype = None,
    ) -> Receipt:
        """Publishes a safetensors file or folder, and waits for the commit.

        The files go byte for byte, unless `dtype` casts them. It spares the names in `keep_dtype`.
        """
        cast = self._checkpoint_cast(dtype)
        version = _version_options(step, metadata, anchor, full, last=False)
        with self._handle.use() as (native, cancel):
            return Receipt(native.publish_checkpoint(checkpoint, version, *cast, cancel))

    def publish_checkpoints(
        self,
        checkpoints: Iterable[PathLike],
        *,
        metadata: Mapping[str, object] | None = None,
        dtype: ServingDtype = None,
    ) -> list[Receipt]:
        """Publishes checkpoints in step order, except those that the stream already has."""
        if isinstance(checkpoints, str | os.PathLike):
            raise InvalidArgumentError("give a list of checkpoints, such as a folder's glob")
        cast = self._checkpoint_cast(dtype)
        version = _version_options(None, metadata, anchor=False, full=False, last=False)
        with self._handle.use() as (native, cancel):
            receipts = native.publish_checkpoints(list(checkpoints), version, *cast, cancel)
        return [Receipt(receipt) for receipt in receipts]

    def _checkpoint_cast(self, dtype: ServingDtype) -> tuple[str | None, list[str]]:
        if self._team.collective is not None:
            raise InvalidArgumentError("publish a checkpoint from a publisher that has no group")
        return Casting(dtype, ()).dtype, self._keep_dtype

    def flush(self) -> None:
        """Waits for every upload, and raises a failure that no call has raised yet."""
        with self._handle.use() as (native, cancel):
            self._team.meet("flush", cancel)
            native.flush(cancel)

    def close(self) -> None:
        """Flushes, and frees the copy of the weights.

        It raises once an outage has held it up for five minutes, or for PULSE_STORE_PATIENCE
        seconds. That, or Ctrl-C, drops what is not yet committed.
        """
        self._finalizer.cancel()
        self._sender.release()
        _close(self._handle, self._team, grace=None)

    def __enter__(self) -> "Publisher":
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        if error is None:
            self.close()
        else:
            self._finalizer.cancel()
            self._sender.release()
            _close_after(error, self._handle, self._team)


def _version_options(
    step: int | None, metadata: Mapping[str, object] | None, anchor: bool, full: bool, last: bool
) -> _core.VersionOptions:
    check_counts(step=step)
    text = {name: str(value) for name, value in (metadata or {}).items()}
    return _core.VersionOptions(step, text, anchor, full, last)


def _close(
    handle: NativeHandle[_core.Publisher], team: Team, grace: float | None, crashed: bool = False
) -> None:
    if not handle.usable:
        return
    try:
        with handle.use() as (native, cancel):
            if grace is not None:
                cancel.cancel_after(grace)
            try:
                team.meet("close", cancel)
            except BaseException:
                cancel.cancel()
                with suppress(PulseError):
                    native.close(cancel, crashed)
                raise
            native.close(cancel, crashed)
    finally:
        handle.close()
        team.leave()


def _close_after(
    error: BaseException | None, handle: NativeHandle[_core.Publisher], team: Team
) -> None:
    """Closes where a new exception would hide `error`, or have no one to catch it."""
    grace = None
    if isinstance(error, KeyboardInterrupt):
        grace = _INTERRUPT_GRACE_SECONDS
    elif error is not None and team.collective is not None:
        grace = _RANK_GRACE_SECONDS
    try:
        _close(handle, team, grace, crashed=error is not None)
    except PulseError as failure:
        if error is None or isinstance(error, SystemExit):
            fail_at_exit(failure)
        else:
            _logger.error("the publisher closed with versions that may be unpublished: %s", failure)


def _close_unattended(handle: NativeHandle[_core.Publisher], team: Team) -> None:
    """Closes a publisher that was dropped, or is still open at exit."""
    if threading.current_thread() is not threading.main_thread():
        # The garbage collector may be running on a thread that closing waits for.
        threading.Thread(target=_close_after, args=(None, handle, team), daemon=False).start()
        return
    script_is_ending = multiprocessing.util.is_exiting() and not hasattr(sys, "ps1")
    _close_after(getattr(sys, "last_value", None) if script_is_ending else None, handle, team)
