"""Each limit, met by a harmless program that succeeds where the limit is absent."""

import socket
import textwrap

import pytest

from pulse_rl import UnavailableError, UnsupportedError
from pulse_rl._rl.settings import TaskSettings
from pulse_rl._rl.tasks.sandbox import Outcome, Program, Sandbox


@pytest.fixture(scope="module")
def sandbox(bubblewrap):
    return Sandbox(TaskSettings(score_seconds=1, score_megabytes=128))


@pytest.fixture(scope="module")
def no_sandbox():
    return Sandbox(TaskSettings(score_seconds=1, unsafe_no_sandbox=True))


def completes(runner, body):
    code = f"import os, time\ndef f():\n{textwrap.indent(body, '    ')}\n    return 1"
    outcome = runner.run(Program(code, "", ("assert f() == 1",)))
    assert outcome.valid
    return outcome.passed == 1


def passes_as_a_test(runner, body):
    """Tests have no filter on system calls, so this meets bubblewrap's own limits."""
    return runner.run(Program("def f(): pass", "", (body,))).passed == 1


@pytest.mark.parametrize("attempt", [completes, passes_as_a_test])
def test_there_is_no_network(sandbox, no_sandbox, attempt):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        connect = f"import socket; socket.socket().connect({server.getsockname()})"
        assert not attempt(sandbox, connect)
        with pytest.raises(BlockingIOError):
            server.accept()
        assert attempt(no_sandbox, connect)
        server.accept()[0].close()


def test_the_users_files_can_be_neither_read_nor_written(sandbox, no_sandbox, tmp_path):
    file = tmp_path / "notes"
    file.write_text("mine")
    read, write = f"open({str(file)!r}).read()", f"open({str(file)!r}, 'w').close()"
    assert not completes(sandbox, read) and not completes(sandbox, write)
    assert file.read_text() == "mine"
    assert completes(no_sandbox, read) and completes(no_sandbox, write)
    assert file.read_text() == ""


def test_what_is_visible_is_read_only(sandbox):
    """Asks the kernel and writes nothing, so that a failure harms no file."""
    folders = "['/', '/usr/lib', os.path.dirname(os.__file__), '/pulse/sandboxed']"
    assert completes(sandbox, f"assert all(os.access(path, os.R_OK) for path in {folders})")
    assert completes(sandbox, f"assert not any(os.access(path, os.W_OK) for path in {folders})")


def test_the_environment_is_not_passed_on(sandbox, monkeypatch):
    monkeypatch.setenv("MY_SETTING", "1")
    assert completes(sandbox, "assert 'MY_SETTING' not in os.environ")


def write_files(count, size):
    """Then waits for the tester to look."""
    write = f"with open(str(n), 'wb') as file: file.write(bytes({size}))"
    return f"for n in range({count}):\n    {write}\n{'time.sleep(3)' if count > 2 else ''}"


def test_the_scratch_folder_is_small_and_new_each_time(sandbox):
    assert completes(sandbox, write_files(2, 1 << 20))
    assert completes(sandbox, "assert os.listdir() == []")
    assert not completes(sandbox, write_files(2, 10 << 20))
    assert not completes(sandbox, write_files(2000, 0))


def test_memory_is_limited(sandbox):
    assert completes(sandbox, "bytearray(16 << 20)")
    assert not completes(sandbox, "bytearray(200 << 20)")


def test_cpu_time_is_limited_and_earlier_tests_count(sandbox):
    code = (
        "import time\ndef f(seconds):\n    while time.process_time() < seconds: pass\n    return 1"
    )
    assert sandbox.run(Program(code, "", ("assert f(0.2)", "assert f(2)"))) == Outcome(True, 1)


def test_sleeping_is_limited(sandbox):
    assert not completes(sandbox, "time.sleep(20)")


@pytest.mark.parametrize(
    "start",
    [
        "os.waitpid(os.fork() or os._exit(0), 0)",
        "import threading; threading.Thread(target=int).start()",
        "import subprocess, sys; subprocess.run([sys.executable, '-SV'])",
    ],
)
def test_no_process_or_thread_can_start(sandbox, no_sandbox, start):
    assert not completes(sandbox, start)
    assert completes(no_sandbox, start)


def test_output_is_discarded(sandbox, capfd):
    assert completes(sandbox, "print('x' * (8 << 20)); os.write(2, b'noise')")
    assert capfd.readouterr() == ("", "")


def test_the_standard_library_works(sandbox):
    use = """\
import collections, datetime, decimal, hashlib, random, statistics, tempfile, zlib
random.random(), datetime.datetime.now(), hashlib.sha256(b""), tempfile.TemporaryFile()"""
    assert completes(sandbox, use)


@pytest.fixture
def fake_bubblewrap(tmp_path, monkeypatch):
    """Leaves nothing on PATH but, once called, a script by that name."""
    monkeypatch.setenv("PATH", str(tmp_path))

    def install(script):
        (tmp_path / "bwrap").write_text(f"#!/bin/bash\n{script}\n")
        (tmp_path / "bwrap").chmod(0o755)

    return install


def test_without_bubblewrap_only_an_explicit_choice_runs_code(task_from, fake_bubblewrap, caplog):
    rows = [{"text": "?", "test_list": ["assert f() == 1"]}]
    with pytest.raises(UnsupportedError, match=r"install bubblewrap.*--unsafe-no-sandbox"):
        task_from("code", rows)
    fake_bubblewrap("echo 'bwrap: No permissions to create a namespace' >&2; exit 1")
    with pytest.raises(UnsupportedError, match=r"No permissions.*--unsafe-no-sandbox"):
        task_from("code", rows)
    task = task_from("code", rows, unsafe_no_sandbox=True)
    assert "no sandbox" in caplog.text
    assert task.score([(task.train[0], "def f(): return 1")])[0].correct


def test_a_sandbox_that_fails_later_is_an_error_not_a_low_reward(sandbox, fake_bubblewrap):
    fake_bubblewrap("echo 'bwrap: No space left on device' >&2; exit 1")
    with pytest.raises(UnavailableError, match="No space left"):
        completes(sandbox, "pass")


def test_an_old_bubblewrap_still_limits_the_scratch_folder(sandbox, bubblewrap, fake_bubblewrap):
    fake_bubblewrap(f'[[ " $* " != *" --size "* ]] && exec {bubblewrap} "$@"')
    assert completes(sandbox, write_files(2, 1 << 20))
    assert not completes(sandbox, write_files(3, 8 << 20))


def test_installed_packages_are_hidden(sandbox, no_sandbox):
    look = (
        "import glob, site; folders = [*site.getsitepackages(), '/usr/lib/python3/dist-packages']\n"
        "assert any(glob.glob(folder + '/*') for folder in folders)"
    )
    if not completes(no_sandbox, look):
        pytest.skip("this machine's base Python has no packages")
    assert not completes(sandbox, look) and not passes_as_a_test(sandbox, look)
