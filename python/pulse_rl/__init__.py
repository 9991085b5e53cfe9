"""Lossless sparse weight synchronisation from a trainer to its inference workers.

A `Publisher` (`_publish/`) writes versions of a model to a stream, and a `Subscriber` or a `Puller`
(`_receive/`) reads them. Both use `_model/` to find a model's checkpoint, `_arrays/` to reach the
bytes of its tensors, and the C++ extension `_core` for all work on those bytes. Nothing in that
path imports `integrations/`, `_loco/`, `_rl/` or `_report/`, which are built on it.
"""

import importlib as _importlib
import typing as _typing

from pulse_rl import _core
from pulse_rl._errors import (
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
from pulse_rl._fleet import Copier, CopyReport, FollowerReport, StreamStatus, copy, status
from pulse_rl._publish.repairs import detach, revert
from pulse_rl._receive.puller import Puller, pull
from pulse_rl._records import (
    Arrival,
    CheckpointInfo,
    GcReport,
    LoCoRound,
    PatchInfo,
    Retention,
    SparseChange,
    TensorInfo,
    VersionInfo,
    WholeTensor,
)
from pulse_rl._stores.store import Store, check_store
from pulse_rl._streams import collect_garbage, keygen, log, pin, unpin

if _typing.TYPE_CHECKING:
    from pulse_rl._loco.loco import LoCo
    from pulse_rl._patches import apply, apply_files, diff, diff_files, digest, inspect_patch
    from pulse_rl._publish.publisher import Publisher, Receipt
    from pulse_rl._publish.transforms import BlockFp8, Transform
    from pulse_rl._receive.subscriber import Subscriber
    from pulse_rl._receive.update import Update
    from pulse_rl._task import Problem, Score, Task
else:
    # These import NumPy or PyTorch, which would double the memory of a process that only follows.
    _IMPORTED_ON_USE = {
        "_loco.loco": ["LoCo"],
        "_patches": ["apply", "apply_files", "diff", "diff_files", "digest", "inspect_patch"],
        "_publish.publisher": ["Publisher", "Receipt"],
        "_publish.transforms": ["BlockFp8", "Transform"],
        "_receive.subscriber": ["Subscriber"],
        "_receive.update": ["Update"],
        "_task": ["Problem", "Score", "Task"],
    }

    def __getattr__(name: str) -> object:
        for module, names in _IMPORTED_ON_USE.items():
            if name in names:
                return getattr(_importlib.import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return list({*globals(), *__all__})


__version__ = _core.version()


def simd_target() -> str:
    """The instruction set that the kernels run on, such as "AVX2"."""
    return _core.simd_target()


__all__ = [
    "Arrival",
    "BlockFp8",
    "CancelledError",
    "CheckpointInfo",
    "Copier",
    "CopyReport",
    "CorruptError",
    "DeniedError",
    "FencedError",
    "FollowerReport",
    "GcReport",
    "InvalidArgumentError",
    "LoCo",
    "LoCoRound",
    "LocalIOError",
    "NotFoundError",
    "PatchInfo",
    "Problem",
    "Publisher",
    "Puller",
    "PulseError",
    "Receipt",
    "Retention",
    "Score",
    "SparseChange",
    "Store",
    "StreamReplacedError",
    "StreamStatus",
    "Subscriber",
    "Task",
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
    "check_store",
    "collect_garbage",
    "copy",
    "detach",
    "diff",
    "diff_files",
    "digest",
    "inspect_patch",
    "keygen",
    "log",
    "pin",
    "pull",
    "revert",
    "simd_target",
    "status",
    "unpin",
]

# Tracebacks and users' pickles then hold the public name, which outlasts a private module.
for _value in map(globals().get, __all__):
    if _value and _value.__module__ in ("pulse_rl._errors", "pulse_rl._fleet", "pulse_rl._records"):
        _value.__module__ = __name__
