import json
import signal
import subprocess
import sys
import threading

import pytest

import pulse_rl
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


@pytest.mark.parametrize("choice", [["--step", "20"], ["--pin", "live"]])
def test_a_step_or_a_pin_is_served_and_reported(command, engine, policy, tmp_path, choice):
    for _ in range(3):
        policy.step()
    pulse_rl.pin(policy.stream, 1, "live")
    file = tmp_path / "status.json"
    with subprocess.Popen(
        [*command, *choice, "--json", "--status-file", file], stdout=subprocess.PIPE
    ) as process:
        try:
            line, status = json.loads(process.stdout.readline()), json.loads(file.read_text())
        finally:
            process.terminate()
    assert engine.holds(policy.versions[1])
    assert (line["version"], status["version"], status["ready"]) == (1, 1, True)
    assert line["load"] == status["load"] and line["load"]["pause_seconds"] > 0
    assert json.loads(file.read_text())["state"] == "stopped"


@pytest.mark.parametrize(
    ("options", "code", "cause"),
    [
        (["--once", "--timeout", "0"], 1, "gave up"),
        (["--timeout", "1"], 2, "needs --once"),
        (["--step", "1", "--pin", "live"], 2, "at most one"),
        (["--pin", ""], 2, "pin"),
        (["--adapter", "policy"], 2, "--in-flight abort"),
    ],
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


def test_neither_it_nor_a_hosts_service_imports_numpy(command, policy):
    """That would double the memory that each starts with."""
    policy.step()
    service = [sys.executable, "-c", "import pulse_rl.integrations._in_place.host_service"]
    for python, *arguments in ([*command, "--once"], service):
        imports = subprocess.run(
            [python, "-X", "importtime", *arguments], capture_output=True, text=True, check=True
        ).stderr
        assert "pulse_rl._core" in imports and "numpy" not in imports
