"""The plugin in a real vLLM server of two ranks. test_servers.py has what it shares with others."""

import time

import pytest
import torch

import pulse_rl
from pulse_rl.integrations import EngineError, Follower
from pulse_rl.integrations._deliveries.served_tensors import ServedTensors

from .policy import Policy, random_weights
from .real_engines import RealVllm

TENSORS = len(random_weights(0))
RELOADED = {"reloaded": True, "sparse_slices": 0, "rewritten_slices": TENSORS, "whole_tensors": 0}
PATCHED = {"reloaded": False, "sparse_slices": TENSORS, "rewritten_slices": 0, "whole_tensors": 0}
WITH_PLUGIN = ("--weight-transfer-config", '{"backend": "pulse"}')


def last_loads(engine):
    return [rank["last_load"] for rank in engine.call_workers("pulse_status")]


@pytest.fixture
def engine(real_vllm_with_plugin):
    real_vllm_with_plugin.post("/resume")
    return real_vllm_with_plugin


@pytest.fixture
def follower(engine, policy):
    """Has brought the server to version 0."""
    policy.step()
    with Follower(policy.stream, engine.url) as follower:
        follower.sync()
        assert last_loads(engine) == [RELOADED] * 2
        yield follower


@pytest.mark.in_ci
@pytest.mark.parametrize("codec", ["context", "values"])
def test_each_step_is_patched_in_place(engine, stream, codec):
    with Policy(stream, codec=codec) as policy, Follower(stream, engine.url) as follower:
        for expected in (RELOADED, PATCHED, PATCHED):
            version = policy.step()
            follower.sync()
            assert last_loads(engine) == [expected] * 2
            assert engine.holds(policy.weights)
            assert engine.rollout() == (str(version), False)
        assert follower.last_load.items() >= {"checked": True, "sparse_slices": 2 * TENSORS}.items()


def test_nans_and_a_tensor_that_changes_everywhere_arrive_exactly(engine, follower, policy):
    weights = policy.weights
    weights["model.layers.0.mlp.up_proj.weight"][200, 3] = torch.nan
    weights["model.layers.1.mlp.up_proj.weight"][0, :2] = torch.tensor([-0.0, torch.inf])
    weights["model.embed_tokens.weight"].normal_()
    policy.publish()
    follower.sync()
    assert engine.holds(weights)
    assert [load["rewritten_slices"] for load in last_loads(engine)] == [1, 1]


def test_weights_that_changed_behind_its_back_are_mended(engine, follower, policy):
    engine.post("/weight_checker", action="reset")
    policy.step()
    follower.sync()
    assert engine.holds(policy.weights)


@pytest.mark.in_ci
def test_with_no_mirror_a_server_that_differs_does_not_serve(engine, stream):
    with Policy(stream, codec="values") as policy, Follower(stream, engine.url) as follower:
        policy.step()
        follower.sync()
        engine.call_workers("flip_a_bit", rank="1")
        policy.publish()
        with pytest.raises(pulse_rl.CorruptError, match=r"layers\.1\.self_attn\.o_proj"):
            follower.sync()
        assert (engine.paused, engine.label) == (True, "pulse:not-ready")
        follower.sync()
        assert engine.holds(policy.weights)


@pytest.mark.in_ci
@pytest.mark.parametrize("rank", [0, 1])
def test_a_failure_on_one_rank_keeps_the_server_paused_until_whole(engine, follower, policy, rank):
    engine.call_workers("break_processing", rank=str(rank))
    policy.step()
    try:
        with pytest.raises(EngineError, match=f"rank {rank}: .*out of memory"):
            follower.sync()
    finally:
        engine.call_workers("mend_processing")
    assert (engine.paused, engine.label, follower.version) == (True, "pulse:not-ready", None)
    follower.sync()
    assert engine.holds(policy.weights)
    assert engine.rollout() == ("1", False)


@pytest.mark.in_ci
@pytest.mark.parametrize(
    ("name", "parameter"),
    [("model.norm", "model.norm"), ("model.layers.1.self_attn.k_proj", "qkv_proj")],
)
def test_a_stream_that_lacks_a_tensor_is_refused(engine, policy, name, parameter):
    del policy.weights[f"{name}.weight"]
    policy.step()
    with pytest.raises(pulse_rl.InvalidArgumentError, match=f"lacks 1 .*{parameter}"):
        Follower(policy.stream, engine.url).sync()
    assert engine.paused


@pytest.mark.in_ci
@pytest.mark.parametrize("name", ["model.layers.0.self_attn.q_proj.bias", "model.extra.weight"])
def test_a_stream_with_a_tensor_that_the_server_lacks_is_refused(engine, policy, name):
    policy.weights[name] = torch.ones(128, dtype=torch.bfloat16)
    policy.step()
    with pytest.raises(pulse_rl.PulseError, match=r"\.bias|extra"):
        Follower(policy.stream, engine.url).sync()
    assert engine.paused


@pytest.mark.in_ci
def test_a_stream_with_a_tensor_that_vllm_would_cut_down_is_refused(engine, policy):
    name = "model.layers.0.mlp.down_proj.weight"
    policy.weights[name] = policy.weights[name].repeat(1, 2)
    policy.step()
    with pytest.raises(pulse_rl.InvalidArgumentError, match=r"or parts of them: .*down_proj"):
        Follower(policy.stream, engine.url).sync()
    assert engine.paused


@pytest.mark.in_ci
def test_vllms_own_calls_drive_it_without_a_follower(engine, policy, tmp_path):
    source = {"stream": str(policy.stream), "mirror": str(tmp_path / "mirror")}
    engine.post("/init_weight_transfer_engine", init_info=source)
    for expected, stages in ((RELOADED, True), (PATCHED, True), (PATCHED, False)):
        version = policy.step()
        if stages:
            ranks = engine.call_workers("pulse_stage", version=str(version))
            while not all(rank["staged"] or rank["error"] for rank in ranks):
                time.sleep(0.05)
                ranks = engine.call_workers("pulse_status")
            assert [rank["staged"]["step"] for rank in ranks] == [10 * (version + 1)] * 2
        engine.post("/pause")
        engine.post("/start_weight_update")
        engine.post("/update_weights", update_info={"version": version})
        engine.post("/finish_weight_update", weight_version=str(version))
        engine.post("/resume")
        assert last_loads(engine) == [expected] * 2
        assert engine.holds(policy.weights)
        assert engine.rollout() == (str(version), False)
    assert [each.name for each in (tmp_path / "mirror").iterdir()] == ["host-0"]


def test_an_update_that_a_killed_follower_left_open_is_ended(engine, follower, policy):
    engine.post("/pause")
    engine.post("/update_weight_version", new_version="pulse:not-ready")
    engine.post("/start_weight_update")
    policy.step()
    Follower(policy.stream, engine.url).sync()
    assert engine.holds(policy.weights)
    assert engine.rollout() == ("1", False)


def test_a_server_without_the_backend_says_how_to_start_it(real_vllm, policy):
    real_vllm.post("/resume")
    policy.step()
    with pytest.raises(pulse_rl.InvalidArgumentError, match="--weight-transfer-config"):
        Follower(policy.stream, real_vllm.url).sync()


@pytest.mark.vllm
@pytest.mark.in_ci
def test_a_model_that_vllm_reloads_layer_by_layer_is_never_patched(policy, tmp_path):
    with (
        RealVllm(tmp_path, *WITH_PLUGIN, variables={"VLLM_RELOAD_MODE": "layerwise"}) as engine,
        Follower(policy.stream, engine.url) as follower,
    ):
        for _ in range(2):
            policy.step()
            follower.sync()
            assert last_loads(engine) == [
                RELOADED | {"rewritten_slices": 0, "whole_tensors": TENSORS}
            ]
            assert engine.holds(policy.weights)
        assert (tmp_path / "server.log").read_text().count("in full at each update") == 1
        engine.call_workers("break_processing", rank="0")
        policy.step()
        for cause in ("out of memory", "restart"):
            with pytest.raises(EngineError, match=cause):
                follower.sync()
            engine.call_workers("mend_processing")
        assert engine.paused


# This spoils its server, so it comes last.
def test_an_unmodified_server_whose_reload_raised_needs_a_restart(
    real_vllm, policy, tmp_path, monkeypatch
):
    # The follower would refuse it before the server could fail.
    monkeypatch.setattr(ServedTensors, "refuse_others", lambda *_: None)
    name = "model.layers.1.self_attn.v_proj.weight"
    fitting = policy.weights[name]
    for weight in (fitting[:, :-1].clone(), fitting):
        policy.weights[name] = weight
        policy.step()
        with (
            Follower(policy.stream, real_vllm.url, folder=tmp_path / "pulled") as follower,
            pytest.raises(EngineError, match="restart the server"),
        ):
            follower.sync()
        assert (real_vllm.paused, real_vllm.label) == (True, "pulse:needs-restart")
