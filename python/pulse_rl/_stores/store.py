"""The base class of a store, the text that stands for one, and the conformance test."""

import abc
import itertools
import os
import re
import threading
import weakref
from collections.abc import Iterable
from typing import Any, TypeVar

from pulse_rl import _core
from pulse_rl._errors import InvalidArgumentError
from pulse_rl._records import PathLike

_Self = TypeVar("_Self", bound="Store")

_URL = re.compile(r"[a-z][a-z0-9-]*://[^?#\x00-\x1f\x7f]+")
_PASSWORD = re.compile(r"://[^/]*:[^/]*@")


class Store(abc.ABC):
    """A place for a stream's objects. Give one wherever a stream is asked for.

    Keys are relative to `url`, and made of letters, digits, `.`, `_` and `-`, with `/` between
    parts. Objects have at most 64 MiB. A write that has returned must be durable, and seen at once
    by every client, and no reader may see part of an object. `check_store` tests a store.

    PULSE calls the methods from several threads at once. Raise UnavailableError, ConnectionError or
    TimeoutError for a fault that may pass, and PULSE tries again. Any other exception counts as a
    refusal. Never answer a failure with None or False.

    Attributes:
        url: Names the place, as `SCHEME://...` with a scheme of your own. It must be the same in
            every process, differ between places, and hold no secret.
    """

    url: str

    def __new__(cls: type[_Self], *_arguments: Any, **_options: Any) -> _Self:
        store = super().__new__(cls)
        _made_here[id(store)] = store
        return store

    @abc.abstractmethod
    def get(self, key: str, limit: int) -> bytes | None:
        """The object, or None if it is absent. Bytes past the first `limit` may be left out."""

    @abc.abstractmethod
    def size(self, key: str) -> int | None:
        """The object's length, or None if it is absent."""

    @abc.abstractmethod
    def create(self, key: str, body: bytes) -> bool:
        """Writes only if the key is absent, and says whether it did.

        The service must test and write in one step, so that only one of several machines wins.
        """

    @abc.abstractmethod
    def put(self, key: str, body: bytes) -> None:
        """Writes whether or not the key exists."""

    @abc.abstractmethod
    def remove(self, key: str) -> None:
        """Deletes one object. An absent key is no error."""

    @abc.abstractmethod
    def list(self, prefix: str) -> Iterable[tuple[str, int]]:
        """The key and length of each object at any depth under `prefix`, in any order.

        `prefix` is empty or ends in `/`.
        """

    def __fspath__(self) -> str:
        check_process(self)
        return _Location(_name(self), self)


class _Location(str):
    """Keeps a store alive for a caller who holds only its text. Another process gets the text."""

    _store: Store

    def __new__(cls, text: str, store: Store) -> "_Location":
        location = super().__new__(cls, text)
        location._store = store
        return location

    def __deepcopy__(self, _memo: object) -> "_Location":
        return self

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)


_made_here: weakref.WeakValueDictionary[int, Store] = weakref.WeakValueDictionary()
_named: weakref.WeakValueDictionary[str, Store] = weakref.WeakValueDictionary()
_naming = threading.RLock()


def _forget_stores() -> None:
    global _naming
    _naming = threading.RLock()
    _made_here.clear()
    _named.clear()


os.register_at_fork(after_in_child=_forget_stores)


def check_process(store: Store) -> None:
    """A client's connections would be shared with the parent, and its threads are gone."""
    if _made_here.get(id(store)) is not store:
        raise InvalidArgumentError(
            f"this {type(store).__name__} was made before a fork; make a new one in this process"
        )


def checked_url(store: Store) -> str:
    url = getattr(store, "url", None)
    name = f"{type(store).__name__}.url"
    if not isinstance(url, str) or not _URL.fullmatch(url.rstrip("/")) or _PASSWORD.search(url):
        raise InvalidArgumentError(
            f"{name} must be set to SCHEME://PLACE, with a scheme in lower case, and with no "
            "password, '?' or '#'"
        )
    scheme = url.partition("://")[0]
    if _core.is_built_in(scheme):
        raise InvalidArgumentError(f"{name} starts with {scheme}://, which is PULSE's own scheme")
    return url.rstrip("/")


def _name(store: Store) -> str:
    """Its URL with a number, as in `az+1://...`. Clients of one place may differ in their rights,
    so neither another client's text nor the plain URL may lead to this one.
    """
    scheme, _, place = checked_url(store).partition("://")
    texts = (f"{scheme}+{number}://{place}" for number in itertools.count(1))
    with _naming:
        return next(text for text in texts if _named.setdefault(text, store) is store)


def named(text: str) -> Store | None:
    """The store of this process that gave `text` as its path."""
    return _named.get(text)


def check_store(first: PathLike, second: PathLike | None = None) -> None:
    """The conformance test. Raises UnsupportedError, with a line for each rule that is broken.

    `first` and `second` are separate clients of one place, as two machines would have. A URL or a
    folder is opened twice, and needs no `second`. The test writes about 1,200 objects and 130 MiB
    under `doctor/`, and removes them.
    """
    if isinstance(first, Store) and (second is None or second is first):
        raise InvalidArgumentError(
            "give check_store a second Store for the same place: one alone cannot show that its "
            "writes reach other machines, or exclude theirs"
        )
    _core.check_store(os.fspath(first), os.fspath(first if second is None else second))
