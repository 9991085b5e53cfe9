"""Lossless sparse weight synchronisation from a trainer to its inference workers."""

from pulse_rl import _core
from pulse_rl.errors import (
    CancelledError,
    CorruptError,
    DeniedError,
    FencedError,
    InvalidArgumentError,
    LocalIOError,
    NotFoundError,
    PulseError,
    StreamReplacedError,
    TimedOutError,
    UnavailableError,
    UnsupportedError,
    UntrustedError,
    WrongBaseError,
)
from pulse_rl.loco import LoCo
from pulse_rl.patches import apply, apply_files, diff, diff_files, digest, inspect_patch
from pulse_rl.publisher import Publisher, Receipt
from pulse_rl.puller import Puller, pull
from pulse_rl.records import (
    Arrival,
    GcReport,
    LoCoRound,
    PatchInfo,
    Retention,
    SparseChange,
    TensorInfo,
    VersionInfo,
    WholeTensor,
)
from pulse_rl.streams import collect_garbage, keygen, log, pin, unpin
from pulse_rl.subscriber import Subscriber
from pulse_rl.transforms import BlockFp8, Transform
from pulse_rl.update import Update

__version__ = _core.version()
simd_target = _core.simd_target

__all__ = [
    "Arrival",
    "BlockFp8",
    "CancelledError",
    "CorruptError",
    "DeniedError",
    "FencedError",
    "GcReport",
    "InvalidArgumentError",
    "LoCo",
    "LoCoRound",
    "LocalIOError",
    "NotFoundError",
    "PatchInfo",
    "Publisher",
    "Puller",
    "PulseError",
    "Receipt",
    "Retention",
    "SparseChange",
    "StreamReplacedError",
    "Subscriber",
    "TensorInfo",
    "TimedOutError",
    "Transform",
    "UnavailableError",
    "UnsupportedError",
    "UntrustedError",
    "Update",
    "VersionInfo",
    "WholeTensor",
    "WrongBaseError",
    "apply",
    "apply_files",
    "collect_garbage",
    "diff",
    "diff_files",
    "digest",
    "inspect_patch",
    "keygen",
    "log",
    "pin",
    "pull",
    "simd_target",
    "unpin",
]
