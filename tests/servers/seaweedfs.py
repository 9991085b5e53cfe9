"""A second real S3 server, which shares no code with MinIO."""

import json
import os
import shutil
from pathlib import Path

from .s3 import S3Server, free_ports
from .signing import ROOT_KEY


def find_seaweedfs() -> str | None:
    return shutil.which(os.environ.get("PULSE_SEAWEEDFS") or "weed")


class SeaweedServer(S3Server):
    """SeaweedFS's master, volume server, filer and S3 gateway, in one process on loopback."""

    def _find_program(self) -> str:
        if program := find_seaweedfs():
            return program
        raise RuntimeError("run scripts/install_s3_server.sh seaweedfs, and put weed on PATH")

    def _command(self, folder: Path) -> list[str]:
        keys = {"accessKey": ROOT_KEY.id, "secretKey": ROOT_KEY.secret}
        root = {
            "name": "root",
            "credentials": [keys],
            "actions": ["Admin", "Read", "Write", "List"],
        }
        (folder / "s3.json").write_text(json.dumps({"identities": [root]}))
        # Left alone, each part would take its port plus 10,000 for gRPC.
        parts = [
            f"{part}.port{kind}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")
        ]
        parts.append("s3.port.grpc")
        ports = [port for port in free_ports(len(parts) + 1) if port != self.port]
        options = {
            **dict(zip(parts, ports, strict=False)),
            "dir": folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 256,
            "volume.max": 1000,
            "volume.minFreeSpace": 0,
            "filer.localSocket": folder / "filer.sock",
            "s3": "true",
            "s3.ip.bind": "127.0.0.1",
            "s3.port": self.port,
            "s3.port.iceberg": 0,
            "s3.localSocket": folder / "s3.sock",
            "s3.config": folder / "s3.json",
        }
        return [
            str(self._program),
            "server",
            *(f"-{name}={value}" for name, value in options.items()),
        ]
