"""Streams in a Store that is written in Python."""

import gc
import os
import pickle
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from numpy_weights import blank, raw, weights
from test_process import PATIENCE_SECONDS, finish, run, start

import pulse_rl
from pulse_rl import _core
from pulse_rl.integrations import WeightReceiver, WeightSender

from .samples import FolderStore, MemoryStore


def publish(stream, *steps, **options):
    with pulse_rl.Publisher(stream, **options) as publisher:
        for step in steps:
            publisher.publish(weights(step), step=step).wait()


def received(stream, **choice):
    served = blank(weights())
    with (
        pulse_rl.Subscriber(stream) as subscriber,
        subscriber.stage(timeout=60, **choice) as update,
    ):
        update.apply_to(served)
    return raw(served)


def with_method(name, method):
    return type("Odd", (MemoryStore,), {name: method})()


def raising(error):
    def method(*_):
        raise error

    return method


def test_every_call_takes_a_store(tmp_path):
    store = MemoryStore()
    publish(store, 0, 1, 2, 3, anchor_every=3)
    assert [entry.step for entry in pulse_rl.log(store)] == [0, 1, 2, 3]
    pulse_rl.pin(store, 1, "best")
    report = pulse_rl.collect_garbage(store, retention=pulse_rl.Retention(versions=1, anchors=1))
    assert 2 in report.patches and 1 not in report.patches
    assert received(store, pin="best") == raw(weights(1))
    assert received(store) == raw(weights(3))
    pulse_rl.unpin(store, "best")
    assert pulse_rl.pull(store, tmp_path / "out").version == 3


def test_a_second_publisher_is_fenced():
    objects = {}
    with pulse_rl.Publisher(MemoryStore(objects)) as first:
        first.publish(weights(0)).wait()
        with pytest.raises(pulse_rl.FencedError):
            publish(MemoryStore(objects), 1)


def test_a_publisher_refuses_a_store_whose_create_overwrites():
    store = with_method("create", lambda self, key, body: self.put(key, body) or True)
    with pytest.raises(pulse_rl.PulseError, match="single"):
        publish(store, 0)


def test_an_adapter_keeps_its_store_alive_and_then_lets_it_go():
    store = MemoryStore()
    objects, alive = store.objects, weakref.ref(store)
    sender = WeightSender(store)
    del store
    gc.collect()
    sender.publish(weights(0))
    sender.close()
    assert received(MemoryStore(objects)) == raw(weights(0))
    del sender
    gc.collect()
    assert alive() is None


def test_two_clients_of_one_place_are_not_mixed_up():
    writer = MemoryStore()
    reader = with_method("create", raising(PermissionError("read-only")))
    reader.objects, reader.url = writer.objects, writer.url
    writing, reading = os.fspath(writer), os.fspath(reader)
    publish(writing, 0)
    with pytest.raises(pulse_rl.DeniedError, match="read-only"):
        pulse_rl.pin(reading, 0, "best")
    assert type(pickle.loads(pickle.dumps(reading))) is str
    with pytest.raises(pulse_rl.InvalidArgumentError, match="entry point"):
        pulse_rl.log(writer.url)


def test_a_prefix_can_be_added_to_a_stores_text():
    store = MemoryStore()
    publish(f"{os.fspath(store)}/runs/a/", 0, 1)
    assert all(key.startswith("runs/a/") for key in store.objects)
    assert pulse_rl.collect_garbage(f"{os.fspath(store)}/runs/a").newest_version == 1
    with pytest.raises(pulse_rl.InvalidArgumentError, match="prefix"):
        pulse_rl.log(f"{os.fspath(store)}/../other")


def test_an_entry_point_serves_a_url_in_every_process(provide, tmp_path, monkeypatch):
    url = f"folder://{tmp_path}/stream"
    with pytest.raises(pulse_rl.InvalidArgumentError, match=r"entry point 'folder'"):
        pulse_rl.log(url)
    provide({"folder": "stores.samples:FolderStore", "bad": "absent_module:Store"})
    publish(url, 0, 1)
    assert received(tmp_path / "stream") == raw(weights(1))
    script = "sys.path.append(sys.argv[2]); print(len(pulse_rl.log(stream)))"
    assert run(script, os.fspath(FolderStore(url)), tmp_path / "site") == "2\n"
    with pytest.raises(pulse_rl.InvalidArgumentError, match="absent_module"):
        pulse_rl.log("bad://place")


@pytest.mark.slow
def test_a_hosts_service_opens_the_store_by_its_entry_point(provide, tmp_path, monkeypatch):
    monkeypatch.setenv("PULSE_MIRROR_LINGER", "0")
    provide({"folder": "stores.samples:FolderStore"})
    store = FolderStore(f"folder://{tmp_path}/stream")
    publish(store, 0, 1)
    receiver = WeightReceiver(store)
    try:
        receiver.stage(1)
        assert dict(receiver.tensors())["positions"].tolist() == list(range(10))
    finally:
        receiver.close()


@pytest.mark.parametrize(
    "url",
    [None, "/data/run", "s3://bucket/run", "AZ://a", "az://a?sig=hunter2", "az://u:hunter2@a"],
)
def test_a_bad_url_is_refused_and_not_shown(url):
    store = MemoryStore()
    store.url = url
    with pytest.raises(pulse_rl.InvalidArgumentError, match=r"MemoryStore\.url") as caught:
        pulse_rl.log(store)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("error", [pulse_rl.UnavailableError, ConnectionResetError, TimeoutError])
@pytest.mark.parametrize("lands", [False, True])
def test_a_run_goes_through_faults_that_pass(error, lands):
    """The first try of every request fails, before or after it has had its effect."""
    store, failed = MemoryStore(), set()

    def flaky(name, method):
        def call(key, *rest):
            if (name, key) in failed:
                return method(key, *rest)
            failed.add((name, key))
            if lands:
                method(key, *rest)
            raise error("try again")

        return call

    for name in ("get", "size", "create", "put", "remove", "list"):
        setattr(store, name, flaky(name, getattr(store, name)))
    publish(store, 0, 1, 2)
    assert [entry.full for entry in pulse_rl.log(store)] == [True, False, False]
    assert received(store) == raw(weights(2)) and len(failed) > 10


def test_a_running_publisher_waits_out_an_exception_that_it_does_not_know(monkeypatch):
    monkeypatch.delenv("PULSE_STORE_PATIENCE")
    store, errors = MemoryStore(), []

    def create(key, body):
        if errors and key.startswith("versions/"):
            raise errors.pop()
        return MemoryStore.create(store, key, body)

    store.create = create
    with pulse_rl.Publisher(store) as publisher:
        publisher.publish(weights(0)).wait()
        errors.append(RuntimeError("the token has expired"))
        publisher.publish(weights(1)).wait()
    assert not errors and received(store) == raw(weights(1))


@pytest.mark.parametrize(
    "error", [KeyError("k"), FileNotFoundError(), pulse_rl.NotFoundError("x"), SystemExit(3)]
)
def test_another_exception_is_a_refusal_and_never_an_absence(error):
    with pytest.raises(pulse_rl.DeniedError, match=r"Odd\.get"):
        pulse_rl.log(with_method("get", raising(error)))


def test_an_error_says_where_it_arose_and_hides_a_signature():
    error = OSError("cannot get https://a.example/b?sv=1&sig=hunter2 \udcff")
    with pytest.raises(pulse_rl.DeniedError, match=r"stores.py:\d+, OSError: cannot") as caught:
        pulse_rl.log(with_method("get", raising(error)))
    assert "hunter2" not in str(caught.value)


async def never_awaited(*_):
    pass


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("get", lambda *_: "text"),
        ("get", lambda *_: 5),
        ("size", lambda *_: -1),
        ("size", lambda *_: False),
        ("create", lambda *_: None),
        ("create", lambda *_: {"etag": "1"}),
        ("put", never_awaited),
        ("put", lambda *_: False),
        ("list", lambda *_: None),
        ("list", lambda *_: ["ab"]),
    ],
)
def test_a_result_of_the_wrong_kind_is_named(name, method):
    store, cancel = _core.Store(os.fspath(with_method(name, method))), _core.Cancel()
    with pytest.raises(pulse_rl.DeniedError, match=rf"Odd\.{name} returned"):
        store.get("key", 1, cancel)
        store.size("key", cancel)
        store.create("key", b"", cancel)
        store.put("key", b"", cancel)
        store.keys("", cancel)


@pytest.fixture
def stuck():
    """A store whose reads do not return, and an event that is set once one has begun."""
    entered, released = threading.Event(), threading.Event()

    def wait(*_):
        entered.set()
        released.wait()

    store = with_method("get", wait)
    store.size = wait
    yield store, entered
    released.set()


def test_closing_stops_a_call_that_is_stuck_in_python(stuck):
    store, entered = stuck
    subscriber = pulse_rl.Subscriber(store)
    with ThreadPoolExecutor() as pool:
        staging = pool.submit(subscriber.stage)
        assert entered.wait(PATIENCE_SECONDS)
        subscriber.close()
        assert isinstance(staging.exception(), pulse_rl.CancelledError)


def test_a_stuck_call_counts_as_an_outage(stuck, monkeypatch):
    monkeypatch.setenv("PULSE_STORE_CALL_TIMEOUT", "0.01")
    with pytest.raises(pulse_rl.UnavailableError, match=r"did not return.*tried 8 times"):
        _core.Store(os.fspath(stuck[0])).size("key", _core.Cancel())


SAMPLES = "import threading, time; from stores.samples import *\n"


def test_ctrl_c_stops_a_call_that_is_stuck_in_python():
    process = start(
        SAMPLES
        + "class Stuck(MemoryStore):\n"
        + "    def get(self, *_): print(flush=True); threading.Event().wait()\n"
        + "pulse_rl.log(Stuck())",
        "",
    )
    process.stdout.readline()
    process.send_signal(signal.SIGINT)
    _, errors, status = finish(process, PATIENCE_SECONDS)
    assert status == -signal.SIGINT and errors.endswith("KeyboardInterrupt\n")


def test_a_publisher_that_is_left_open_finishes_at_exit(tmp_path):
    run(
        SAMPLES
        + "class Slow(FolderStore):\n"
        + "    def create(self, *given): time.sleep(0.05); return super().create(*given)\n"
        + "publisher = pulse_rl.Publisher(Slow(stream))\n"
        + "for step in range(2): publisher.publish(weights(step))",
        f"folder://{tmp_path}/stream",
    )
    assert received(tmp_path / "stream") == raw(weights(1))


@pytest.mark.parametrize(
    "work",
    [
        "time.sleep(0.02)",
        *(pytest.param(w, marks=pytest.mark.slow) for w in ("pass", "while True: pass")),
    ],
)
def test_the_interpreter_exits_while_a_daemon_thread_uses_the_store(work):
    run(
        SAMPLES
        + "entered = threading.Event()\n"
        + "class Busy(MemoryStore):\n"
        + f"    def get(self, *_):\n        entered.set()\n        {work}\n"
        + "class SlowExit:\n"
        + "    def __del__(self, sleep=time.sleep): sleep(0.3)\n"
        + "sys.modules['slow_exit'] = SlowExit()\n"
        + "stage = pulse_rl.Subscriber(Busy(), poll=0.001).stage\n"
        + "threading.Thread(target=stage, daemon=True).start()\n"
        + "entered.wait()",
        "",
    )


def test_a_forked_child_must_make_its_own_store(tmp_path):
    output = run(
        SAMPLES
        + """
import warnings; warnings.simplefilter("ignore", DeprecationWarning)
store = FolderStore(stream)
publisher = pulse_rl.Publisher(store)
publisher.publish(weights(0)).wait()
opened = pulse_rl._core.Store(os.fspath(store))
if os.fork() == 0:
    for use in (lambda: pulse_rl.log(store), lambda: opened.size("a", pulse_rl._core.Cancel())):
        try:
            use()
        except pulse_rl.InvalidArgumentError as error:
            print("before a fork" in str(error))
    print(len(pulse_rl.log(FolderStore(stream))))
    sys.exit()
assert os.wait()[1] == 0
publisher.publish(weights(1)).wait()
""",
        f"folder://{tmp_path}/stream",
    )
    assert output.split() == ["True", "True", "1"]
    assert received(tmp_path / "stream") == raw(weights(1))
