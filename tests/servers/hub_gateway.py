"""A mock of the S3 gateway to Hugging Face's buckets, which keeps its objects in an S3 server.

It follows the page "S3 Compatibility" of the Hub's documentation.
"""

import re
import secrets
import ssl
from dataclasses import replace
from urllib.parse import unquote

from . import signing
from .message import Request, Response, part_of, s3_error, without
from .s3 import S3Server
from .web import WebServer

OWNER = "my-org"
WRITE_KEY = signing.Key("HFAKWRITE", "secret-for-writing")
READ_KEY = signing.Key("HFAKREAD", "secret-for-reading")
_FORBIDDEN_IN_KEY = re.compile(r"^/|/$|//|\.\./|^\./|\.\.$|[\\\0]")


class _Cdn(WebServer):
    """Serves each grant once, with no ETag. It refuses a request that carries credentials."""

    def __init__(self, tls: ssl.SSLContext | None) -> None:
        super().__init__(tls)
        self._granted: dict[str, bytes] = {}

    def grant(self, path: str, body: bytes) -> str:
        grant = f"secret-{secrets.token_hex(8)}"
        self._granted[grant] = body
        return f"{self.url}{path}?grant={grant}"

    def answer(self, request: Request) -> Response:
        if any(name.startswith(("authorization", "x-amz-")) for name in request.headers):
            return Response(400)
        body = self._granted.pop(request.parameters.get("grant", ""), None)
        return Response(403) if body is None else part_of(body, request.headers.get("range", ""))


class HubGatewayMock(WebServer):
    """Serves the S3 server's buckets as OWNER's, and redirects reads to `cdn`, on another port."""

    def __init__(self, server: S3Server, tls: ssl.SSLContext | None = None) -> None:
        super().__init__(tls)
        self.cdn = _Cdn(tls)
        self._server = server

    def __enter__(self) -> "HubGatewayMock":
        self.cdn.__enter__()
        return super().__enter__()

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        self.cdn.__exit__()

    def reset(self) -> None:
        super().reset()
        self.cdn.reset()

    def refusal(self, request: Request) -> Response | None:
        authorization = request.headers.get("authorization", "")
        if refusal := signing.refusal(request, {key.id: key for key in (WRITE_KEY, READ_KEY)}):
            return refusal
        if f"/{signing.REGION}/s3/" not in authorization:
            return s3_error(400, "AuthorizationHeaderMalformed", "the region is us-east-1")
        if request.method != "GET" and f"={READ_KEY.id}/" in authorization:
            return s3_error(403, "AccessDenied", "the token may only read")
        return None

    def answer(self, request: Request) -> Response:
        _, owner, bucket, key = (*request.path.split("/", 3), "", "")[:4]
        if owner != OWNER or not bucket:
            return s3_error(404, "NoSuchBucket")
        if _FORBIDDEN_IN_KEY.search(unquote(key)):
            return s3_error(400, "InvalidArgument", "the key is not allowed")
        if not key and request.parameters.get("list-type") != "2":
            return s3_error(501, "NotImplemented", "use ListObjectsV2")
        headers = without(request.headers, "authorization", "host", "range", "cache-control")
        passed = replace(request, path=request.path.removeprefix(f"/{OWNER}"), headers=headers)
        response = self._server.send(passed)
        if request.method == "GET" and key and response.status == 200:
            return Response(302, headers={"location": self.cdn.grant(request.path, response.body)})
        return replace(response, headers=without(response.headers, "server"))
