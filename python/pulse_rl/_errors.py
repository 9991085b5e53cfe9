"""One exception for each error code of the C++ library."""

from typing import ClassVar


class PulseError(Exception):
    """Every failure that PULSE reports. `code` is the name that `pulse --json` prints."""

    code: ClassVar[str] = "error"


class InvalidArgumentError(PulseError, ValueError):
    """The call, its options or its tensors are wrong."""

    code = "invalid_argument"


class NotFoundError(PulseError, LookupError):
    """A file, stream, version or object is absent."""

    code = "not_found"


class CorruptError(PulseError):
    """Bytes break their format, or fail their checksum."""

    code = "corrupt"


class UnsupportedError(PulseError):
    """A kind of file or tensor that PULSE does not read, or a newer format."""

    code = "unsupported"


class WrongBaseError(PulseError):
    """A patch was made for other weights."""

    code = "wrong_base"


class LocalIOError(PulseError, OSError):
    """A local file failed, or changed while it was read."""

    code = "io"


class UnavailableError(PulseError):
    """The store, or another rank, failed in a way that may pass."""

    code = "unavailable"


class DeniedError(PulseError):
    """The store refused the credentials or the operation."""

    code = "denied"


class FencedError(PulseError):
    """Another writer took the stream."""

    code = "fenced"


class StreamReplacedError(PulseError):
    """The stream is not the one that was being followed."""

    code = "stream_replaced"


class UntrustedError(PulseError):
    """A signature is absent or wrong."""

    code = "untrusted"


class TimedOutError(PulseError, TimeoutError):
    """What was waited for did not come in time."""

    code = "timeout"


class CancelledError(PulseError):
    """The call was stopped, as by `close` from another thread."""

    code = "cancelled"


def first_line(error: BaseException) -> str:
    """Of another library's message, which may go on for pages."""
    return str(error).strip().partition("\n")[0]


def error_class(code: str) -> type[PulseError]:
    """The exception for a code. The extension calls this to raise."""
    # A subclass that only inherits its code, such as a user's, does not stand for that code.
    kinds = PulseError.__subclasses__()
    return next((kind for kind in kinds if vars(kind).get("code") == code), PulseError)
