"""Reaches the service that follows a stream for all the ranks on this host, or starts it."""

import errno
import hashlib
import json
import os
import socket
import subprocess
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

from pulse_rl import _core
from pulse_rl._errors import InvalidArgumentError, LocalIOError
from pulse_rl._options import check_counts, key_files, locations, open_stream, reader_options

_LINGER_SECONDS = 600.0
# These decide which server a location means, and with what rights.
_STORE_VARIABLES = ("AWS_", "AZURE_", "CLOUDSDK_", "GOOGLE_", "PULSE_GCS_", "PULSE_HF_")
_CONNECT_TRIES = 1000
_SERVICE_VARIABLES = {
    "OPENBLAS_NUM_THREADS": "1",
    # Otherwise glibc raises this limit, and keeps hundreds of megabytes after the first download.
    "MALLOC_MMAP_THRESHOLD_": str(1 << 20),
}


@dataclass(frozen=True)
class Source:
    """Where the weights come from. These are options of `pulse_rl.Subscriber`."""

    stream: str | list[str]
    trust: str | list[str] | None = None
    stream_id: str | None = None
    accept_new_stream: bool = False
    mirror: str | None = None  # Each host takes a subfolder.
    seed: str | None = None
    spool: str | None = None
    stage_bytes: int = 0
    threads: int = 0

    def open(self) -> tuple[_core.Stream, _core.ReaderOptions]:
        check_counts(stage_bytes=self.stage_bytes, threads=self.threads)
        return open_stream(self.stream), reader_options(
            self.trust, self.stream_id, self.accept_new_stream, self.seed, self.threads
        )


def connect(source: Source) -> _core.HostClient:
    """Whoever binds the address first starts the service. The others wait in its backlog."""
    source.open()  # Here, where an error reaches the user.
    address = _address(source)
    for _ in range(_CONNECT_TRIES):
        with socket.socket(socket.AF_UNIX) as listener, socket.socket(socket.AF_UNIX) as client:
            client.setblocking(True)
            is_first = _try_to_listen(listener, address)
            # It fails if a service is ending, or if another rank has bound but not yet listened.
            if client.connect_ex(address) == 0:
                if is_first:
                    _start_service(listener, source)
                return _core.HostClient(client.detach())
        os.sched_yield()
    raise LocalIOError(f"the host's PULSE service refuses connections at @{address[1:]}")


def _address(source: Source) -> str:
    """Ranks share a service only if it would accept the same versions for each. An address in
    Linux's abstract namespace vanishes with its process, so nothing stays locked.
    """
    identity = [
        _core.version(),
        [_resolved(each) for each in locations(source.stream)],
        sorted(Path(file).read_bytes().hex() for file in key_files(source.trust)),
        source.stream_id,
        source.accept_new_stream,
        source.mirror and os.path.realpath(source.mirror),
        source.seed and _resolved(source.seed),  # It may be the only copy of the stream's base.
        sorted(item for item in os.environ.items() if item[0].startswith(_STORE_VARIABLES)),
    ]
    digest = hashlib.sha256(json.dumps(identity).encode()).hexdigest()
    return f"\0pulse-host-{os.geteuid()}-{digest[:32]}"


def _resolved(location: str) -> str:
    return location if "://" in location else os.path.realpath(location)


def _try_to_listen(listener: socket.socket, address: str) -> bool:
    try:
        listener.bind(address)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        return False
    listener.listen(socket.SOMAXCONN)
    return True


def _start_service(listener: socket.socket, source: Source) -> None:
    settings = {"source": asdict(source), "listener": listener.fileno(), "linger": _linger()}
    started = subprocess.run(
        [sys.executable, "-m", f"{__package__}.host_service"],
        input=json.dumps(settings),
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | _SERVICE_VARIABLES,
        pass_fds=[listener.fileno()],
        start_new_session=True,
        capture_output=True,
        text=True,
        check=False,
    )
    if started.returncode != 0:
        raise LocalIOError(f"the host's PULSE service did not start: {started.stderr[-1000:]}")


def _linger() -> float:
    setting = os.environ.get("PULSE_MIRROR_LINGER") or str(_LINGER_SECONDS)
    try:
        seconds = float(setting)
    except ValueError:
        raise InvalidArgumentError(f"PULSE_MIRROR_LINGER is in seconds, not {setting!r}") from None
    check_counts(PULSE_MIRROR_LINGER=seconds)
    return seconds
