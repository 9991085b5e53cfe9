"""A plain web server for a folder. With the "cache" fault it is a CDN."""

import ssl
from pathlib import Path
from urllib.parse import unquote

from .message import Request, Response, part_of
from .web import WebServer

_NOT_FOUND = Response(404, b"<html>Not found</html>", {"content-type": "text/html"})


class StaticServer(WebServer):
    """Serves `folder` at /. It redirects /moved/PATH to /PATH, and /redirect?to=URL to URL."""

    def __init__(self, folder: Path, tls: ssl.SSLContext | None = None) -> None:
        super().__init__(tls)
        self._folder = folder.resolve()

    def answer(self, request: Request) -> Response:
        if request.method != "GET":
            return Response(405)
        if request.path.startswith("/moved/"):
            return Response(302, headers={"location": request.target.removeprefix("/moved")})
        if request.path == "/redirect":
            return Response(302, headers={"location": request.parameters["to"]})
        path = (self._folder / unquote(request.path).lstrip("/")).resolve()
        if not path.is_relative_to(self._folder) or not path.is_file():
            return _NOT_FOUND
        return part_of(path.read_bytes(), request.headers.get("range", ""))
