"""The calls that change what a stream holds, with no trainer's weights."""

import os

from pulse_rl import _core
from pulse_rl._errors import InvalidArgumentError
from pulse_rl._options import Trust, key_files, selector
from pulse_rl._records import PathLike, VersionInfo


def revert(
    stream: PathLike,
    version: int | None = None,
    *,
    step: int | None = None,
    pin: str | None = None,
    key: PathLike | None = None,
    trust: Trust = None,
    takeover: bool = False,
    single_writer: bool = False,
    seed: PathLike | None = None,
    spool: PathLike | None = None,
) -> VersionInfo:
    """Publishes an earlier version's weights, files, step and metadata again, as the newest.

    Args:
        key: A file from `keygen`, to sign with. A signed stream needs it.
        trust: The keys whose versions may be put back. By default that is `key`'s.
        takeover: Make a running trainer stop at its next commit, where that would raise
            FencedError.
        single_writer: Vouches for a store that ignores conditional writes.
        seed: Where the stream's base model is, if it has one.
        spool: A folder that holds the weights meanwhile.
    """
    if version is None and step is None and pin is None:
        raise InvalidArgumentError("give the version, step or pin to go back to")
    info = _core.revert(
        _core.Stream(os.fspath(stream)),
        *selector(version, step, pin),
        key=key,
        trust=key_files(trust),
        takeover=takeover,
        single_writer=single_writer,
        seed=seed,
        spool=spool,
    )
    return VersionInfo(**info)


def detach(stream: PathLike, *, seed: PathLike | None = None) -> int:
    """Copies the stream's base model into it, so that every version needs the stream alone.

    Returns the bytes uploaded, which is 0 if it already stood alone.
    """
    return _core.detach(_core.Stream(os.fspath(stream)), seed)
