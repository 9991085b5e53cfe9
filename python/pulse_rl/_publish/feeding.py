"""Hands arrays to a draft in batches, in place where it can and through a buffer otherwise."""

from pulse_rl import _core
from pulse_rl._arrays.array import Array, Memory
from pulse_rl._arrays.staging import GRID_BYTES, Staging
from pulse_rl._records import TensorInfo

# A short-lived tensor below this size is copied to wait for others, as small batches code worse.
_BATCH_BYTES = 32 << 20
_ALIGNMENT = 64


class Feeder:
    def __init__(self, draft: _core.Draft, staging: Staging) -> None:
        self._draft = draft
        self._staging = staging
        self._pieces: list[tuple[tuple[TensorInfo, int, int], int, Memory]] = []
        self._staged_bytes = 0

    def add(self, array: Array, info: TensorInfo, begin: int, lasting: bool) -> None:
        """Adds `array` as the bytes of `info` from `begin`. Unless `lasting`, reads it at once."""
        shard = (info, begin, begin + array.nbytes)
        memory = array.memory()
        if memory is not None and (lasting or array.nbytes >= _BATCH_BYTES):
            self._pieces.append((shard, begin, memory))
            if not lasting:
                self.flush()
            return
        buffer = self._staging.buffer_for(array)
        if not array.nbytes:
            self._pieces.append((shard, begin, buffer[:0]))
        offset, end = shard[1:]
        while offset < end:
            reach = offset + len(buffer) - self._staged_bytes
            stop = end if end <= reach else reach - reach % GRID_BYTES
            if stop <= offset:
                self.flush()
                continue
            piece = buffer[self._staged_bytes :][: stop - offset]
            array.read(offset - begin, piece)
            self._pieces.append((shard, offset, piece))
            self._staged_bytes += len(piece) + -len(piece) % _ALIGNMENT
            offset = stop

    def flush(self) -> None:
        pieces, self._pieces, self._staged_bytes = self._pieces, [], 0
        if pieces:
            self._draft.add(pieces)
