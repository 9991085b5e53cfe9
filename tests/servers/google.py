"""A mock of Google Cloud Storage's XML API, which keeps its objects in an S3 server.

It follows Google's pages on the XML API's headers, status codes and V4 signatures.
"""

import ssl
from dataclasses import replace
from urllib.parse import quote, urlencode
from xml.sax.saxutils import escape

from . import signing
from .message import Request, Response, s3_error, send, without
from .s3 import S3Server
from .web import WebServer

HMAC_KEY = signing.Key("GOOG1TESTKEY", "secret-for-google")
ACCESS_TOKEN = "ya29.secret-token"
_CONDITION = "x-goog-if-generation-match"
_LISTING = ("list-type", "prefix", "max-keys", "continuation-token")
_PASSED_ON = ("range", "content-md5", "content-type", "cache-control")
_RIGHTS = frozenset({"get", "list", "create", "delete"})


def _error(status: int, code: str, message: str, details: str) -> Response:
    body = (
        f"<?xml version='1.0' encoding='UTF-8'?><Error><Code>{code}</Code>"
        f"<Message>{message}</Message><Details>{escape(details)}</Details></Error>"
    )
    return Response(status, body.encode(), {"content-type": "application/xml; charset=UTF-8"})


def _denial(right: str) -> Response:
    details = f"trainer@example.com does not have storage.objects.{right} access to the object."
    return _error(403, "AccessDenied", "Access denied.", details)


class GoogleMock(WebServer):
    """Takes HMAC_KEY in Google's or Amazon's kind of signature, and the bearer tokens in `tokens`.

    `rights` is what they may do, as the ends of the names of Google's permissions. As at Google, a
    write ignores If-None-Match, and no request may have both x-amz- and x-goog- headers.
    """

    def __init__(self, server: S3Server, tls: ssl.SSLContext | None = None) -> None:
        super().__init__(tls)
        self.tokens = {ACCESS_TOKEN}
        self.rights = set(_RIGHTS)
        self._server = server

    def refusal(self, request: Request) -> Response | None:
        families = {name.split("-")[1] for name in request.headers if name.startswith("x-")}
        if {"amz", "goog"} <= families:
            return _error(400, "ExcessHeaderValues", "Too many values.", "x-amz beside x-goog")
        kind, _, token = request.headers.get("authorization", "").partition(" ")
        if kind == "Bearer":
            refused = _error(401, "AuthenticationRequired", "Sign in.", f"{token} is not valid")
            return None if token in self.tokens else refused
        if kind.startswith("GOOG4") and "/storage/goog4_request" not in token:
            return s3_error(400, "MalformedSecurityHeader", "the service must be storage")
        dialect = signing.GOOGLE if kind.startswith("GOOG4") else signing.AMAZON
        return signing.refusal(request, {HMAC_KEY.id: HMAC_KEY}, dialect=dialect) if kind else None

    def answer(self, request: Request) -> Response:
        query = {name: value for name, value in request.parameters.items() if name in _LISTING}
        headers = {name: value for name, value in request.headers.items() if name in _PASSED_ON}
        passed = replace(request, query=urlencode(query, quote_via=quote), headers=headers)
        if "authorization" not in request.headers:
            response = send(self._server.port, passed)
        elif request.method == "GET":
            response = self._read(passed)
        elif request.method == "PUT":
            response = self._write(passed, request.headers.get(_CONDITION))
        else:
            response = self._delete(passed)
        amazons = (name for name in response.headers if name.startswith("x-"))
        headers = without(response.headers, *amazons) | {"server": "UploadServer"}
        return replace(response, headers=headers)

    def _read(self, request: Request) -> Response:
        right = "list" if request.query else "get"
        if right not in self.rights:
            return _denial(right)
        response = self._server.send(request)
        hidden = response.status == 404 and "list" not in self.rights
        return _denial("list") if hidden else response

    def _write(self, request: Request, generation: str | None) -> Response:
        if "create" not in self.rights:
            return _denial("create")
        if generation == "0":
            request = replace(request, headers=request.headers | {"if-none-match": "*"})
        elif generation is not None:
            return s3_error(412, "PreconditionFailed", "no object has that generation")
        elif "delete" not in self.rights and self._server.absence(request.path) is None:
            return _denial("delete")  # Replacing an object needs that too.
        return self._server.send(request)

    def _delete(self, request: Request) -> Response:
        if "delete" not in self.rights:
            return _denial("delete")
        return self._server.absence(request.path) or self._server.send(request)
