"""The plugin in a real vLLM server of two ranks. test_servers.py has what it shares with others."""

import pytest
import torch

import pulse_rl
from pulse_rl.integrations import EngineError, Follower

from .policy import random_weights
from .real_engines import RealVllm

RELOADED = {"reloaded": True, "sparse_tensors": 0, "whole_tensors": 0}
MATRICES = sum(tensor.ndim == 2 for tensor in random_weights(0).values())


def in_place(sparse=MATRICES, whole=0):
    return {"reloaded": False, "sparse_tensors": sparse, "whole_tensors": whole}


def last_loads(engine):
    return [rank["last_load"] for rank in engine.call_workers("pulse_status")]


@pytest.fixture
def engine(real_vllm_with_plugin):
    real_vllm_with_plugin.post("/shutdown_weight_transfer_engine")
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


def test_each_step_is_patched_in_place(engine, follower, policy):
    for _ in range(3):
        policy.step()
        follower.sync()
        assert last_loads(engine) == [in_place()] * 2
        assert engine.holds(policy.weights)


def test_only_a_change_with_a_nan_goes_as_a_whole_tensor(engine, follower, policy):
    weights = policy.weights
    weights["model.layers.0.mlp.up_proj.weight"][200, 3] = torch.nan
    weights["model.layers.1.mlp.up_proj.weight"][0, :2] = torch.tensor([-0.0, torch.inf])
    weights["model.embed_tokens.weight"].normal_()
    policy.publish()
    follower.sync()
    assert engine.holds(weights)
    assert last_loads(engine) == [in_place(sparse=2, whole=1)] * 2
    policy.step()
    follower.sync()
    assert engine.holds(weights)


def test_weights_reloaded_behind_its_back_are_not_patched(engine, follower, policy):
    engine.post("/weight_checker", action="reset")
    policy.step()
    follower.sync()
    assert last_loads(engine) == [RELOADED] * 2
    assert engine.holds(policy.weights)
    policy.step()
    follower.sync()
    assert last_loads(engine) == [in_place()] * 2


def test_an_engine_that_repacks_its_weights_is_always_reloaded(engine, policy):
    name = "model.layers.0.mlp.down_proj.weight"
    engine.call_workers("repack", enabled="yes")
    try:
        with Follower(policy.stream, engine.url) as follower:
            for _ in range(2):
                policy.step()
                follower.sync()
                assert last_loads(engine) == [RELOADED] * 2
                assert engine.holds(policy.weights | {name: policy.weights[name].flip(0)})
    finally:
        engine.call_workers("repack", enabled="no")


@pytest.mark.parametrize("rank", [0, 1])
def test_a_failure_on_one_rank_keeps_the_server_paused_until_whole(engine, follower, policy, rank):
    engine.call_workers("break_loader", rank=str(rank), after="5")
    policy.step()
    try:
        with pytest.raises(EngineError, match=f"rank {rank}: .*out of memory"):
            follower.sync()
    finally:
        engine.call_workers("mend_loader")
    assert (engine.paused, engine.label, follower.version) == (True, "pulse:not-ready", None)
    assert not engine.holds(policy.weights)
    follower.sync()
    assert engine.holds(policy.weights)
    assert engine.rollout() == ("1", False)


def test_a_stream_that_lacks_a_parameter_is_refused(engine, policy):
    del policy.weights["model.norm.weight"]
    policy.step()
    with pytest.raises(pulse_rl.InvalidArgumentError, match=r"lacks 1 .*model\.norm\.weight"):
        Follower(policy.stream, engine.url).sync()
    assert engine.paused


def test_vllms_own_calls_drive_it_without_a_follower(engine, policy, tmp_path):
    source = {"stream": str(policy.stream), "mirror": str(tmp_path / "mirror")}
    engine.post("/init_weight_transfer_engine", init_info=source)
    for expected in (RELOADED, in_place()):
        version = policy.step()
        engine.post("/pause")
        engine.post("/start_weight_update")
        engine.post("/update_weights", update_info={"version": version})
        engine.post("/finish_weight_update", weight_version=str(version))
        engine.post("/resume")
        assert last_loads(engine) == [expected] * 2
        assert engine.holds(policy.weights)
        assert engine.rollout() == (str(version), False)
    assert len(list((tmp_path / "mirror").iterdir())) == 2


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


def test_a_model_that_vllm_reloads_layer_by_layer_is_never_patched(policy, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", "layerwise")
    with (
        RealVllm(tmp_path, "--weight-transfer-config", '{"backend": "pulse"}') as engine,
        Follower(policy.stream, engine.url) as follower,
    ):
        for _ in range(2):
            policy.step()
            follower.sync()
            assert last_loads(engine) == [RELOADED]
            assert engine.holds(policy.weights)
        engine.call_workers("break_loader", rank="0", after="5")
        policy.step()
        for cause in ("out of memory", "restart"):
            with pytest.raises(EngineError, match=cause):
                follower.sync()
            engine.call_workers("mend_loader")
        assert engine.paused


# These spoil their servers, so they come last.


def test_an_unmodified_server_whose_reload_raised_needs_a_restart(real_vllm, policy, tmp_path):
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


def test_ranks_that_answer_out_of_step_are_noticed(engine, policy, tmp_path):
    policy.step()
    assert engine.client.post("/finish_weight_update").status == 500  # Both ranks raise.
    engine.client.post("/collective_rpc", {"method": "get_supported_tasks"})
    with (
        Follower(policy.stream, engine.url, folder=tmp_path / "pulled") as follower,
        pytest.raises(EngineError, match="out of step"),
    ):
        follower.sync()
    assert engine.paused
