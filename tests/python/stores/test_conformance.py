"""`check_store` passes every built-in store, and fails a store for each way of being broken."""

import os
import re
import threading
import time
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import pytest

import pulse_rl
import servers
from harness import ServiceRemote

from .samples import MemoryStore


def broken_rules(first, second=None):
    with pytest.raises(pulse_rl.UnsupportedError) as caught:
        pulse_rl.check_store(first, second)
    return re.findall(r"^(\w+): ", str(caught.value), re.MULTILINE)


def test_a_correct_store_passes_and_keeps_only_what_it_had():
    objects = {"latest": [b"7"]}
    pulse_rl.check_store(MemoryStore(objects), MemoryStore(objects))
    assert objects == {"latest": [b"7"]}


@pytest.mark.slow
def test_the_guides_store_passes(tmp_path):
    page = (Path(__file__).parents[3] / "docs/guides/own-store.md").read_text()
    (code,) = (
        block for block in re.findall(r"```python\n(.*?)```", page, re.S) if "class " in block
    )
    names = {}
    exec(code, names)
    pulse_rl.check_store(*(names["SqliteStore"](f"sqlite://{tmp_path}/db") for _ in range(2)))


def test_one_client_is_not_enough():
    store = MemoryStore()
    for clients in ([store], [store, store]):
        with pytest.raises(pulse_rl.InvalidArgumentError, match="second"):
            pulse_rl.check_store(*clients)


class Overwrites(MemoryStore):
    def create(self, key, body):
        self.put(key, body)
        return True


class OverwritesAndDeniesIt(MemoryStore):
    def create(self, key, body):
        is_new = super().create(key, body)
        self.put(key, body)
        return is_new


class NeverAdmitsACreate(MemoryStore):
    def create(self, key, body):
        super().create(key, body)
        return False


class OverwritesIfLarge(MemoryStore):
    def create(self, key, body):
        if len(body) > 32 << 20:
            self.remove(key)
        return super().create(key, body)


class LooksAndThenWrites(MemoryStore):
    def create(self, key, body):
        if key in self.objects:
            return False
        time.sleep(0.002)  # A round trip.
        self.put(key, body)
        return True


class LocksOnlyItself(LooksAndThenWrites):
    def __init__(self, objects):
        super().__init__(objects)
        self._locks = {}

    def create(self, key, body):
        with self._locks.setdefault(key, threading.Lock()):
            return super().create(key, body)


class KeepsWritesToItself(MemoryStore):
    def __init__(self, objects):
        super().__init__(objects)
        self.objects = {}


class RemembersAbsence(MemoryStore):
    def __init__(self, objects):
        super().__init__(objects)
        self._absent = set()

    def get(self, key, limit):
        if key not in self.objects:
            self._absent.add(key)
        return None if key in self._absent else super().get(key, limit)


class CachesReads(MemoryStore):
    def __init__(self, objects):
        super().__init__(objects)
        self._cache = {}

    def get(self, key, limit):
        self._cache[key] = self._cache.get(key) or super().get(key, 1 << 30)
        return self._cache[key]


class WritesInPlace(MemoryStore):
    def put(self, key, body):
        super().put(key, body[: len(body) // 2])
        time.sleep(0.01)
        super().put(key, body)


class DeletesBeforeItPuts(MemoryStore):
    def put(self, key, body):
        self.remove(key)
        time.sleep(0.01)
        super().put(key, body)


class ReservesAndThenFills(MemoryStore):
    def create(self, key, body):
        if not super().create(key, b""):
            return False
        time.sleep(0.01 * (len(body) > 1000))
        self.put(key, body)
        return True


class NeverReplaces(MemoryStore):
    def put(self, key, body):
        self.create(key, body)


class TakesEmptyForAbsent(MemoryStore):
    def get(self, key, limit):
        return super().get(key, limit) or None


class TakesAbsentForEmpty(MemoryStore):
    def size(self, key):
        return super().size(key) or 0


class RaisesForAbsent(MemoryStore):
    def get(self, key, limit):
        return self.objects[key][0]


class ChangesLineEnds(MemoryStore):
    def put(self, key, body):
        super().put(key, body.replace(b"\r\n", b"\n"))


class ReadsOnlyTheFirstBlock(MemoryStore):
    def get(self, key, limit):
        return super().get(key, min(limit, 32 << 20))


class StopsShortOfTheLimit(MemoryStore):
    def get(self, key, limit):
        return super().get(key, limit - 1)


class IgnoresCase(MemoryStore):
    def put(self, key, body):
        super().put(key.lower(), body)

    def get(self, key, limit):
        return super().get(key.lower(), limit)


class RemovesByPrefix(MemoryStore):
    def remove(self, key):
        for found, _ in self.list(key) if "/remove/" in key else [(key, 0)]:
            super().remove(found)


class NeverRemoves(MemoryStore):
    def remove(self, key):
        pass


class RefusesToRemoveTwice(MemoryStore):
    def remove(self, key):
        del self.objects[key]


class ListsOneLevel(MemoryStore):
    def list(self, prefix):
        return [entry for entry in super().list(prefix) if "/" not in entry[0][len(prefix) :]]


class ListsOnePage(MemoryStore):
    def list(self, prefix):
        return super().list(prefix)[:1000]


class ListsWholeNames(MemoryStore):
    def list(self, prefix):
        return [(f"container/{key}", size) for key, size in super().list(prefix)]


class ListsNoSizes(MemoryStore):
    def list(self, prefix):
        return [(key, 0) for key, _ in super().list(prefix)]


class SharesStateBetweenThreads(MemoryStore):
    def get(self, key, limit):
        self.wanted = key
        time.sleep(0.001)
        return super().get(self.wanted, limit)


class NamesEachClientAnew(MemoryStore):
    def __init__(self, objects):
        super().__init__(objects)
        self.url = f"memory://{id(self):x}"


BROKEN = {
    Overwrites: "create_once",
    OverwritesAndDeniesIt: "create_once",
    NeverAdmitsACreate: "create_once",
    OverwritesIfLarge: "largest_object",
    LooksAndThenWrites: "racing_creates",
    LocksOnlyItself: "racing_creates",
    KeepsWritesToItself: "fresh_reads",
    RemembersAbsence: "fresh_reads",
    CachesReads: "fresh_reads",
    NeverReplaces: "fresh_reads",
    WritesInPlace: "whole_objects",
    DeletesBeforeItPuts: "whole_objects",
    ReservesAndThenFills: "whole_objects",
    TakesEmptyForAbsent: "contents",
    ChangesLineEnds: "contents",
    TakesAbsentForEmpty: "absence",
    RaisesForAbsent: "absence",
    ReadsOnlyTheFirstBlock: "largest_object",
    StopsShortOfTheLimit: "limit",
    IgnoresCase: "keys",
    RemovesByPrefix: "remove",
    NeverRemoves: "remove",
    RefusesToRemoveTwice: "remove",
    ListsOneLevel: "list",
    ListsWholeNames: "list",
    ListsNoSizes: "list",
    ListsOnePage: "many_objects",
    SharesStateBetweenThreads: "many_objects",
    NamesEachClientAnew: "names",
}
QUICK = (LocksOnlyItself,)


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=() if kind in QUICK else pytest.mark.slow) for kind in BROKEN]
)
def test_a_broken_store_fails_the_rule_that_it_breaks(kind):
    objects = {}
    assert BROKEN[kind] in broken_rules(kind(objects), kind(objects))


@pytest.mark.slow
def test_a_folder_passes_also_when_read_over_http(tmp_path):
    pulse_rl.check_store(tmp_path)
    with servers.StaticServer(tmp_path) as web:
        pulse_rl.check_store(tmp_path, web.url)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
@pytest.mark.parametrize("service", ["s3", "seaweedfs", "gs", "gs_token", "hf"])
def test_a_bucket_passes(request, service):
    with ExitStack() as stack:
        if service != "seaweedfs":
            s3 = request.getfixturevalue("s3_server")
        elif servers.find_seaweedfs():
            s3, service = stack.enter_context(servers.SeaweedServer()), "s3"
        else:
            pytest.skip("needs SeaweedFS: scripts/install_s3_server.sh seaweedfs")
        remote = stack.enter_context(ServiceRemote.open(s3, service))
        stack.enter_context(mock.patch.dict(os.environ, remote.direct["env"], clear=True))
        pulse_rl.check_store(remote.location)
        assert remote.objects() == {}
