"""Runs commands in build/debian-root, through bubblewrap, with none of this machine's settings."""

import shutil
import subprocess
from pathlib import Path

from harness.program import PATIENCE_SECONDS

IMAGE = Path(__file__).parents[2] / "build" / "debian-root"


class DebianRoot:
    """The image is read-only. /etc, /usr/local and the home folder are this object's own."""

    def __init__(self, opt, folder):
        assert (IMAGE / "installed.txt").exists(), "there is no Debian root: run `make wheel-check`"
        self.etc = shutil.copytree(IMAGE / "etc", folder / "etc", symlinks=True)
        self.local = shutil.copytree(IMAGE / "usr/local", folder / "local", symlinks=True)
        self.home = folder / "home"
        self.home.mkdir()
        self.mounts = [
            *("--ro-bind", IMAGE, "/", "--dev", "/dev", "--proc", "/proc", "--tmpfs", "/tmp"),
            *("--bind", self.etc, "/etc", "--bind", self.local, "/usr/local"),
            *("--bind", opt, "/opt", "--bind", self.home, "/home"),
        ]
        self.variables = {
            "PATH": "/opt/venv/bin:/usr/sbin:/usr/bin",
            "HOME": "/home",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def run(self, *command, status=0, **variables):
        """Returns all that it printed."""
        done = subprocess.run(
            [shutil.which("bwrap"), *self.mounts, "--chdir", "/home", *command],
            env=self.variables | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=PATIENCE_SECONDS,
        )
        assert done.returncode == status, done.stdout
        return done.stdout

    def trust(self, authority):
        """As an administrator would."""
        shutil.copy(authority.bundle, self.local / "share/ca-certificates/test.crt")
        assert "1 added" in self.run("update-ca-certificates")
