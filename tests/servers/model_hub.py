"""A Hugging Face Hub with a few models, which sends large files by way of another server."""

import hashlib
import json
import re
from pathlib import Path
from urllib.parse import unquote

from .message import Request, Response, part_of
from .web import WebServer


class ContentServer(WebServer):
    """The Hub's CDN, which has each file under its hash."""

    def __init__(self) -> None:
        super().__init__()
        self.blobs: dict[str, bytes] = {}

    def answer(self, request: Request) -> Response:
        return part_of(self.blobs[request.path[1:]], request.headers.get("range", ""))


class ModelHub(WebServer):
    def __init__(self, content: ContentServer) -> None:
        super().__init__()
        self.token = ""  # If set, every model is gated.
        self.commits: dict[tuple[str, str], dict[str, str]] = {}  # The hash of each file.
        self._branches: dict[str, str] = {}
        self._content = content

    def push(self, repository: str, folder: Path) -> str:
        """Makes the folder's files the main branch, and returns the commit."""
        files = {}
        for path in folder.iterdir():
            files[path.name] = hashlib.sha256(path.read_bytes()).hexdigest()
            self._content.blobs[files[path.name]] = path.read_bytes()
        commit = hashlib.sha1(f"{repository} {len(self.commits)}".encode()).hexdigest()
        self.commits[repository, commit] = files
        self._branches[repository] = commit
        return commit

    def answer(self, request: Request) -> Response:
        if self.token and request.headers.get("authorization") != f"Bearer {self.token}":
            return Response(401, headers={"x-error-message": "Access to this model is restricted."})
        if asked := re.fullmatch(r"/api/models/(.+)/(revision|tree)/([^/]+)", request.path):
            repository, question, revision = asked.groups()
            commit = self._branches.get(repository, "") if revision == "main" else revision
            if (files := self.commits.get((repository, commit))) is not None:
                reply = {"sha": commit} if question == "revision" else self._listing(files)
                return Response(200, json.dumps(reply).encode())
        elif asked := re.fullmatch(r"/(.+)/resolve/([^/]+)/(.+)", request.path):
            blob = self.commits.get((asked[1], asked[2]), {}).get(unquote(asked[3]))
            if blob is not None:
                return Response(302, headers={"location": f"{self._content.url}/{blob}"})
        return Response(404, headers={"x-error-message": "Repository not found"})

    def _listing(self, files: dict[str, str]) -> list[dict[str, object]]:
        sizes = {name: len(self._content.blobs[blob]) for name, blob in files.items()}
        return [
            {"type": "file", "path": name, "oid": blob[:40], "size": sizes[name]}
            | {"lfs": {"oid": blob, "size": sizes[name]}}
            for name, blob in files.items()
        ]
