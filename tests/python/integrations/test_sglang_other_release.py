"""A release of SGLang that the plugin does not know. `make older-engines` runs a real one."""

import tempfile
from itertools import cycle

import pytest

import pulse_rl
from pulse_rl.integrations import Follower
from pulse_rl.integrations.sglang import _protocol

from .mock_engines import MockSglang
from .real_engines import RealSglang


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setattr(_protocol, "RELEASES", ("0.0.1",))
    return folder


@pytest.mark.parametrize("kind", [MockSglang, pytest.param(RealSglang, marks=pytest.mark.sglang)])
def test_it_reloads_each_version_after_one_warning(kind, policy, tmp_path, temporary, caplog):
    with (
        kind(tmp_path) if kind is RealSglang else kind() as engine,
        Follower(policy.stream, engine.url, **engine.keys) as follower,
    ):
        for version in range(3):
            assert policy.step() == follower.sync().version
            assert engine.holds(policy.weights)
            assert engine.rollout() == (str(version), False)
            if version == 1:
                follower.invalidate()
        assert list(temporary.glob("pulse-*/pulled/config.json"))
    (line,) = (message for message in caplog.messages if "in place" in message)
    assert "SGLang 0.0.1, and this is" in line and "reload each version in full" in line
    assert not list(temporary.glob("pulse-*"))


def test_one_that_hides_a_release_of_memory_must_be_unable_to_release(policy):
    policy.step()
    replies = cycle([(401, {"error": "Unauthorized"}), (404, {"detail": "Not Found"})])
    with MockSglang() as engine, Follower(policy.stream, engine.url) as follower:
        engine.faults["checkpoint_status"] = lambda: next(replies)  # To each of the two keys.
        with pytest.raises(pulse_rl.UnsupportedError, match="without --enable-memory-saver"):
            follower.sync()
        engine.memory_saver = False
        assert follower.sync().version == 0
        assert not engine.hashed
