"""The base of the mock servers: it logs every request, and breaks those that a test names."""

import contextlib
import functools
import http.server
import re
import socket
import ssl
import struct
import threading
from dataclasses import dataclass
from typing import TypeVar

from .faults import FAULTS, Action
from .message import Delivery, Handler, Request, Response

_Server = TypeVar("_Server", bound="WebServer")


def _matches(request: Request, method: str, pattern: str) -> bool:
    return method in ("", request.method) and re.search(pattern, request.target) is not None


@dataclass
class Fault:
    action: Action
    method: str
    pattern: str
    times: int | None
    after: int
    matched: int = 0
    fired: int = 0  # How often it really changed a request or a reply.


class WebServer:
    """Serves on a free loopback port while its `with` block runs.

    Tests in other processes call `inject`, `count` and `reset` as GET /_control/NAME?ARGUMENTS, and
    read /_control/fired: how often each fault has fired, in the order of their injection.
    """

    def __init__(self, tls: ssl.SSLContext | None = None) -> None:
        self.requests: list[Request] = []  # Without their bodies.
        self.faults: list[Fault] = []
        self.tls = tls
        self.released = threading.Event()  # Ends the stalls.
        self._lock = threading.Lock()
        self._listener = _Listener(self)
        self.port = self._listener.server_address[1]
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"

    def __enter__(self: _Server) -> _Server:
        threading.Thread(target=self._listener.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.released.set()
        self._listener.shutdown()
        self._listener.server_close()

    def inject(
        self,
        name: str,
        method: str = "",
        pattern: str = "",
        times: int | None = None,
        after: int = 0,
    ) -> Fault:
        """Applies a fault to requests whose path and query match, but for the first `after`."""
        fault = Fault(FAULTS[name](), method, pattern, times, after)
        self.faults.append(fault)
        return fault

    def count(self, method: str = "", pattern: str = "") -> int:
        return sum(_matches(request, method, pattern) for request in list(self.requests))

    def reset(self) -> None:
        """Forgets the faults and the requests, and drops stalled connections."""
        self.faults, self.requests = [], []
        released, self.released = self.released, threading.Event()
        released.set()

    def refusal(self, request: Request) -> Response | None:
        """The answer to a request that is turned away before any fault applies."""
        return None

    def answer(self, request: Request) -> Response:
        raise NotImplementedError

    def serve(self, request: Request) -> Response:
        if request.path.startswith("/_control/"):
            return self._control(request.path.removeprefix("/_control/"), request.parameters)
        self.requests.append(Request(request.method, request.path, request.query, request.headers))
        handler: Handler = self.answer
        for fault in reversed(self.faults):
            handler = functools.partial(self._apply, fault, handler)
        return self.refusal(request) or handler(request)

    def _apply(self, fault: Fault, forward: Handler, request: Request) -> Response:
        if not _matches(request, fault.method, fault.pattern):
            return forward(request)
        with self._lock:
            turn = fault.matched - fault.after
            fault.matched += 1
        if turn < 0 or (fault.times is not None and turn >= fault.times):
            return forward(request)

        untouched = []

        def watched(passed: Request) -> Response:
            reply = forward(passed)
            if passed is request:
                untouched.append(reply)
            return reply

        response = fault.action(request, watched)
        with self._lock:
            fault.fired += response not in untouched
        return response

    def _control(self, command: str, arguments: dict[str, str]) -> Response:
        method, pattern = arguments.get("method", ""), arguments.get("pattern", "")
        result = ""
        if command == "inject":
            times = int(arguments.get("times", 0)) or None
            self.inject(arguments["name"], method, pattern, times, int(arguments.get("after", 0)))
        elif command == "count":
            result = str(self.count(method, pattern))
        elif command == "fired":
            result = " ".join(str(fault.fired) for fault in self.faults)
        elif command == "reset":
            self.reset()
        else:
            return Response(404)
        return Response(body=result.encode())


class _Listener(http.server.ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, owner: WebServer) -> None:
        super().__init__(("127.0.0.1", 0), _Connection)
        self.owner = owner

    def finish_request(self, request: socket.socket, address: tuple[str, int]) -> None:  # type: ignore[override]
        # Clients that are killed, cancelled or refuse the certificate are part of the tests.
        with contextlib.suppress(ConnectionError, ssl.SSLError):
            tls = self.owner.tls
            with tls.wrap_socket(request, server_side=True) if tls else request as stream:
                super().finish_request(stream, address)


class _Connection(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Listener

    def do_GET(self) -> None:
        released = self.server.owner.released
        path, _, query = self.path.partition("?")
        headers = {name.lower(): value for name, value in self.headers.items()}
        body = functools.cache(self._read_body)
        response = self.server.owner.serve(Request(self.command, path, query, headers, body))

        delivery = response.delivery
        if delivery is Delivery.WHOLE:
            body()
        else:
            self.close_connection = True
        if delivery is Delivery.RESET:
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        elif delivery is not Delivery.STALL:
            self._write(response)
        if delivery in (Delivery.STALL, Delivery.HALF_THEN_STALL):
            released.wait()

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

    def _read_body(self) -> bytes:
        length = int(self.headers.get("content-length", 0))
        body = self.rfile.read(length)
        if len(body) < length:
            raise ConnectionResetError("the client left during its upload")
        return body

    def _write(self, response: Response) -> None:
        headers = {"date": self.date_time_string(), **response.headers}
        if response.delivery is not Delivery.HALF_WITHOUT_LENGTH:
            headers["content-length"] = str(len(response.body))
        self.send_response_only(response.status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "HEAD":
            return
        whole = response.delivery in (Delivery.WHOLE, Delivery.EARLY)
        self.wfile.write(response.body if whole else response.body[: len(response.body) // 2])
