"""The trainer's side of an adapter."""

import inspect
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from pulse_rl._errors import InvalidArgumentError, PulseError
from pulse_rl._model.classes import is_module
from pulse_rl._publish.publisher import Publisher, Receipt
from pulse_rl._records import PathLike, Weights
from pulse_rl.integrations._kit.described import DescribedModel
from pulse_rl.integrations._kit.metrics import SyncMetrics
from pulse_rl.integrations._kit.options import retention_of
from pulse_rl.integrations._kit.serving import Servers

_logger = logging.getLogger("pulse_rl")

# By stream and thread. Few frameworks run a hook when training raises, so a second try in the same
# process would find the stream held by the first.
_opened: WeakValueDictionary[tuple[str, threading.Thread], Publisher] = WeakValueDictionary()


class WeightSender:
    """Publishes at each of a framework's weight syncs, and reports how that went.

    Making one checks its arguments and touches no store. The stream is opened by the first
    `publish`, and by the first after each `close`.

    Args:
        stream: A folder, or a bucket such as s3://bucket/prefix.
        like: What an iterator's tensors belong to, which gives the version its casts, ties and
            configuration. With a module, they have the module's names, and become what it would
            save. With a transformers configuration or a checkpoint folder they keep their names,
            and a folder's other files, such as its tokenizer, travel too.
        tokenizer: Travels with each version, if it can be saved. `side_files` win over its files.
        sends: False on a rank that only takes part in the iterator's gathers.
        servers: The addresses of vLLM or SGLang servers that have a `Follower` of the stream.
        server_timeout: Seconds that `wait` gives them, after the upload.
        api_key: Their --api-key, if they have one.
        options: Those of `pulse_rl.Publisher`. `retention` may also be a dict of its fields.

    Attributes:
        receipt: That of the last version published, or None.
    """

    def __init__(
        self,
        stream: PathLike,
        *,
        like: Any = None,
        tokenizer: object = None,
        sends: bool = True,
        servers: str | Iterable[str] = (),
        server_timeout: float = 600.0,
        api_key: str | None = None,
        **options: Any,
    ) -> None:
        try:
            inspect.signature(Publisher).bind(stream, **options)
        except TypeError as error:
            raise InvalidArgumentError(f"the publisher's options are wrong: {error}") from None
        if not isinstance(stream, str | os.PathLike) or not os.fspath(stream):
            raise InvalidArgumentError(f"the stream is a folder or a bucket's URL, not {stream!r}")
        self.receipt: Receipt | None = None
        self._stream = os.fspath(stream)
        self._module = like if is_module(like) else None
        is_described = sends and like is not None and self._module is None
        self._described = DescribedModel(like) if is_described else None
        self._tokenizer = tokenizer
        self._sends = sends
        self._servers = Servers(servers, server_timeout, api_key)
        options["retention"] = retention_of(options.get("retention"))
        self._options = options
        self._publisher: Publisher | None = None
        self._metrics = SyncMetrics(self._servers)

    def publish(
        self,
        weights: "Weights | Path",
        *,
        step: int | None = None,
        metadata: Mapping[str, object] | None = None,
        last: bool = False,
    ) -> Receipt | None:
        """As `Publisher.publish`. An iterator is run to its end whatever fails, because other ranks
        wait in its gathers. Returns None if this rank sends nothing, or the step was skipped.
        A Path names a saved checkpoint, which goes as in `Publisher.publish_checkpoint`.

        Each call makes a new version, whether `step` is new, repeats or goes back. So a step does
        not name a version: tell receivers the receipt's `version`.
        """
        if not self._sends:
            _drain(weights)
            return None
        began = time.time()
        try:
            with self._metrics.holding(is_new_sync=True):
                receipt = self._publish(weights, last, step=step, metadata=metadata)
        except Exception:
            with suppress(Exception):
                _drain(weights)
            raise
        if receipt is not None:
            self.receipt = receipt
            self._metrics.published(receipt, began)
        return receipt

    def wait(self) -> None:
        """Returns once the last version is in the store, and each of `servers` generates with it.

        An outage of the store is waited out. The servers then have `server_timeout` seconds, after
        which a TimedOutError names one that is not ready.
        """
        if self.receipt is None:
            return
        with self._metrics.holding(is_new_sync=False):
            self.receipt.wait()
            if self._servers:
                self._servers.wait_for(self.receipt.version)
                self._metrics.served(self.receipt.version)

    def metrics(self) -> dict[str, float]:
        """Figures of the last sync for the framework's logger, under names that start with
        "pulse/". It is empty until a version is published, and never raises.
        """
        return self._metrics.read()

    def close(self) -> None:
        """Waits for the uploads, and frees the stream and the copy of the weights."""
        publisher, self._publisher = self._publisher, None
        if publisher is not None:
            publisher.close()

    def _publish(self, weights: Any, last: bool, **version: Any) -> Receipt | None:
        options = self._options
        are_tensors = isinstance(weights, Iterator | Collection) and not is_module(weights)
        if self._described is not None and are_tensors:
            pairs = weights.items() if isinstance(weights, Mapping) else weights
            weights = self._described.without_ties(pairs)
            if self._publisher is None:
                dtype, kept = options.get("dtype", "auto"), options.get("keep_dtype", ())
                dtype, uncast, weights = self._described.casting_for(weights, dtype)
                uncast += [kept] if isinstance(kept, str) else kept
                options = options | {"dtype": dtype, "keep_dtype": uncast}
        if self._publisher is None:
            self._publisher = self._open(options)
        if isinstance(weights, Path):
            return self._publisher.publish_checkpoint(weights, **version)
        like = None if is_module(weights) else self._module
        return self._publisher.publish(weights, like=like, last=last, **version)

    def _open(self, options: dict[str, Any]) -> Publisher:
        files = [] if self._described is None else [self._described.files]
        if hasattr(self._tokenizer, "save_pretrained"):
            files.append(self._tokenizer)
        options = options | {"side_files": [*files, options.get("side_files", ())]}
        _close_abandoned(self._stream)
        publisher = Publisher(self._stream, **options)
        _opened[self._stream, threading.current_thread()] = publisher
        return publisher


def _drain(weights: object) -> None:
    if isinstance(weights, Iterator):
        deque(weights, maxlen=0)


def _close_abandoned(stream: str) -> None:
    """A run on another live thread may still be training, and keeps its stream."""
    for (its_stream, thread), publisher in list(_opened.items()):
        if its_stream == stream and (thread is threading.current_thread() or not thread.is_alive()):
            try:
                publisher.close()
            except PulseError as error:
                # What it could not send is older than the version that the new run starts with.
                _logger.warning("the last run's publisher closed with an error: %s", error)
