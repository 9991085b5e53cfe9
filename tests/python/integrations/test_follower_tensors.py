"""A folder whose tensors are not those of the model that an unmodified server started on."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import pulse_rl
from pulse_rl.integrations import Follower
from pulse_rl.integrations.sglang import _protocol

from .mock_engines import MockSglang, MockVllm
from .policy import CONFIG, random_weights, save_checkpoint

LAYER = "model.layers.1"
DIFFERENCES = [
    (f"{LAYER}.self_attn.k_proj.weight", None, "lacks 1 of them"),
    (f"{LAYER}.mlp.up_proj.weight_scale_inv", (2, 1), "has 1 more"),
    (f"{LAYER}.mlp.up_proj.weight", (512, 128), "has 1 in another shape"),
]


def change(weights, name, shape):
    if shape is None:
        del weights[name]
    else:
        weights[name] = torch.ones(shape).bfloat16()


@pytest.fixture(params=[MockSglang])
def engine(request, tmp_path):
    if isinstance(request.param, str):
        yield request.getfixturevalue(request.param)
        return
    with request.param() as engine:
        engine.base_model = str(save_checkpoint(tmp_path / "base", random_weights(0)))
        yield engine


@pytest.fixture
def follower(engine, stream, tmp_path):
    with Follower(stream, engine.url, folder=tmp_path / "pulled", **engine.keys) as follower:
        yield follower


@pytest.mark.parametrize(
    "engine", [MockVllm, MockSglang, "real_vllm", "real_sglang"], indirect=True
)
def test_a_version_of_other_tensors_leaves_the_old_one_serving(engine, follower, policy):
    policy.step()
    follower.sync(timeout=10)
    for name, shape, cause in DIFFERENCES:
        policy.weights = dict(policy.versions[0])
        change(policy.weights, name, shape)
        policy.publish()
        with pytest.raises(pulse_rl.InvalidArgumentError, match=f"{cause}, such as {name};"):
            follower.sync()
        assert engine.holds(policy.versions[0]) and engine.rollout()[0] == "0"


@pytest.mark.parametrize("name", ["pulled", "pulled/", "link"])
def test_the_pulled_folder_counts_as_it_was_when_the_server_started_on_it(
    engine, policy, tmp_path, name
):
    folder, engine.base_model = tmp_path / "pulled", f"{tmp_path}/{name}"
    (tmp_path / "link").symlink_to(folder)
    policy.publish()
    pulse_rl.pull(policy.stream, folder)
    del policy.weights["model.norm.weight"]
    policy.publish()
    for _ in range(2):  # The second follower finds the refused version in the folder.
        with Follower(policy.stream, engine.url, folder=folder) as follower:
            for _ in range(2):
                with pytest.raises(pulse_rl.InvalidArgumentError, match="lacks 1"):
                    follower.sync()
    assert engine.paused
    with Follower(policy.stream, engine.url, folder=folder) as follower:
        assert follower.sync(version=0).version == 0
    assert not list(tmp_path.glob("*.json"))


def test_a_sharded_model_from_the_hub_is_found_in_its_cache(
    engine, follower, policy, tmp_path, monkeypatch
):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    engine.base_model = "maker/base"
    folder = tmp_path / "hub/models--maker--base/snapshots/abc"
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    files = {name: f"part-{number}.safetensors" for number, name in enumerate(policy.weights)}
    for name, file in (files | {"unlisted": "other.safetensors"}).items():
        save_file({name: policy.weights.get(name, torch.ones(1))}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    del policy.weights["model.norm.weight"]
    policy.publish()
    with pytest.raises(pulse_rl.InvalidArgumentError, match=r"maker/base.* lacks 1 of them"):
        follower.sync()


@pytest.mark.parametrize("engine", [MockVllm], indirect=True)
def test_other_ways_to_save_the_same_model_are_accepted(engine, follower, policy, tmp_path):
    experts = {f"{LAYER}.mlp.experts.{number}.up_proj.weight": (2, 4) for number in range(3)}
    base = random_weights(0)
    for name, shape in (experts | {f"{LAYER}.self_attn.rotary_emb.inv_freq": (8,)}).items():
        change(base, name, shape)
    save_checkpoint(tmp_path / "base", base)
    policy.publish()
    with pytest.raises(pulse_rl.InvalidArgumentError, match=r"lacks 1 .*experts"):
        follower.sync()
    change(policy.weights, f"{LAYER}.mlp.experts.up_proj", (3, 2, 4))
    change(policy.weights, "lm_head.weight", (512, 128))
    policy.weights = {f"language_model.{name}": each for name, each in policy.weights.items()}
    policy.publish()
    assert follower.sync().version == 1


@pytest.mark.parametrize("engine", [MockVllm, MockSglang], indirect=True)
@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda file: shutil.rmtree(file.parent), "neither a folder here nor in the"),
        (lambda file: file.unlink(), "has no safetensors files"),
        (lambda file: file.write_text("a pointer to a large file"), "not a safetensors file"),
    ],
)
def test_a_server_whose_model_cannot_be_read_is_refused(engine, follower, policy, spoil, cause):
    spoil(Path(engine.base_model, "model.safetensors"))
    policy.step()
    with pytest.raises(pulse_rl.InvalidArgumentError, match=f"{cause}.* give --server-model"):
        follower.sync()
    assert engine.paused and not engine.holds(policy.weights)


@pytest.mark.parametrize("has_folder", [True, False], ids=["--folder", "an unknown release"])
def test_a_copy_that_the_user_names_stands_for_the_servers_model(
    engine, policy, tmp_path, monkeypatch, has_folder
):
    monkeypatch.setattr(_protocol, "RELEASES", ("0.0.1",))
    copy, engine.base_model = engine.base_model, "/in/another/container"
    options = {"folder": tmp_path / "pulled"} if has_folder else {}
    policy.step()
    with pytest.raises(pulse_rl.InvalidArgumentError, match=r"has no config\.json"):
        Follower(policy.stream, engine.url, server_model=tmp_path / "mistyped", **options)
    with (
        Follower(policy.stream, engine.url, **options) as follower,
        pytest.raises(pulse_rl.InvalidArgumentError, match="model /in/another/container"),
    ):
        follower.sync()
    with Follower(policy.stream, engine.url, server_model=copy, **options) as follower:
        assert follower.sync().version == 0
        del policy.weights["model.norm.weight"]
        policy.publish()
        with pytest.raises(pulse_rl.InvalidArgumentError, match="lacks 1"):
            follower.sync()
    assert engine.holds(policy.versions[0]) and engine.rollout()[0] == "0"


def test_a_checkpoint_may_be_deleted_once_it_has_been_read(engine, follower, policy):
    policy.step()
    follower.sync()
    shutil.rmtree(engine.base_model)
    follower.invalidate()
    assert policy.step() == follower.sync().version


def test_a_server_that_restarts_on_other_tensors_at_the_same_path_is_refused(
    engine, follower, policy
):
    policy.step()
    follower.sync()
    save_checkpoint(Path(engine.base_model), policy.weights | {"model.extra": torch.ones(2)})
    engine.restart()
    with pytest.raises(pulse_rl.InvalidArgumentError, match=r"lacks 1 of them.*model\.extra"):
        follower.sync()
