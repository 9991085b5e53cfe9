"""A slow network link: a TCP relay whose connections share one rate."""

import contextlib
import socket
import socketserver
import threading
import time
from collections.abc import Iterator

_SLICE_SECONDS = 0.005
# A relay thread that wakes this late has not left the link idle, and keeps its place.
_WAKE_SECONDS = 0.01


class Direction:
    """One way through the link. No byte leaves before a wire of that rate would have carried it."""

    def __init__(self, megabits: float) -> None:
        self.bytes = 0  # Relayed so far.
        self._rate = megabits * 1e6 / 8
        self._free_at = 0.0
        self._lock = threading.Lock()

    def relay(self, source: socket.socket, sink: socket.socket) -> None:
        buffer = memoryview(bytearray(max(1500, int(self._rate * _SLICE_SECONDS))))
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.suppress(OSError):
            while size := source.recv_into(buffer):
                time.sleep(self._reserve(size))
                sink.sendall(buffer[:size])
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)  # This also ends the other direction.

    @contextlib.contextmanager
    def shut(self) -> Iterator[None]:
        """Nothing more sets off until the block ends."""
        with self._lock:
            yield

    def _reserve(self, size: int) -> float:
        """How long to wait until `size` more bytes have crossed."""
        with self._lock:
            now = time.monotonic()
            if now > self._free_at + _WAKE_SECONDS:
                self._free_at = now
            self._free_at += size / self._rate
            self.bytes += size
            return max(0.0, self._free_at - now)


class Link(socketserver.ThreadingTCPServer):
    """Relays `url` to a loopback port at `megabits` a second each way, inside a `with` block."""

    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, port: int, megabits: float) -> None:
        super().__init__(("127.0.0.1", 0), socketserver.BaseRequestHandler)
        self.up = Direction(megabits)
        self.down = Direction(megabits)
        self.port = self.server_address[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self._far_port = port

    def __enter__(self) -> "Link":
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    def finish_request(self, near: socket.socket, _: object) -> None:  # type: ignore[override]
        with socket.create_connection(("127.0.0.1", self._far_port)) as far:
            upload = threading.Thread(target=self.up.relay, args=(near, far), daemon=True)
            upload.start()
            self.down.relay(far, near)
            upload.join()
