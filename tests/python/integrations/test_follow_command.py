import json
import signal
import subprocess
import sys
import threading

import pytest

from harness import wait_until

from .mock_engines import MockSglang


@pytest.fixture
def engine():
    with MockSglang() as engine:
        yield engine


@pytest.fixture
def command(engine, stream, tmp_path):
    program = [sys.executable, "-m", "pulse_rl", "follow"]
    return [*program, stream, engine.url, "--folder", tmp_path / "pulled", "--poll", "0.02"]


def test_once_loads_one_version(command, engine, policy, monkeypatch):
    engine.keys = {"api_key": "secret", "admin_key": "admin"}
    monkeypatch.setenv("SGLANG_ADMIN_API_KEY", "admin")
    monkeypatch.setenv("PULSE_SERVER_API_KEY", "secret\n")
    policy.step()
    policy.step()
    output = subprocess.check_output([*command, "--once", "--version", "0", "--json"])
    assert json.loads(output)["step"] == 10
    assert engine.holds(policy.versions[0])


@pytest.mark.parametrize(
    ("options", "code", "cause"),
    [(["--once", "--timeout", "0"], 1, "gave up"), (["--timeout", "1"], 2, "needs --once")],
)
def test_failures_have_their_exit_codes(command, options, code, cause):
    result = subprocess.run([*command, *options], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (code, "")
    assert cause in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_a_stop_during_an_update_never_serves_half_of_it(command, engine, policy, tmp_path, stop):
    ready = tmp_path / "ready"
    ready.write_text("left by an earlier run")
    loading, stopped = threading.Event(), threading.Event()
    with subprocess.Popen([*command, "--ready-file", ready], stdout=subprocess.PIPE) as process:
        try:
            wait_until(lambda: engine.paused)
            assert not ready.exists()
            policy.step()
            assert process.stdout.readline().startswith(b"version 0, step 10")
            assert ready.read_text() == "0\n"
            engine.faults["update_weights_from_disk"] = lambda: (loading.set(), stopped.wait())[0]
            policy.step()
            assert loading.wait(60)
            process.send_signal(stop)
            stopped.set()
            process.wait(60)
        finally:
            stopped.set()
            process.kill()
    if stop == signal.SIGTERM:
        assert process.returncode == 0 and not ready.exists()
    else:
        assert (engine.paused, engine.label) == (True, "pulse:not-ready")
        subprocess.run([*command, "--once"], check=True)
    assert engine.holds(policy.weights)
    assert engine.rollout() == ("1", False)
