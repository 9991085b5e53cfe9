"""A plain web server for a folder. With the "cache" fault it is a CDN."""

import re
import ssl
from pathlib import Path
from urllib.parse import unquote

from .message import Request, Response
from .web import WebServer

_NOT_FOUND = Response(404, b"<html>Not found</html>", {"content-type": "text/html"})


class StaticServer(WebServer):
    """Serves `folder` at /, and redirects /moved/PATH to /PATH."""

    def __init__(self, folder: Path, tls: ssl.SSLContext | None = None) -> None:
        super().__init__(tls)
        self._folder = folder.resolve()

    def answer(self, request: Request) -> Response:
        if request.method != "GET":
            return Response(405)
        if request.path.startswith("/moved/"):
            return Response(302, headers={"location": request.target.removeprefix("/moved")})
        path = (self._folder / unquote(request.path).lstrip("/")).resolve()
        if not path.is_relative_to(self._folder) or not path.is_file():
            return _NOT_FOUND
        body = path.read_bytes()
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("range", ""))
        if not wanted:
            return Response(200, body)
        first, last = int(wanted[1]), min(int(wanted[2]), len(body) - 1)
        if first > last:
            return Response(416, headers={"content-range": f"bytes */{len(body)}"})
        extent = f"bytes {first}-{last}/{len(body)}"
        return Response(206, body[first : last + 1], {"content-range": extent})
