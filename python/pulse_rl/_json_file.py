"""Reads a file of JSON values, one a line or spread over lines, and keeps their line numbers."""

import codecs
import gzip
import json
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from pulse_rl import _core
from pulse_rl._errors import CorruptError, InvalidArgumentError, LocalIOError, NotFoundError

_MAX_BYTES = 1 << 30  # Its text and its values take several times as much memory.
_CHUNK_BYTES = 16 << 20
_NOT_SPACE = re.compile(r"[^\s\ufeff]")  # Joined files keep their byte-order marks.


def read_json_values(
    path: Path, *, may_be_cut: Callable[[], bool] | None = None
) -> Iterator[tuple[int, Any]]:
    try:
        data = _read(path)
    except FileNotFoundError:
        _core.refuse_url(path)
        raise NotFoundError(f"there is no file {path}") from None
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise LocalIOError(f"cannot read {path}: {reason}") from None
    return parse_json_values(data, str(path), may_be_cut=may_be_cut)


def parse_json_values(
    data: bytes | bytearray, name: str, *, may_be_cut: Callable[[], bool] | None = None
) -> Iterator[tuple[int, Any]]:
    """Yields each value after the number of its first line.

    A broken last line is left out if `may_be_cut()` says so, once the lines before it are read.
    """
    text = _decode(data, name, is_whole=may_be_cut is None)
    decoder = json.JSONDecoder(strict=False)  # People type tabs into strings.
    line, start, end = 1, 0, 0
    while found := _NOT_SPACE.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            first_line, _, rest = text[start:].partition("\n")
            if not rest.strip() and may_be_cut and may_be_cut():
                return
            reason = "it is nested too deeply" if isinstance(error, RecursionError) else str(error)
            if isinstance(error, json.JSONDecodeError):
                spans_lines = first_line.rstrip().endswith(("{", "["))
                if error.lineno > line and not spans_lines:
                    reason = "it is cut short"
                else:
                    line = error.lineno
                    reason = f"{error.msg.removesuffix(' at')} at column {error.colno}"
                    if found_there := text[error.pos : error.pos + 20].partition("\n")[0]:
                        reason += f", which has {found_there!r}"
            raise CorruptError(f"{name}, line {line}: not valid JSON: {reason}") from None
        yield line, value


def _read(path: Path) -> bytearray:
    """The size of a pipe, or of what a `.gz` file holds, shows only as it is read."""
    data = bytearray()
    size = path.stat().st_size
    with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
        while size <= _MAX_BYTES and (chunk := file.read(_CHUNK_BYTES)):
            data += chunk
            size = max(size, len(data))
    if size > _MAX_BYTES:
        raise InvalidArgumentError(f"{path} holds over 1 GiB, which is the most for a JSON file")
    return data


def _decode(data: bytes | bytearray, name: str, *, is_whole: bool) -> str:
    encoding = json.detect_encoding(data)
    try:
        text = codecs.getincrementaldecoder(encoding)().decode(data, final=is_whole)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(encoding, errors="replace").count("\n") + 1
        raise CorruptError(f"{name}, line {line}: not UTF-8 text; save it as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
