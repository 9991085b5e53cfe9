"""Two correct stores in Python, for tests to use and to break."""

import os
import secrets
import tempfile
from pathlib import Path

import pulse_rl


class MemoryStore(pulse_rl.Store):
    """Clients that are given the same dict share a place."""

    def __init__(self, objects=None):
        self.objects = {} if objects is None else objects
        self.url = f"memory://{id(self.objects):x}"

    def get(self, key, limit):
        body = self.objects.get(key)
        return None if body is None else body[0][:limit]

    def size(self, key):
        body = self.objects.get(key)
        return None if body is None else len(body[0])

    def create(self, key, body):
        own = [body]  # Equal bytes may be one object, but two lists never are.
        return self.objects.setdefault(key, own) is own

    def put(self, key, body):
        self.objects[key] = [body]

    def remove(self, key):
        self.objects.pop(key, None)

    def list(self, prefix):
        found = self.objects.copy().items()
        return [(key, len(body[0])) for key, body in found if key.startswith(prefix)]


class FolderStore(pulse_rl.Store):
    """`folder:///PATH`, which other processes can open too."""

    def __init__(self, url):
        self.url = url
        self._root = Path(url.removeprefix("folder://"))

    def get(self, key, limit):
        try:
            return (self._root / key).read_bytes()
        except FileNotFoundError:
            return None

    def size(self, key):
        body = self.get(key, 0)
        return None if body is None else len(body)

    def create(self, key, body):
        try:
            self._write(key, body, os.link)
        except FileExistsError:
            return False
        return True

    def put(self, key, body):
        self._write(key, body, os.replace)

    def remove(self, key):
        (self._root / key).unlink(missing_ok=True)

    def list(self, prefix):
        for path in (self._root / prefix).rglob("*"):
            if path.is_file():
                yield path.relative_to(self._root).as_posix(), path.stat().st_size

    def _write(self, key, body, move):
        (self._root / key).parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self._root.parent) as scratch:
            Path(scratch, "object").write_bytes(body)
            move(Path(scratch, "object"), self._root / key)


def install(folder, entry_points):
    """Puts into `folder` the record of a package that provides these stores."""
    record = folder / f"stores_{secrets.token_hex(4)}-1.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text(f"Name: {record.name.partition('-')[0]}\nVersion: 1\n")
    lines = "".join(f"{scheme} = {opener}\n" for scheme, opener in entry_points.items())
    (record / "entry_points.txt").write_text(f"[pulse_rl.stores]\n{lines}")
