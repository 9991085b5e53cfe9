"""Pulls a version into one folder for all the engines' ranks on a host, while they generate.

Any rank may leave a request in the folder and look for its outcome. The first to take the folder's
lock serves the requests on a thread, with one `Puller`. If its process ends, the next rank that
looks takes over.
"""

import fcntl
import json
import os
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import IO, Any

from pulse_rl import _core
from pulse_rl._errors import CorruptError, LocalIOError, PulseError, TimedOutError, error_class
from pulse_rl._receive.puller import Puller
from pulse_rl._records import Arrival, PathLike, VersionInfo

_REQUEST, _OUTCOME, _LOCK = "pulse-request.json", "pulse-outcome.json", "pulse.lock"
_POLL_SECONDS = 0.05
# How long an outage keeps the thread from seeing a newer request, which may name another store.
_OUTAGE_SECONDS = 5.0


def checkpoint_in(folder: PathLike) -> Path:
    return Path(folder, "checkpoint")


def request_for(
    stream: str, info: VersionInfo, folder: PathLike, reader: Mapping[str, Any]
) -> dict[str, Any]:
    """Plain values, for all the ranks of one sync. `reader` has options of `Puller`."""
    return {
        "number": time.time_ns(),
        "stream": stream,
        "folder": os.fspath(folder),
        "version": info.version,
        "digest": info.digest,
        # The digest decides, so the folder may be left from a stream that has been deleted.
        "reader": {**reader, "stream_id": info.stream_id, "accept_new_stream": True},
    }


def last_look(request: Mapping[str, Any]) -> dict[str, Any]:
    """To be sent once the engines say that they have the version. An engine answers for only some
    of its ranks, and any other would go on to load what its folder had before. So at this look each
    rank waits for its host, and must make a failure known.
    """
    return {**request, "is_last_look": True}


def is_last_look(request: Mapping[str, Any]) -> bool:
    return "is_last_look" in request


def has_pulled(request: Mapping[str, Any]) -> bool:
    """Starts the pull unless it has begun, and returns at once, except at the last look. Raises why
    it failed, if it has.
    """
    while not (is_done := _look(request)) and is_last_look(request):
        time.sleep(_POLL_SECONDS)
    return is_done


def _look(request: Mapping[str, Any]) -> bool:
    folder = Path(request["folder"])
    outcome = _read(folder / _OUTCOME)
    if outcome.get("number") == request["number"]:
        if "code" in outcome:
            raise error_class(outcome["code"])(outcome["message"])
        return True
    folder.mkdir(parents=True, exist_ok=True)
    _core.replace_file(folder / _REQUEST, json.dumps(request).encode())
    lock = (folder / _LOCK).open("w")
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock.close()
    else:
        threading.Thread(target=_serve, args=(folder, lock), name="pulse-pull", daemon=True).start()
    return False


def poll_pauses() -> Iterator[float]:
    """Between a trainer's looks. Each interrupts the engines, so they thin out in a long wait."""
    began = time.monotonic()
    while True:
        yield min(max((time.monotonic() - began) / 10, _POLL_SECONDS), 2.0)


class _KeptPuller:
    """Opens another only for a request that has another stream or other options."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._puller: Puller | None = None
        self._source: object = None
        self._held: Arrival | None = None

    def pull(self, request: Mapping[str, Any]) -> None:
        stream, version, reader = request["stream"], request["version"], request["reader"]
        if self._puller is None or self._source != (stream, reader):
            self.close()
            self._puller, self._source = Puller(stream, self._folder, **reader), (stream, reader)
        self._held = self._puller.pull(version=version, timeout=_OUTAGE_SECONDS) or self._held
        assert self._held is not None  # A puller's first call always reports.
        if self._held.digest != request["digest"]:
            raise CorruptError(
                f"version {version} of {stream} has the digest {self._held.digest} on this host, "
                f"but the trainer published {request['digest']}"
            )

    def close(self) -> None:
        puller, self._puller = self._puller, None
        if puller is not None:
            puller.close()


def _serve(folder: Path, lock: IO[str]) -> None:
    """Ends if the folder is deleted, since another rank can then take a new lock."""
    answered = _read(folder / _OUTCOME).get("number")
    with lock, closing(_KeptPuller(checkpoint_in(folder))) as puller, suppress(FileNotFoundError):
        while os.path.samestat(os.fstat(lock.fileno()), (folder / _LOCK).stat()):
            request = json.loads((folder / _REQUEST).read_bytes())
            if request["number"] == answered:
                time.sleep(_POLL_SECONDS)
                continue
            outcome = {"number": request["number"]}
            try:
                puller.pull(request)
            except TimedOutError:
                continue
            except Exception as error:
                code = error.code if isinstance(error, PulseError) else LocalIOError.code
                outcome |= {"code": code, "message": str(error)}
            _core.replace_file(folder / _OUTCOME, json.dumps(outcome).encode())
            answered = request["number"]


def _read(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except FileNotFoundError:
        return {}
