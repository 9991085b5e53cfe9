"""A mock of Azure Blob Storage, in memory. It follows Microsoft's reference for the REST API."""

import base64
import hmac
import threading
from dataclasses import replace
from email.utils import formatdate
from urllib.parse import unquote
from xml.etree import ElementTree
from xml.sax.saxutils import escape

from .message import Request, Response, part_of
from .web import WebServer

ACCOUNT = "testaccount"
CONTAINER = "runs"
ACCOUNT_KEY = base64.b64encode(b"secret-for-azure").decode()
_PAGE = 400  # The service may send fewer results than its limit of 5,000.
_SIGNED = (
    *("content-encoding", "content-language", "content-length", "content-md5", "content-type"),
    *("date", "if-modified-since", "if-match", "if-none-match", "if-unmodified-since", "range"),
)


def _error(status: int, code: str) -> Response:
    body = f"<Error><Code>{code}</Code><Message>The answer is {code}.</Message></Error>"
    headers = {"content-type": "application/xml", "x-ms-error-code": code}
    return Response(status, body.encode(), headers)


def _shared_key_signature(request: Request) -> str:
    headers = {**request.headers}
    if headers.get("content-length") == "0":
        del headers["content-length"]
    lines = [
        request.method,
        *(headers.get(name, "") for name in _SIGNED),
        *(f"{name}:{headers[name]}" for name in sorted(headers) if name.startswith("x-ms-")),
        f"/{ACCOUNT}{request.path}",
        *(f"{name}:{value}" for name, value in sorted(request.parameters.items())),
    ]
    digest = hmac.digest(base64.b64decode(ACCOUNT_KEY), "\n".join(lines).encode(), "sha256")
    return base64.b64encode(digest).decode()


class AzureBlobMock(WebServer):
    """One account with one container of block blobs, under Shared Key authorisation."""

    def __init__(self) -> None:
        super().__init__()
        self.blobs: dict[str, bytes] = {}
        self._etags: dict[str, str] = {}
        self._blocks: dict[tuple[str, str], bytes] = {}
        self._writes = 0
        self._writing = threading.Lock()

    def connection_string(self, key: str = ACCOUNT_KEY) -> str:
        return f"AccountName={ACCOUNT};AccountKey={key};BlobEndpoint={self.url}/{ACCOUNT}"

    def refusal(self, request: Request) -> Response | None:
        expected = f"SharedKey {ACCOUNT}:{_shared_key_signature(request)}"
        if request.headers.get("authorization") != expected:
            return _error(403, "AuthenticationFailed")
        return None if "x-ms-version" in request.headers else _error(400, "MissingRequiredHeader")

    def answer(self, request: Request) -> Response:
        _, _, container, name = (*unquote(request.path).split("/", 3), "", "")[:4]
        if container != CONTAINER:
            return _error(404, "ContainerNotFound")
        request.body()
        with self._writing:
            if not name:
                return self._list(request.parameters)
            if request.method == "PUT":
                return self._write(request, name)
            if name not in self.blobs:
                return _error(404, "BlobNotFound")
            if request.method == "DELETE":
                del self.blobs[name]
                return Response(202)
            return self._read(request, name)

    def _read(self, request: Request, name: str) -> Response:
        if request.headers.get("if-match", self._etags[name]) != self._etags[name]:
            return _error(412, "ConditionNotMet")
        part = part_of(self.blobs[name], request.headers.get("x-ms-range", ""))
        if part.status == 416:
            return _error(416, "InvalidRange")
        kind = {"x-ms-blob-type": "BlockBlob", "content-type": "application/octet-stream"}
        return replace(part, headers=part.headers | kind | self._stamp(name))

    def _write(self, request: Request, name: str) -> Response:
        body, part = request.body(), request.parameters.get("comp")
        if part == "block":
            self._blocks[name, request.parameters["blockid"]] = body
            return Response(201)
        if request.headers.get("if-none-match") == "*" and name in self.blobs:
            return _error(409, "BlobAlreadyExists")
        if part == "blocklist":
            blocks = ElementTree.fromstring(body)
            body = b"".join(self._blocks.pop((name, block.text or "")) for block in blocks)
        elif request.headers.get("x-ms-blob-type") != "BlockBlob":
            return _error(400, "MissingRequiredHeader")
        self._writes += 1
        self.blobs[name], self._etags[name] = body, f'"0x{self._writes:X}"'
        return Response(201, headers=self._stamp(name))

    def _stamp(self, name: str) -> dict[str, str]:
        return {"etag": self._etags[name], "last-modified": formatdate(usegmt=True)}

    def _list(self, query: dict[str, str]) -> Response:
        prefix, marker = query.get("prefix", ""), query.get("marker", "")
        names = sorted(name for name in self.blobs if name.startswith(prefix) and name >= marker)
        entries = "".join(
            f"<Blob><Name>{escape(name)}</Name><Properties>"
            f"<Content-Length>{len(self.blobs[name])}</Content-Length>"
            f"<Etag>{self._etags[name]}</Etag><BlobType>BlockBlob</BlobType></Properties></Blob>"
            for name in names[:_PAGE]
        )
        following = escape(names[_PAGE]) if len(names) > _PAGE else ""
        page = (
            f'<?xml version="1.0" encoding="utf-8"?><EnumerationResults '
            f'ServiceEndpoint="{self.url}/{ACCOUNT}" ContainerName="{CONTAINER}">'
            f"<Prefix>{escape(prefix)}</Prefix><Blobs>{entries}</Blobs>"
            f"<NextMarker>{following}</NextMarker></EnumerationResults>"
        )
        return Response(body=page.encode(), headers={"content-type": "application/xml"})
