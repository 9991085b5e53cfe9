"""Guards a native object that one thread of one process may use at a time."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

from pulse_rl import _core
from pulse_rl._errors import InvalidArgumentError

Native = TypeVar("Native")


class NativeHandle(Generic[Native]):
    """`free` is for an object that holds a lock or much memory, which must go at `close` even if a
    traceback still refers to the object.
    """

    def __init__(
        self, kind: str, native: Native, free: Callable[[Native], None] | None = None
    ) -> None:
        self._kind = kind
        self._native: Native | None = native
        self._free = free
        self._calls = 0
        self._process = os.getpid()
        self._lock = threading.RLock()
        self._closing = _core.Cancel()

    @property
    def forked(self) -> bool:
        return os.getpid() != self._process

    @property
    def usable(self) -> bool:
        return self._native is not None and not self.forked

    @contextmanager
    def use(self) -> Iterator[tuple[Native, _core.Cancel]]:
        """The object, and a token that `close` cancels."""
        if self.forked:
            raise InvalidArgumentError(
                f"this {self._kind} was made before a fork; make a new one in this process"
            )
        with self._lock:
            if (native := self._native) is None:
                raise InvalidArgumentError(f"this {self._kind} is closed")
            self._calls += 1
            try:
                yield native, self._closing.child()
            finally:
                self._calls -= 1
                self._free_if_closed(native)

    def close(self) -> None:
        """Stops a call that another thread is in, and frees the object."""
        if self.forked:
            return
        self._closing.cancel()
        with self._lock:
            native, self._native = self._native, None
            if native is not None:
                self._free_if_closed(native)

    def _free_if_closed(self, native: Native) -> None:
        """A signal handler may close during a call on its own thread. The call then frees."""
        if self._native is None and self._calls == 0 and self._free is not None:
            self._free(native)
