"""What S3, its look-alikes, proxies and CDNs do wrong. `FAULTS` has them by name."""

import base64
import hashlib
import itertools
import secrets
import time
from collections.abc import Callable
from dataclasses import replace
from email.utils import formatdate
from urllib.parse import quote, urlencode

from .message import Delivery, Handler, Request, Response, s3_error, without

Action = Callable[[Request, Handler], Response]

_PAGE = b"<html><body>Please sign in to use this network.</body></html>"
_CONDITIONS = ("if-none-match", "x-goog-if-generation-match")
_DENIED = s3_error(403, "AccessDenied", "Access Denied")


def _reply(response: Response) -> Callable[[], Action]:
    """Answers without passing the request on."""
    return lambda: lambda _request, _forward: response


def _deliver(delivery: Delivery) -> Callable[[], Action]:
    """Passes the request on, and spoils the way back."""
    return lambda: lambda request, forward: replace(forward(request), delivery=delivery)


def _corrupt(request: Request, forward: Handler) -> Response:
    response = forward(request)
    if response.status != 200 or not response.body:
        return response
    body = bytearray(response.body)
    body[len(body) // 2] ^= 1
    return replace(response, body=bytes(body))


def _corrupt_upload(request: Request, forward: Handler) -> Response:
    body = request.body()
    return forward(replace(request, body=lambda: body[:-1] + bytes([body[-1] ^ 1])))


def _ignore_conditions(request: Request, forward: Handler) -> Response:
    if request.headers.keys().isdisjoint(_CONDITIONS):
        return forward(request)
    return forward(replace(request, headers=without(request.headers, *_CONDITIONS)))


def _refuse_conditions(request: Request, forward: Handler) -> Response:
    if request.headers.keys().isdisjoint(_CONDITIONS):
        return forward(request)
    return s3_error(501, "NotImplemented", "a header asks for what is not implemented")


def _demand_checksum(request: Request, forward: Handler) -> Response:
    """A bucket with Object Lock."""
    if request.method != "PUT":
        return forward(request)
    if "content-md5" not in request.headers:
        return s3_error(400, "InvalidRequest", "Content-MD5 OR x-amz-checksum- header is required")
    if base64.b64decode(request.headers["content-md5"]) != hashlib.md5(request.body()).digest():
        return s3_error(400, "InvalidDigest")
    return forward(request)


def _refuse_header(name: str, status: int, code: str) -> Callable[[], Action]:
    refusal = s3_error(status, code, f"Unsupported header '{name}'")
    return lambda: lambda request, forward: refusal if name in request.headers else forward(request)


def _requester_pays(request: Request, forward: Handler) -> Response:
    return (
        forward(request) if request.headers.get("x-amz-request-payer") == "requester" else _DENIED
    )


def _demand_authorization(request: Request, forward: Handler) -> Response:
    return forward(request) if "authorization" in request.headers else Response(401)


def _redirect_reads(origin: str = "") -> Action:
    """Hugging Face's gateway, and at /cdn/ a CDN that takes no credentials and sends no ETag."""
    granted: dict[str, Request] = {}

    def act(request: Request, forward: Handler) -> Response:
        if read := granted.pop(request.target, None):
            if any(name.startswith(("authorization", "x-amz-")) for name in request.headers):
                return Response(400)
            extent = {name: value for name, value in request.headers.items() if name == "range"}
            response = forward(replace(read, headers=without(read.headers, "range") | extent))
            return replace(response, headers=without(response.headers, "etag"))
        response = forward(request)
        if request.method != "GET" or request.query or response.status == 404:
            return response
        target = f"/cdn/object?grant=secret-{secrets.token_hex(8)}"
        granted[target] = request
        return Response(302, headers={"location": origin.format_map(request.headers) + target})

    return act


def _ignore_range(request: Request, forward: Handler) -> Response:
    return forward(replace(request, headers=without(request.headers, "range")))


def _late_write() -> Action:
    """The first write is cut off from its client, and lands just before the next request."""
    held: list[Request] = []
    turns = itertools.count()

    def act(request: Request, forward: Handler) -> Response:
        if next(turns) == 0:
            request.body()
            held.append(request)
            return Response(delivery=Delivery.RESET)
        while held:
            forward(held.pop())
        return forward(request)

    return act


def _short_pages(request: Request, forward: Handler) -> Response:
    """Listings come two keys at a time, and every other page is empty."""
    parameters = request.parameters
    if "list-type" not in parameters:
        return forward(request)
    token = parameters.pop("continuation-token", "")
    if not token.startswith("+/="):  # These three need escaping in a query.
        page = (
            "<ListBucketResult><IsTruncated>true</IsTruncated>"
            f"<NextContinuationToken>+/={token}</NextContinuationToken></ListBucketResult>"
        )
        return Response(body=page.encode())
    if token := token.removeprefix("+/="):
        parameters["continuation-token"] = token
    query = urlencode(parameters | {"max-keys": "2"}, quote_via=quote)
    return forward(replace(request, query=query))


def _no_list_permission(request: Request, forward: Handler) -> Response:
    """AWS then does not admit that a key is missing."""
    if "list-type" in request.parameters:
        return _DENIED
    response = forward(request)
    return _DENIED if b"<Code>NoSuchKey<" in response.body[:200] else response


def _one_write_a_second() -> Action:
    """R2's limit for each key."""
    written: dict[str, float] = {}

    def act(request: Request, forward: Handler) -> Response:
        if request.method != "PUT":
            return forward(request)
        if time.monotonic() < written.get(request.path, -1) + 1:
            return s3_error(429, "TooManyRequests", "too many writes to one object")
        written[request.path] = time.monotonic()
        return forward(request)

    return act


def _skewed_clock(_request: Request, _forward: Handler) -> Response:
    an_hour_on = formatdate(time.time() + 3600, usegmt=True)
    return s3_error(403, "RequestTimeTooSkewed", "the times differ", date=an_hour_on)


def _other_region(request: Request, forward: Handler) -> Response:
    if "/eu-west-2/" in request.headers.get("authorization", ""):
        return forward(request)
    return s3_error(301, "PermanentRedirect", x_amz_bucket_region="eu-west-2")


def _cache(key_of: Callable[[Request], str]) -> Action:
    """A CDN: it keeps refusals too, and does not heed a client's `no-cache`."""
    kept: dict[tuple[str, str | None], Response] = {}

    def act(request: Request, forward: Handler) -> Response:
        key = (key_of(request), request.headers.get("range"))
        if key in kept:
            return replace(kept[key], headers=kept[key].headers | {"cf-cache-status": "HIT"})
        response = forward(request)
        if response.headers.get("cache-control") != "no-cache":
            kept[key] = response
        return response

    return act


FAULTS: dict[str, Callable[[], Action]] = {
    "403": _reply(_DENIED),
    "403_early": _reply(replace(_DENIED, delivery=Delivery.EARLY)),
    "403_kms": _reply(s3_error(403, "AccessDenied", "not authorized to perform: kms:Decrypt")),
    "403_kms_key": _reply(s3_error(403, "AccessDenied", "The ciphertext refers to another's key")),
    "404_plain": _reply(Response(404)),
    "404": _reply(s3_error(404, "NoSuchKey")),
    "409": _reply(s3_error(409, "ConditionalRequestConflict")),
    "429": _reply(s3_error(429, "TooManyRequests")),
    "500": _reply(s3_error(500, "InternalError")),
    "503": _reply(s3_error(503, "SlowDown")),
    "throttled": _reply(s3_error(400, "ThrottlingException")),
    "kms_throttled": _reply(s3_error(400, "KMS.ThrottlingException")),
    "prior_request": _reply(s3_error(400, "PriorRequestNotComplete")),
    "retry_after_a_second": _reply(s3_error(503, "SlowDown", retry_after="1")),
    "expired_token": _reply(s3_error(400, "ExpiredToken")),
    "error_page": _reply(Response(200, _PAGE, {"content-type": "text/html"})),
    "error_document": _reply(s3_error(200, "InternalError")),
    "reset": _reply(Response(delivery=Delivery.RESET)),
    "stall": _reply(Response(delivery=Delivery.STALL)),
    "lost_reply": _deliver(Delivery.RESET),
    "stalled_reply": _deliver(Delivery.STALL),
    "stalled_body": _deliver(Delivery.HALF_THEN_STALL),
    "short_body": _deliver(Delivery.HALF_THEN_CLOSE),
    "short_body_without_length": _deliver(Delivery.HALF_WITHOUT_LENGTH),
    "corrupt": lambda: _corrupt,
    "corrupt_upload": lambda: _corrupt_upload,
    "late_write": _late_write,
    "ignore_conditions": lambda: _ignore_conditions,
    "refuse_conditions": lambda: _refuse_conditions,
    "demand_checksum": lambda: _demand_checksum,
    "refuse_checksum": _refuse_header("content-md5", 400, "InvalidArgument"),
    "requester_pays": lambda: _requester_pays,
    "refuse_payer": _refuse_header("x-amz-request-payer", 501, "NotImplemented"),
    "demand_authorization": lambda: _demand_authorization,
    "refuse_authorization": _refuse_header("authorization", 400, "InvalidArgument"),
    "redirect_reads": _redirect_reads,
    "redirect_reads_to_http": lambda: _redirect_reads("http://{host}"),
    "ignore_range": lambda: _ignore_range,
    "short_pages": lambda: _short_pages,
    "no_list_permission": lambda: _no_list_permission,
    "one_write_a_second": _one_write_a_second,
    "skewed_clock": lambda: _skewed_clock,
    "other_region": lambda: _other_region,
    "cache": lambda: _cache(lambda request: request.target),
    "cache_ignoring_query": lambda: _cache(lambda request: request.path),
}
