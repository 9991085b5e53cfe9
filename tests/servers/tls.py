"""A throwaway certificate authority, made with the `openssl` program."""

import ssl
import subprocess
from pathlib import Path


class Authority:
    """Clients trust the file `bundle`. `server` serves 127.0.0.1 and BUCKET.s3.localhost."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.bundle = folder / "authority.pem"
        _certify(folder, "authority", "-addext keyUsage=critical,keyCertSign")
        _certify(
            folder,
            "server",
            "-CA authority.pem -CAkey authority.key -addext basicConstraints=CA:FALSE "
            "-addext subjectAltName=IP:127.0.0.1,DNS:*.s3.localhost",
        )
        self.server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.server.load_cert_chain(folder / "server.pem", folder / "server.key")


def _certify(folder: Path, name: str, options: str) -> None:
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 "
        f"-subj /CN=pulse-test-{name} -keyout {name}.key -out {name}.pem {options}"
    )
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
