"""What a follower does to every kind of server: the mocks, and the real ones where installed."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

import pulse_rl
from harness import wait_until
from pulse_rl.integrations import Follower
from pulse_rl.integrations._deliveries.served_tensors import ServedTensors
from pulse_rl.integrations._servers import Client, identify

from .following import running
from .mock_engines import MockSglang, MockVllm, MockVllmWithPlugin
from .policy import CONFIG, Policy

MOCKS = {
    "mock_vllm": MockVllm,
    "mock_vllm_with_plugin": MockVllmWithPlugin,
    "mock_sglang": MockSglang,
}
REAL = ["real_vllm", "real_vllm_with_plugin", "real_sglang"]
ALL = [*MOCKS, *REAL]
every_server = pytest.mark.parametrize("kind", ALL)


@pytest.fixture
def engine(request, kind):
    if kind in MOCKS:
        with MOCKS[kind]() as mock:
            yield mock
    else:
        real = request.getfixturevalue(kind)
        controls(real).set_label("default")
        controls(real).resume()
        yield real


@pytest.fixture
def follow(kind, engine, stream, tmp_path):
    folder = None if kind.endswith("plugin") else tmp_path / "pulled"
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(
            Follower(stream, engine.url, folder=folder, poll=0.05, **engine.keys, **options)
        )


def client(engine):
    return Client(engine.url, 300, **engine.keys)


def controls(engine):
    return identify(client(engine))


@every_server
def test_each_version_is_served_exactly_under_its_number_with_a_cold_cache(engine, follow, policy):
    follower = follow()
    for version in range(3):
        assert policy.step() == follower.sync().version == follower.version == version
        assert engine.holds(policy.versions[version])
        assert version == 0 or not engine.holds(policy.versions[version - 1])
        assert engine.rollout() == (str(version), False)
        assert engine.rollout() == (str(version), True)


@every_server
def test_a_server_with_nothing_new_is_left_alone(engine, follow, policy):
    follower = follow()
    policy.step()
    follower.sync()
    engine.rollout()
    assert follower.sync().version == 0
    assert engine.rollout() == ("0", True)


@every_server
def test_versions_can_be_skipped_and_gone_back_to(engine, follow, policy):
    follower = follow()
    for _ in range(4):
        policy.step()
    for version in (0, 3, 1):
        assert follower.sync(version=version).step == 10 * (version + 1)
        assert engine.holds(policy.versions[version])
        assert engine.label == str(version)


@every_server
def test_a_step_is_waited_for_and_then_kept(engine, follow, policy):
    follower = follow()
    policy.step()
    with pytest.raises(pulse_rl.TimedOutError, match="step 20"):
        follower.sync(step=20, timeout=0)
    for _ in range(2):
        policy.step()
        assert follower.sync(step=20).version == 1
        assert engine.holds(policy.versions[1])


@every_server
def test_a_pin_is_followed_wherever_it_moves(engine, follow, policy):
    for _ in range(3):
        policy.step()
    with running(follow(), pin="live") as follower:
        wait_until(lambda: engine.paused)
        for version in (1, 2, 0):
            pulse_rl.pin(policy.stream, version, "live")
            wait_until(lambda version=version: follower.version == version)
            assert engine.holds(policy.versions[version])
            assert engine.rollout() == (str(version), False)
            pulse_rl.unpin(policy.stream, "live")


@every_server
def test_a_new_server_is_paused_until_it_has_caught_up(engine, follow, policy):
    follower = follow()
    with pytest.raises(pulse_rl.TimedOutError):
        follower.sync(timeout=0)
    assert (engine.paused, engine.label, follower.version) == (True, "pulse:not-ready", None)
    follower.close()
    with running(follow()) as successor:
        policy.step()
        wait_until(lambda: successor.version == 0)
    assert engine.holds(policy.weights)
    assert not engine.paused


@every_server
def test_a_pause_of_anothers_is_not_ended(engine, follow, policy):
    follower = follow()
    policy.step()
    follower.sync()
    controls(engine).pause("keep")
    policy.step()
    with pytest.raises(pulse_rl.TimedOutError, match="paused by another"):
        follower.sync(timeout=0.1)
    assert (engine.paused, engine.label, follower.version) == (True, "0", None)
    controls(engine).resume()
    assert follower.sync().version == 1
    assert engine.holds(policy.weights)


@pytest.mark.parametrize("kind", [kind for kind in ALL if "vllm" in kind])
@pytest.mark.parametrize("seen_asleep", [False, True])
@pytest.mark.parametrize("new_version", [False, True])
def test_weights_lost_in_a_sleep_come_back(engine, follow, policy, seen_asleep, new_version):
    follower = follow()
    policy.step()
    follower.sync()
    client(engine).post("/sleep?level=2").require("status", "sleeping")
    if new_version:
        policy.step()
    if seen_asleep:
        with pytest.raises(pulse_rl.TimedOutError, match="asleep"):
            follow().sync(timeout=0)
        with pytest.raises(pulse_rl.TimedOutError, match="asleep"):
            follower.sync(timeout=0)
    client(engine).post("/wake_up").require("status", "awake")
    assert not engine.holds(policy.versions[0])
    follower.sync()
    assert engine.holds(policy.weights)


@pytest.mark.parametrize("kind", ["mock_sglang", "real_sglang"])
def test_weights_that_sglang_lost_between_two_looks_come_back(engine, follow, policy):
    follower = follow()
    policy.step()
    follower.sync()
    engine.lose_weights()
    assert engine.label == "0" and not engine.holds(policy.weights)
    follower.sync()
    assert engine.holds(policy.weights)
    assert engine.rollout() == ("0", False)


@every_server
def test_a_recreated_stream_is_followed_only_if_asked(engine, follow, stream):
    strict = follow()
    with Policy(stream) as first:
        first.step()
        strict.sync()
    shutil.rmtree(stream)
    with Policy(stream, seed=2) as second:
        second.step()
        second.step()
        with pytest.raises(pulse_rl.StreamReplacedError):
            strict.sync()
        assert engine.holds(first.weights)
        strict.close()
        follow(accept_new_stream=True).sync()
        assert engine.holds(second.weights)


@every_server
def test_only_a_trusted_signature_is_served(engine, follow, stream, tmp_path):
    ours, theirs = (pulse_rl.keygen(tmp_path / name) for name in ("ours", "theirs"))
    with Policy(stream, key=tmp_path / "ours") as policy:
        policy.step()
    with follow(trust=theirs) as wary, pytest.raises(pulse_rl.UntrustedError):
        wary.run()
    assert engine.paused
    follow(trust=ours).sync()
    assert engine.holds(policy.weights)


@pytest.mark.parametrize("kind", [kind for kind in ALL if kind != "mock_vllm_with_plugin"])
def test_an_adapter_is_refused(engine, follow, stream):
    with Policy(stream, side_files={"adapter_config.json": b"{}"}) as policy:
        policy.step()
    with pytest.raises(pulse_rl.UnsupportedError, match="merge_adapters"):
        follow().sync()
    assert engine.paused


@pytest.mark.parametrize("kind", ["mock_sglang", "real_sglang"])
def test_sglang_is_not_given_another_kind_of_model(engine, follow, stream):
    with Policy(stream, config=CONFIG | {"model_type": "gpt2"}) as policy:
        policy.step()
    with pytest.raises(pulse_rl.InvalidArgumentError, match=r"'gpt2' model.*serves 'llama'"):
        follow().sync()


@pytest.mark.parametrize("kind", ["real_vllm_with_plugin", "real_sglang"])
def test_a_version_that_fails_midway_is_never_served(engine, follow, policy, monkeypatch):
    # The follower would refuse it before the server could fail.
    monkeypatch.setattr(ServedTensors, "refuse_others", lambda *_: None)
    follower = follow()
    policy.step()
    follower.sync()
    name = "model.layers.1.self_attn.v_proj.weight"
    fitting = policy.weights[name]
    policy.weights[name] = fitting[:, :-1].clone()
    policy.step()
    with pytest.raises(pulse_rl.integrations.EngineError):
        follower.sync()
    assert (engine.paused, engine.label, follower.version) == (True, "pulse:not-ready", None)
    policy.weights[name] = fitting
    policy.step()
    assert follower.sync().version == 2
    assert engine.holds(policy.weights)
    assert engine.rollout() == ("2", False)


@pytest.mark.parametrize("kind", REAL)
def test_a_request_in_flight_goes_on_under_the_new_version(engine, follow, policy):
    follower = follow()
    policy.step()
    follower.sync()
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(engine.generate, 40)
        while not reply.done():
            policy.step()
            follower.sync()
    versions = [int(version) for version in reply.result()[0]]
    assert len(versions) > 1
    assert versions == sorted(set(versions))
