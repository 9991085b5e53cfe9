"""Makes one request of a Store, and turns its result or its exception into plain values."""

import inspect
import re
import traceback
from collections.abc import Iterable
from numbers import Integral
from pathlib import Path
from typing import Any

from pulse_rl._errors import DeniedError, InvalidArgumentError, PulseError, UnavailableError
from pulse_rl._stores.store import Store, check_process

# Signed addresses carry their secret in the query, and SDKs quote them in errors.
_QUERY = re.compile(r"\?[^\s=]+=\S*")
_LONGEST_MESSAGE = 500


def call(store: Store, method: str, key: str, body: bytes, limit: int) -> tuple[str, object]:
    """Gives "" and a plain result, or an error's code and message. It never raises."""
    try:
        check_process(store)
    except InvalidArgumentError as error:
        return error.code, str(error)
    name = f"{type(store).__name__}.{method}"
    arguments = {"get": (limit,), "create": (body,), "put": (body,)}.get(method, ())
    try:
        return "", _plain(method, getattr(store, method)(key, *arguments))
    except _WrongResult as error:
        return DeniedError.code, f"{name} returned {error}"
    except (UnavailableError, ConnectionError, TimeoutError) as error:
        return UnavailableError.code, explain(name, error)
    except BaseException as error:
        # NotFoundError too: passed on, it would say that the stream is damaged.
        return DeniedError.code, explain(name, error)


class _WrongResult(Exception):
    def __init__(self, result: object, wanted: str) -> None:
        super().__init__(f"{type(result).__name__}, where PULSE needs {wanted}")


def _plain(method: str, result: Any) -> object:
    """A result is never guessed at: a forgotten `return` must not read as "the key is taken"."""
    if inspect.iscoroutine(result):
        result.close()
        raise _WrongResult(result, "a method that is not async")
    if method == "get":
        if result is not None and not isinstance(result, bytes | bytearray | memoryview):
            raise _WrongResult(result, "bytes or None")
        return None if result is None else bytes(result)
    if method == "size":
        return None if result is None else _length(result)
    if method == "create":
        if not isinstance(result, bool):
            raise _WrongResult(result, "True or False")
        return result
    if method == "list":
        if not isinstance(result, Iterable):
            raise _WrongResult(result, "pairs of a key and a length")
        return [_entry(entry) for entry in result]
    if result is False or inspect.isgenerator(result):
        raise _WrongResult(result, "None, or an exception")
    return None


def _length(result: object) -> int:
    if isinstance(result, bool) or not isinstance(result, Integral) or not 0 <= int(result) < 2**63:
        raise _WrongResult(result, "a length in bytes")
    return int(result)


def _entry(entry: object) -> tuple[str, int]:
    match entry:
        case (str(key), length):
            return _printable(key), _length(length)
    raise _WrongResult(entry, "a pair of a key and a length")


def _printable(text: str) -> str:
    return text.encode(errors="replace").decode()


def explain(culprit: str, error: BaseException) -> str:
    """One line, since the exception itself cannot pass through the extension."""
    text = str(error) if isinstance(error, PulseError) else _summary(error)
    return _printable(f"{culprit}: {_QUERY.sub('?...', ' '.join(text.split()))[:_LONGEST_MESSAGE]}")


def _summary(error: BaseException) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = f"{Path(frame.filename).name}:{frame.lineno}"
    return f"at {place}, {''.join(traceback.format_exception_only(type(error), error))}"
