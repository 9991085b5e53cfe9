"""Signature Version 4, written apart from the product's so that each checks the other."""

import hashlib
import hmac
import math
import re
import time
from dataclasses import dataclass, replace
from urllib.parse import quote, unquote

from .message import Request, Response, s3_error

REGION = "us-east-1"
_AUTHORIZATION = (
    r"-HMAC-SHA256 Credential=([^/]+)/([^,]+), ?SignedHeaders=([^,]+), ?Signature=(\w+)"
)


@dataclass(frozen=True)
class Dialect:
    version: str
    prefix: str  # Of the service's own headers.


AMAZON = Dialect("AWS4", "x-amz-")
GOOGLE = Dialect("GOOG4", "x-goog-")


@dataclass(frozen=True)
class Key:
    id: str
    secret: str
    token: str = ""
    expires: float = math.inf


ROOT_KEY = Key("testkey", "testsecret123")


def _signature(
    request: Request, names: list[str], scope: str, secret: str, dialect: Dialect = AMAZON
) -> str:
    pairs = sorted((quote(k, safe=""), quote(v, safe="")) for k, v in request.parameters.items())
    canonical = [
        request.method,
        quote(unquote(request.path)),
        "&".join(f"{name}={value}" for name, value in pairs),
        *(f"{name}:{request.headers.get(name, '')}" for name in names),
        "",
        ";".join(names),
        request.headers[f"{dialect.prefix}content-sha256"],
    ]
    digest = hashlib.sha256("\n".join(canonical).encode()).hexdigest()
    stamp = request.headers[f"{dialect.prefix}date"]
    text = f"{dialect.version}-HMAC-SHA256\n{stamp}\n{scope}\n{digest}"
    key = f"{dialect.version}{secret}".encode()
    for part in (*scope.split("/"), text):
        key = hmac.digest(key, part.encode(), "sha256")
    return key.hex()


def sign(request: Request, port: int, service: str = "s3") -> Request:
    """Signs with the root key, for a server on loopback."""
    stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    headers = {**request.headers, "host": f"127.0.0.1:{port}", "x-amz-date": stamp}
    if "x-amz-content-sha256" not in headers:
        headers["x-amz-content-sha256"] = hashlib.sha256(request.body()).hexdigest()
    names = sorted(name for name in headers if name == "host" or name.startswith("x-amz-"))
    scope = f"{stamp[:8]}/{REGION}/{service}/aws4_request"
    signature = _signature(replace(request, headers=headers), names, scope, ROOT_KEY.secret)
    authorization = (
        f"AWS4-HMAC-SHA256 Credential={ROOT_KEY.id}/{scope}, "
        f"SignedHeaders={';'.join(names)}, Signature={signature}"
    )
    return replace(request, headers={**headers, "authorization": authorization})


def refusal(
    request: Request,
    keys: dict[str, Key],
    token_header: str = "x-amz-security-token",
    dialect: Dialect = AMAZON,
) -> Response | None:
    """What AWS would answer to a request that none of `keys` has properly signed."""
    match = re.fullmatch(dialect.version + _AUTHORIZATION, request.headers.get("authorization", ""))
    if not match:
        return s3_error(400, "AuthorizationHeaderMalformed")
    key_id, scope, signed, signature = match.groups()
    names = signed.split(";")
    if f"{dialect.prefix}content-sha256" not in request.headers:
        return s3_error(400, "InvalidRequest", f"{dialect.prefix}content-sha256 is missing")
    if any(h not in names for h in request.headers if h == "host" or h.startswith(dialect.prefix)):
        return s3_error(400, "InvalidRequest", "a header is not signed")
    key = keys.get(key_id)
    if key is None:
        return s3_error(403, "InvalidAccessKeyId", "no such key")
    token = request.headers.get(token_header, "")
    if token != key.token:
        return s3_error(400, "InvalidToken", f"{token} is not this key's token")
    if signature != _signature(request, names, scope, key.secret, dialect):
        return s3_error(403, "SignatureDoesNotMatch", "check your key")
    if time.time() >= key.expires:
        return s3_error(400, "ExpiredToken", "the token has expired")
    return None
