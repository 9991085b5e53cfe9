"""HTTP requests and replies as plain values."""

import enum
import http.client
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from urllib.parse import parse_qsl
from xml.sax.saxutils import escape

_HOP_HEADERS = ("connection", "content-length", "expect", "transfer-encoding")


@dataclass(frozen=True)
class Request:
    method: str
    path: str  # Percent-encoded.
    query: str = ""
    headers: dict[str, str] = field(default_factory=dict)  # Names in lower case.
    body: Callable[[], bytes] = bytes  # Read on demand, so that a fault can leave it unread.

    @property
    def target(self) -> str:
        return f"{self.path}?{self.query}" if self.query else self.path

    @property
    def parameters(self) -> dict[str, str]:
        return dict(parse_qsl(self.query, keep_blank_values=True))


class Delivery(enum.Enum):
    WHOLE = enum.auto()
    EARLY = enum.auto()  # Sent without reading the request's body.
    RESET = enum.auto()  # Nothing is sent.
    STALL = enum.auto()  # Nothing is sent, and the connection stays open.
    HALF_THEN_CLOSE = enum.auto()
    HALF_THEN_STALL = enum.auto()
    HALF_WITHOUT_LENGTH = enum.auto()


@dataclass(frozen=True)
class Response:
    status: int = 200
    body: bytes = b""
    headers: dict[str, str] = field(default_factory=dict)
    delivery: Delivery = Delivery.WHOLE


Handler = Callable[[Request], Response]


def s3_error(status: int, code: str, message: str = "", **headers: str) -> Response:
    body = f"<Error><Code>{code}</Code><Message>{escape(message)}</Message></Error>"
    named = {name.replace("_", "-"): value for name, value in headers.items()}
    return Response(status, body.encode(), {"content-type": "application/xml", **named})


def part_of(body: bytes, wanted_range: str) -> Response:
    """The answer to a read with this Range header, which may be empty."""
    wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", wanted_range)
    if not wanted:
        return Response(200, body)
    first, last = int(wanted[1]), min(int(wanted[2] or len(body)), len(body) - 1)
    if first > last:
        return Response(416, headers={"content-range": f"bytes */{len(body)}"})
    extent = f"bytes {first}-{last}/{len(body)}"
    return Response(206, body[first : last + 1], {"content-range": extent})


def without(headers: dict[str, str], *names: str) -> dict[str, str]:
    return {name: value for name, value in headers.items() if name not in names}


def send(port: int, request: Request) -> Response:
    """Sends one request to a port on loopback."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
    try:
        headers = without(request.headers, *_HOP_HEADERS)
        connection.request(request.method, request.target, request.body() or None, headers)
        reply = connection.getresponse()
        headers = {name.lower(): value for name, value in reply.getheaders()}
        return Response(reply.status, reply.read(), without(headers, *_HOP_HEADERS))
    finally:
        connection.close()
