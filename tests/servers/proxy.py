"""A front for the S3 server that is as strict as AWS and R2, and takes faults."""

import ssl
from dataclasses import replace

from . import signing
from .message import Request, Response, s3_error, send, without
from .s3 import S3Server
from .web import WebServer


class S3Proxy(WebServer):
    """Checks signatures against `keys`, and signs again for the server behind it.

    It always refuses `x-amz-checksum-*` headers, and a request without `x-amz-content-sha256`.
    BUCKET.s3.localhost is a bucket's virtual host. Unsigned requests pass as they are.
    """

    def __init__(self, server: S3Server, tls: ssl.SSLContext | None = None) -> None:
        super().__init__(tls)
        self.keys = {signing.ROOT_KEY.id: signing.ROOT_KEY}
        self._server = server

    def refusal(self, request: Request) -> Response | None:
        if any(name.startswith(("x-amz-checksum-", "x-amz-sdk-")) for name in request.headers):
            return s3_error(400, "InvalidArgument", "checksum headers are not supported")
        return signing.refusal(request, self.keys) if "authorization" in request.headers else None

    def answer(self, request: Request) -> Response:
        bucket, virtual, _ = request.headers.get("host", "").partition(".s3.localhost")
        passed = replace(
            request,
            path=f"/{bucket}{request.path}" if virtual else request.path,
            headers=without(request.headers, "authorization", "host", "x-amz-security-token"),
        )
        if "authorization" in request.headers:
            return self._server.send(passed)
        return send(self._server.port, passed)
