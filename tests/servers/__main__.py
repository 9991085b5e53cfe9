"""Usage: python -m servers COMMAND...

Runs a command with the servers up, and exits with its status. The AWS_* variables lead to the S3
server, and these to the rest:

    PULSE_TEST_BUCKET, PULSE_TEST_PUBLIC_BUCKET    empty buckets
    PULSE_TEST_PROXY, PULSE_TEST_TLS_PROXY         fault-injecting fronts of the S3 server
    PULSE_TEST_GOOGLE, PULSE_TEST_HUB              the same as Google and as Hugging Face
    PULSE_TEST_HUB_CDN                             where PULSE_TEST_HUB redirects reads
    PULSE_TEST_STATIC, PULSE_TEST_TLS_STATIC       web servers for the folder PULSE_TEST_FOLDER
    PULSE_TEST_CA, PULSE_TEST_OTHER_CA             the TLS servers' authority, and another
    PULSE_TEST_CREDENTIALS                         STS and its kin, for PULSE_TEST_PROXY
    PULSE_TEST_SLOW_LINK                           the S3 server at 16 Mbit/s
"""

import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from . import (
    Authority,
    CredentialServer,
    GoogleMock,
    HubGatewayMock,
    Link,
    S3Proxy,
    S3Server,
    StaticServer,
    aws_environment,
)


def run(command: list[str]) -> int:
    with ExitStack() as stack:
        start = stack.enter_context
        folder = Path(start(tempfile.TemporaryDirectory(prefix="pulse-servers-")))
        served = folder / "served"
        served.mkdir()
        authority = Authority(folder / "authority")
        s3 = start(S3Server(folder))
        proxy = start(S3Proxy(s3))
        hub = start(HubGatewayMock(s3))
        variables = {
            "BUCKET": s3.create_bucket(),
            "PUBLIC_BUCKET": s3.create_bucket(public=True),
            "PROXY": proxy.url,
            "TLS_PROXY": start(S3Proxy(s3, authority.server)).url,
            "GOOGLE": start(GoogleMock(s3)).url,
            "HUB": hub.url,
            "HUB_CDN": hub.cdn.url,
            "STATIC": start(StaticServer(served)).url,
            "TLS_STATIC": start(StaticServer(served, authority.server)).url,
            "FOLDER": served,
            "CA": authority.bundle,
            "OTHER_CA": Authority(folder / "other").bundle,
            "CREDENTIALS": start(CredentialServer(proxy.keys)).url,
            "SLOW_LINK": start(Link(s3.port, megabits=16)).url,
        }
        named = {f"PULSE_TEST_{name}": str(value) for name, value in variables.items()}
        status = subprocess.run(command, env=aws_environment(s3.url) | named).returncode
        return status if status >= 0 else 128 - status


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the S3 server is stopped.
    try:
        sys.exit(run(sys.argv[1:]))
    except RuntimeError as error:
        sys.exit(str(error))
