"""Loopback servers for tests and benchmarks. Put `tests/` on the module path to import them.

    with servers.S3Server() as s3:                    # MinIO: $PULSE_MINIO or PATH; else moto
        bucket = s3.create_bucket()                   # public=True lets anyone read objects
        run(["pulse", "log", f"s3://{bucket}/run"], env=servers.aws_environment(s3.url))

        with servers.S3Proxy(s3) as proxy:            # Strict like AWS; breaks on request
            fault = proxy.inject("lost_reply", "PUT", "versions/", times=1)
            run([...], env=servers.aws_environment(proxy.url))
            assert fault.fired == 1 and proxy.count("PUT", "versions/") == 2

        with servers.Link(s3.port, megabits=400) as link:
            run([...], env=servers.aws_environment(link.url))

    with servers.StaticServer(folder) as cdn:         # Read-only HTTP; tls= makes it HTTPS
        cdn.inject("cache")

GoogleMock and HubGatewayMock are fronts like S3Proxy, for gs:// and hf://buckets/. SeaweedServer
can take S3Server's place. AzureBlobMock stands alone.

`faults.py` lists the faults. `python -m servers COMMAND...` runs a command with the servers up.
"""

from .azure_blob import AzureBlobMock
from .credentials import CredentialServer
from .google import GoogleMock
from .hub_gateway import HubGatewayMock
from .link import Link
from .proxy import S3Proxy
from .s3 import S3Server, aws_environment, connect
from .seaweedfs import SeaweedServer, find_seaweedfs
from .signing import ROOT_KEY, Key
from .static import StaticServer
from .tls import Authority

__all__ = [
    "ROOT_KEY",
    "Authority",
    "AzureBlobMock",
    "CredentialServer",
    "GoogleMock",
    "HubGatewayMock",
    "Key",
    "Link",
    "S3Proxy",
    "S3Server",
    "SeaweedServer",
    "StaticServer",
    "aws_environment",
    "connect",
    "find_seaweedfs",
]
