"""A real S3 server: MinIO, or moto where MinIO is not installed."""

import importlib.util
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import quote, urlencode
from xml.etree import ElementTree

from .message import Request, Response, s3_error, send
from .signing import REGION, ROOT_KEY, Key, sign

_START_SECONDS = 90


def aws_environment(endpoint: str, key: Key = ROOT_KEY) -> dict[str, str]:
    """This process's environment, with the user's AWS settings replaced by a test server's."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("AWS_", "PULSE_STORE_", "PULSE_S3_", "PULSE_GCS_", "PULSE_HF_"))
    }
    return kept | {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": key.id,
        "AWS_SECRET_ACCESS_KEY": key.secret,
        "AWS_SESSION_TOKEN": key.token,
        "AWS_REGION": REGION,
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
        "no_proxy": "*",
    }


def connect(endpoint: str) -> None:
    """Points this process, and those that it starts, at a test server."""
    environment = aws_environment(endpoint)
    os.environ.clear()
    os.environ.update(environment)


def _find_minio() -> str | None:
    """None means that moto stands in."""
    named = os.environ.get("PULSE_MINIO")
    program = shutil.which(named or "minio")
    if program:
        return program
    advice = "install conda-forge's minio-server, and put minio on PATH or in PULSE_MINIO"
    if named:
        raise RuntimeError(f"PULSE_MINIO is {named}, which is not a program")
    if os.environ.get("CI", "").lower() == "true":
        raise RuntimeError(f"with CI=true the tests need MinIO: {advice}")
    if importlib.util.find_spec("moto") is None:
        raise RuntimeError(f"there is no S3 server: {advice}; or pip install 'moto[server]'")
    print("MinIO was not found, so moto's server stands in for S3.", file=sys.stderr)
    return None


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
        return [stack.enter_context(listener).getsockname()[1] for listener in listeners]


class S3Server:
    """Runs while its `with` block does. Its data lies in a temporary folder under `folder`."""

    def __init__(self, folder: Path | None = None) -> None:
        self._program = self._find_program()
        self._parent = folder
        # moto checks neither signatures nor roles.
        self.is_minio = type(self) is S3Server and self._program is not None
        (self.port,) = free_ports(1)
        self.url = f"http://127.0.0.1:{self.port}"

    def __enter__(self) -> "S3Server":
        self._folder = Path(tempfile.mkdtemp(prefix="pulse-s3-", dir=self._parent))
        settings = {
            "HOME": str(self._folder),
            "MINIO_ROOT_USER": ROOT_KEY.id,
            "MINIO_ROOT_PASSWORD": ROOT_KEY.secret,
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_CALLHOME_ENABLE": "off",
        }
        with (self._folder / "log").open("wb") as log:
            self._process = subprocess.Popen(
                self._command(self._folder),
                env=aws_environment(self.url) | settings,
                stdout=log,
                stderr=log,
            )
        try:
            self._wait_until_ready()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.wait()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _find_program(self) -> str | None:
        return _find_minio()

    def _command(self, folder: Path) -> list[str]:
        if self._program is None:
            return [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(self.port)]
        address = f"127.0.0.1:{self.port}"
        return [self._program, "server", str(folder / "data"), "--address", address, "--quiet"]

    def _wait_until_ready(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            try:
                if self.send(Request("GET", "/")).status == 200:
                    return
            except ConnectionError:
                pass
            time.sleep(0.05)
        raise RuntimeError(f"the S3 server did not start:\n{(self._folder / 'log').read_text()}")

    def send(self, request: Request, service: str = "s3") -> Response:
        """Sends a request under the root key."""
        # The server would refuse this early and hang up, and http.client would lose the answer.
        is_large_create = "if-none-match" in request.headers and len(request.body()) > 4 << 20
        if is_large_create and not self.absence(request.path):
            return s3_error(412, "PreconditionFailed", "the object exists")
        return send(self.port, sign(request, self.port, service))

    def absence(self, path: str) -> Response | None:
        """The server's 404, if it has no such object."""
        found = self.send(Request("GET", path, headers={"range": "bytes=0-0"}))
        return found if found.status == 404 else None

    def _call(self, method: str, path: str, query: str = "", body: bytes = b"") -> bytes:
        headers = {"content-type": "application/octet-stream"}
        return _body_of(self.send(Request(method, quote(f"/{path}"), query, headers, lambda: body)))

    def create_bucket(self, public: bool = False) -> str:
        """A new bucket's name. Anyone may read a public one's objects, but not list them."""
        bucket = f"test-{secrets.token_hex(6)}"
        self._call("PUT", bucket)
        if public:
            statement = {
                "Effect": "Allow",
                "Principal": "*",
                "Action": "s3:GetObject",
                "Resource": f"arn:aws:s3:::{bucket}/*",
            }
            self.set_policy(bucket, json.dumps({"Version": "2012-10-17", "Statement": [statement]}))
        return bucket

    def set_policy(self, bucket: str, policy: str | None) -> None:
        self._call("PUT" if policy else "DELETE", bucket, "policy=", (policy or "").encode())

    def key_limited_to(self, policy: str) -> Key:
        """Temporary credentials under an IAM policy, which only MinIO enforces."""
        form = urlencode({"Action": "AssumeRole", "Version": "2011-06-15", "Policy": policy})
        headers = {"content-type": "application/x-www-form-urlencoded"}
        reply = self.send(Request("POST", "/", "", headers, form.encode), "sts")
        text = ElementTree.fromstring(_body_of(reply)).findtext
        return Key(
            text(".//{*}AccessKeyId", ""),
            text(".//{*}SecretAccessKey", ""),
            text(".//{*}SessionToken", ""),
        )

    def put(self, bucket: str, key: str, body: bytes) -> None:
        self._call("PUT", f"{bucket}/{key}", body=body)

    def sizes(self, bucket: str, prefix: str = "") -> dict[str, int]:
        """The size of every object under `prefix`, by its whole key."""
        query = {"list-type": "2", "prefix": prefix}
        sizes = {}
        while True:
            page = ElementTree.fromstring(
                self._call("GET", bucket, urlencode(query, quote_via=quote))
            )
            for entry in page.iterfind("{*}Contents"):
                sizes[entry.findtext("{*}Key", "")] = int(entry.findtext("{*}Size", ""))
            if page.findtext("{*}IsTruncated") != "true":
                return sizes
            query["continuation-token"] = page.findtext("{*}NextContinuationToken", "")


def _body_of(response: Response) -> bytes:
    if response.status >= 300:
        raise RuntimeError(f"the S3 server answered {response.status}: {response.body!r}")
    return response.body
