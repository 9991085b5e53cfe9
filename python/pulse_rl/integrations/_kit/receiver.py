"""The engine's side of an adapter."""

import logging
import os
from collections.abc import Iterable, Iterator
from concurrent import futures
from functools import partial
from typing import TYPE_CHECKING

from pulse_rl._errors import CancelledError, InvalidArgumentError, LocalIOError
from pulse_rl._options import Trust, check_counts, key_files
from pulse_rl._records import Arrival, PathLike, WholeTensor
from pulse_rl.integrations._in_place.host import Source

if TYPE_CHECKING:
    import torch

    from pulse_rl.integrations._kit.whole_staging import MirroredTensor, WholeVersion

_logger = logging.getLogger("pulse_rl")

_OUTAGE_CHECK_SECONDS = 5.0
# How often one tensor's version is staged again, if the host's service dies or moves on.
_RESTAGINGS = 2


class WeightReceiver:
    """Stages a version in the background, and hands it out as whole PyTorch tensors.

    All receivers of a stream on one host share a service, which downloads each version once and
    keeps the only mirror. It holds one version at a time. A receiver that wants another waits until
    the rest have read theirs, or have left it unread for 30 seconds.

    Making one touches no store. One thread at a time may use it.

    Args:
        stream: A folder or a bucket's URL.
        mirror: A folder for the hosts' mirrors, in place of memory. Each host takes a subfolder.

    The other arguments are those of `pulse_rl.Subscriber`.
    """

    def __init__(
        self,
        stream: PathLike,
        *,
        trust: Trust = None,
        stream_id: str | None = None,
        accept_new_stream: bool = False,
        mirror: PathLike | None = None,
        seed: PathLike | None = None,
        spool: PathLike | None = None,
        threads: int = 0,
    ) -> None:
        # Not at the top: the host's service imports this package, and must not import PyTorch.
        from pulse_rl.integrations._in_place.staging import Stager
        from pulse_rl.integrations._kit.whole_staging import start_whole

        source = Source(
            os.fspath(stream),
            trust=[os.fspath(file) for file in key_files(trust)] or None,
            stream_id=stream_id,
            accept_new_stream=accept_new_stream,
            mirror=None if mirror is None else os.fspath(mirror),
            seed=None if seed is None else os.fspath(seed),
            spool=None if spool is None else os.fspath(spool),
            threads=threads,
        )
        source.open()  # So that a bad option is refused at start-up.
        self._stager = Stager(source, _logger)
        self._start = partial(start_whole, self._stager)
        self._staging: futures.Future[WholeVersion] | None = None
        self._stagings = 0  # Calls of `stage` and `close`, each of which ends any reading.
        self._has_warned = False
        self._delivered: dict[str, MirroredTensor] = {}  # By the last `tensors`, if it ended.

    def stage(self, version: int, *, digest: str | None = None) -> None:
        """Starts to get exactly that version, in place of any other, and returns at once.

        Args:
            version: That of the sender's receipt. It has a minute to appear in the stream.
            digest: The receipt's too. A version with other weights is then refused.
        """
        self._staging = self._start(version, digest)
        self._stagings += 1
        self._has_warned = False

    def wait(self, timeout: float | None = None) -> Arrival | None:
        """Returns once the version is verified and in the host's mirror, or raises why it is not.
        It waits out an outage of the store. Returns None if `timeout` seconds pass first.
        """
        check_counts(timeout=timeout)
        if timeout is not None and not self._has_ended_within(timeout):
            return None
        return self._staged().arrival

    def tensors(
        self,
        *,
        device: "torch.device | str" = "cpu",
        changed_only: bool = False,
        order: Iterable[str] = (),
    ) -> Iterator[WholeTensor]:
        """Waits for the version, and yields (name, tensor). Each is a copy, which is the caller's.

        The host stays at the version until the iterator has ended or is closed.

        Args:
            device: Where the copies are made.
            changed_only: Leave out those that the last call gave with the same bytes, if it was
                read to its end. This is only for an engine that still has them all.
            order: Names that come first, in this order. The rest are sorted by name.
        """
        version = self._staged()
        before, self._delivered = self._delivered if changed_only else {}, {}
        names = dict.fromkeys([*(n for n in order if n in version.tensors), *version.tensors])
        stagings = self._stagings
        try:
            for name in names:
                if before.get(name) != version.tensors[name]:
                    yield WholeTensor(name, self._copy(name, device))
                    if self._stagings != stagings:
                        raise CancelledError("`stage` or `close` has ended this reading")
            self._delivered = version.tensors
        finally:
            if self._stagings == stagings:
                self._stager.release()

    def close(self) -> None:
        """The host keeps its mirror for ten minutes more, or PULSE_MIRROR_LINGER seconds."""
        self._stagings += 1
        self._staging = None
        self._stager.close(may_come_back=True)

    def __enter__(self) -> "WeightReceiver":
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def _job(self) -> "futures.Future[WholeVersion]":
        if self._staging is None:
            raise InvalidArgumentError("no version is staged; call `stage` first")
        return self._staging

    def _has_ended_within(self, seconds: float) -> bool:
        has_ended = bool(futures.wait([self._job()], seconds).done)
        if not has_ended and not self._has_warned and (cause := self._stager.outage):
            self._has_warned = True
            _logger.warning("waiting for the store: %s", cause)
        return has_ended

    def _staged(self) -> "WholeVersion":
        while not self._has_ended_within(_OUTAGE_CHECK_SECONDS):
            pass
        return self._job().result()

    def _copy(self, name: str, device: "torch.device | str") -> "torch.Tensor":
        restagings = 0
        while (tensor := self._job().result().copy(name, device)) is None:
            lost = self._job().result().arrival
            if restagings == _RESTAGINGS:
                raise LocalIOError(f"the host's PULSE service keeps losing version {lost.version}")
            restagings += 1
            self._staging = self._start(lost.version, lost.digest)
            self._staged()
        return tensor
