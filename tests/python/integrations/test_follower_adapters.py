"""A stream of LoRA adapters."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import pulse_rl
from pulse_rl.integrations import EngineError, Follower
from pulse_rl.integrations._servers import identify

from .following import ROUNDING, errors_across_updates
from .mock_engines import BAD_REPLIES, MockSglang, MockVllm
from .policy import CONFIG, random_weights, same_bits, save_checkpoint
from .real_engines import PROMPT, RealSglang, RealVllm

NAME = "policy"
MODULES = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
LAYER = "base_model.model.model.layers"
mocks = pytest.mark.parametrize("kind", [MockVllm, MockSglang])
reals = pytest.mark.parametrize("kind", ["real_vllm_with_lora", "real_sglang_with_lora"])


class Adapters:
    """Publishes folders as PEFT saves them. `versions[n]` holds the tensors of version n."""

    def __init__(self, publisher, folder):
        self.versions = []
        self._publisher, self._folder = publisher, folder
        folder.mkdir()

    def publish(self, tensors=None, **settings):
        config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": MODULES}
        config |= settings
        self.versions.append(lora_tensors(len(self.versions), config["r"]) | (tensors or {}))
        save_file(self.versions[-1], self._folder / "adapter_model.safetensors")
        (self._folder / "adapter_config.json").write_text(json.dumps(config))
        return self._publisher.publish_checkpoint(self._folder).version


def lora_tensors(seed, rank):
    generator = torch.Generator().manual_seed(seed)
    return {
        f"base_model.model.{name.removesuffix('weight')}lora_{side}.weight": (
            torch.randn(shape, generator=generator) / 10
        ).bfloat16()
        for name, weight in random_weights(0).items()
        if name.split(".")[-2] in MODULES
        for side, shape in (("A", (rank, weight.shape[1])), ("B", (weight.shape[0], rank)))
    }


@pytest.fixture
def adapters(publisher_for, tmp_path):
    return Adapters(publisher_for(), tmp_path / "saved")


@pytest.fixture(scope="module")
def real_vllm_with_lora(tmp_path_factory):
    """It has room for one adapter, so using another evicts it."""
    options = ["--enable-lora", "--max-lora-rank", "8"]
    variables = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    if "VLLM_RELOAD_MODE" in os.environ:
        # The plugin needs "direct" on vLLM 0.34, which refuses that with LoRA. This is its default.
        variables["VLLM_RELOAD_MODE"] = "layerwise"
    with RealVllm(tmp_path_factory.mktemp("lora"), *options, variables=variables) as engine:
        yield engine


@pytest.fixture(scope="module")
def real_sglang_with_lora(tmp_path_factory):
    options = ["--enable-lora", "--max-lora-rank", "8", "--lora-target-modules", *MODULES]
    options += ["--lora-backend", "torch_native"]
    with RealSglang(tmp_path_factory.mktemp("lora"), *options) as engine:
        yield engine


@pytest.fixture
def engine(request, kind, tmp_path):
    if isinstance(kind, str):
        real = request.getfixturevalue(kind)
        identify(real.client).resume()
        yield real
    else:
        with kind() as mock:
            mock.base_model = str(save_checkpoint(tmp_path / "base", random_weights(0)))
            yield mock


@pytest.fixture
def follow(engine, stream, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    in_flight = "abort" if isinstance(engine, MockSglang | RealSglang) else "keep"
    fixed = {"adapter": NAME, "in_flight": in_flight, **engine.keys}
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(Follower(stream, engine.url, **fixed | options))


def holds(engine, tensors):
    """Also after an eviction."""
    folder, loaded = engine.adapters[NAME]
    on_disk = load_file(Path(folder, "adapter_model.safetensors"))
    return same_bits(loaded, tensors) and same_bits(on_disk, tensors)


@mocks
@pytest.mark.parametrize("has_folder", [False, True])
def test_each_version_replaces_the_last(engine, follow, adapters, tmp_path, has_folder):
    follower, folders = follow(folder=tmp_path / "a/b" if has_folder else None), set()
    for version in range(3):
        assert adapters.publish() == follower.sync().version
        assert holds(engine, adapters.versions[version])
        assert engine.rollout() == (str(version), False)
        folders.add(engine.adapters[NAME][0])
    follower.close()
    assert holds(engine, adapters.versions[2])
    (folder,) = folders
    assert Path(folder).is_relative_to(tmp_path / ("a/b" if has_folder else "cache"))


@mocks
def test_the_servers_copy_changes_only_in_the_pause(engine, follow, adapters):
    follower, seen = follow(), []
    adapters.publish()
    follower.sync()
    for route in ("pause", "pause_generation"):
        engine.faults[route] = lambda: seen.append(holds(engine, adapters.versions[0]))
    adapters.publish()
    follower.sync()
    assert seen == [True]


@mocks
def test_a_restart_of_the_server_or_the_follower_is_survived(engine, follow, adapters):
    adapters.publish()
    with follow() as follower:
        follower.sync()
        engine.restart()
        follower.sync()
        assert holds(engine, adapters.versions[0])
    adapters.publish()
    follow().sync()
    assert holds(engine, adapters.versions[1])


@mocks
def test_an_adapter_that_another_put_in_its_place_is_replaced(engine, follow, adapters):
    follower = follow()
    adapters.publish()
    follower.sync()
    engine.adapters[NAME] = "elsewhere", {}
    follower.sync()
    assert holds(engine, adapters.versions[0])


@pytest.mark.parametrize(
    ("kind", "step"),
    [
        (MockVllm, "v1_load_lora_adapter"),
        (MockSglang, "unload_lora_adapter"),
        (MockSglang, "load_lora_adapter"),
    ],
)
def test_a_failed_load_keeps_the_server_paused(engine, follow, adapters, step):
    follower = follow()
    for reply in BAD_REPLIES.values():
        engine.faults[step] = lambda reply=reply: reply
        version = adapters.publish()
        with pytest.raises(EngineError, match="lora_adapter"):
            follower.sync()
        assert (engine.paused, engine.label) == (True, "pulse:not-ready")
        engine.faults.clear()
        follower.sync()
        assert holds(engine, adapters.versions[version])


@mocks
@pytest.mark.parametrize(
    ("tensors", "settings", "cause"),
    [
        ({f"{LAYER}.2.mlp.up_proj.lora_A.weight": (4, 128)}, {}, "has 2 layers"),
        ({f"{LAYER}.0.self_attn.q_proj.lora_A.weight": (4, 64)}, {}, "of width 128"),
        ({f"{LAYER}.0.mlp.down_proj.lora_B.weight": (64, 4)}, {}, "of width 128"),
        ({f"{LAYER}.0.mlp.up_proj.base_layer.weight": (256, 128)}, {}, "only an adapter's LoRA"),
        ({}, {"peft_type": "IA3"}, "'IA3'"),
    ],
)
def test_an_adapter_that_does_not_fit_leaves_the_old_one_serving(
    engine, follow, adapters, tensors, settings, cause
):
    follower = follow()
    adapters.publish()
    follower.sync()
    adapters.publish({name: torch.ones(shape) for name, shape in tensors.items()}, **settings)
    with pytest.raises((pulse_rl.InvalidArgumentError, pulse_rl.UnsupportedError), match=cause):
        follower.sync()
    assert holds(engine, adapters.versions[0]) and engine.rollout()[0] == "0"


@pytest.mark.parametrize(
    ("kind", "setting", "value", "cause"),
    [
        (MockVllm, "lora", None, "--enable-lora"),
        (MockSglang, "lora", None, "--enable-lora"),
        (MockVllm, "variables", {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": False}, "UPDATING=1"),
        (MockVllm, "lora", {"target_modules": ["q_proj", "gate_up_proj"]}, "s down_proj, o_proj;"),
    ],
)
def test_a_server_that_would_not_use_it_is_refused(engine, follow, adapters, setting, value, cause):
    setattr(engine, setting, value)
    adapters.publish()
    with pytest.raises(pulse_rl.InvalidArgumentError, match=cause):
        follow().sync()


@mocks
def test_a_base_model_from_the_hub_is_found_in_its_cache(engine, follow, adapters, tmp_path):
    engine.base_model = "maker/base"
    snapshots = tmp_path / "hub/models--maker--base/snapshots"
    snapshots.mkdir(parents=True)
    (tmp_path / "base").rename(snapshots / "abc")
    adapters.publish({f"{LAYER}.2.mlp.up_proj.lora_A.weight": torch.ones(4, 128)})
    with pytest.raises(pulse_rl.InvalidArgumentError, match="has 2 layers"):
        follow().sync()


@mocks
def test_a_base_model_on_another_machine_must_be_named(engine, follow, adapters):
    copy, engine.base_model = engine.base_model, "/in/another/container"
    adapters.publish()
    with follow() as follower, pytest.raises(pulse_rl.InvalidArgumentError, match="--server-model"):
        follower.sync()
    assert engine.paused and not engine.adapters
    assert follow(server_model=copy).sync().version == 0


@pytest.mark.parametrize("kind", [MockVllm])
def test_embeddings_that_vllm_would_skip_are_refused(engine, follow, adapters):
    adapters.publish({"base_model.model.lm_head.lora_A.weight": torch.ones(4, 128)})
    with pytest.raises(pulse_rl.InvalidArgumentError, match="skip the adapter's lm_head"):
        follow().sync()
    engine.lora["enable_embedding_modules"] = True
    assert follow().sync().version == 0


@pytest.mark.parametrize("kind", [MockSglang])
def test_what_sglang_cannot_do_is_refused(engine, follow, adapters):
    adapters.publish(use_rslora=True)
    with pytest.raises(pulse_rl.InvalidArgumentError, match="--in-flight abort"):
        follow(in_flight="keep").sync()
    assert engine.calls == []
    with pytest.raises(pulse_rl.UnsupportedError, match="ignore the adapter's use_rslora"):
        follow().sync()


@pytest.mark.parametrize("kind", [MockVllm])
def test_a_whole_model_is_not_taken_for_an_adapter(engine, follow, policy):
    policy.step()
    with pytest.raises(pulse_rl.InvalidArgumentError, match="leave out --adapter"):
        follow().sync()


@pytest.mark.parametrize("kind", [MockVllm])
def test_a_state_dict_is_served_from_where_the_server_sees_it(
    engine, follow, publisher_for, tmp_path
):
    files = {"adapter_config.json": b'{"peft_type": "LORA"}'}
    publisher_for(side_files=files).publish(lora_tensors(0, 4)).wait()
    (tmp_path / "mount").symlink_to(tmp_path / "own")
    follow(folder=tmp_path / "own", server_folder=tmp_path / "mount").sync()
    assert engine.adapters[NAME][0] == str(tmp_path / "mount/served")
    assert holds(engine, lora_tensors(0, 4))


@pytest.mark.parametrize("kind", [MockVllm])
def test_a_peft_model_is_served_as_it_is_published(engine, follow, publisher_for):
    import peft
    import transformers

    base = transformers.LlamaForCausalLM(transformers.LlamaConfig(**CONFIG))
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules=MODULES))
    publisher_for().publish(model).wait()
    follow().sync()
    assert engine.adapters[NAME][1].keys() == lora_tensors(0, 4).keys()


def sample_afresh(engine, stream, version, folder):
    """From a name and a folder that the server has never seen."""
    pulse_rl.pull(stream, folder, version=version)
    name = f"{folder.parent.name}-{folder.name}"
    engine.load_adapter(name, folder)
    return engine.sample(4, adapter=name)


@reals
def test_a_real_server_computes_what_a_fresh_load_does(engine, follow, adapters, stream, tmp_path):
    follower, earlier = follow(), [engine.sample(4).logprobs]
    for version in range(3):
        adapters.publish()
        if version == 2:
            follower.close()
            follower = follow()
        follower.sync()
        sample = engine.sample(4, adapter=NAME)
        assert sample.versions == [str(version)] * 4 and not sample.cached
        assert engine.sample(4, adapter=NAME).cached
        assert sample == sample_afresh(engine, stream, version, tmp_path / str(version))
        assert sample.logprobs not in earlier
        earlier.append(sample.logprobs)
    follower.close()
    shutil.rmtree(stream)
    assert engine.sample(4, adapter=NAME).tokens == sample.tokens  # vLLM had evicted it.


@reals
def test_a_real_server_refuses_a_rank_too_large_and_then_recovers(engine, follow, adapters):
    follower = follow()
    adapters.publish()
    follower.sync()
    adapters.publish(r=16)
    with pytest.raises(EngineError, match=r"max.lora.rank"):
        follower.sync()
    assert (engine.paused, engine.label) == (True, "pulse:not-ready")
    adapters.publish({f"{LAYER}.0.self_attn.q_proj.lora_A.weight": torch.ones(4, 64)})
    with pytest.raises(pulse_rl.InvalidArgumentError, match="2 layers of width 128"):
        follower.sync()
    adapters.publish()
    follower.sync()
    assert engine.sample(1, adapter=NAME).versions == ["3"]


@pytest.mark.parametrize("kind", ["real_vllm_with_lora"])
def test_a_request_in_vllm_goes_on_under_the_new_adapter(engine, follow, adapters):
    adapters.publish()
    adapters.publish()
    _, errors = errors_across_updates(engine, follow(), NAME)
    assert max(errors) < ROUNDING


@pytest.mark.parametrize("kind", ["real_sglang_with_lora"])
def test_a_request_in_sglang_is_ended_and_does_not_hold_up_the_update(engine, follow, adapters):
    follower = follow(request_timeout=60)
    adapters.publish()
    follower.sync()
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(engine._generate, 300, PROMPT, NAME)
        while not reply.done():
            adapters.publish()
            follower.sync()
    assert reply.result()["finish_reason"]["type"] == "abort"
    assert engine.sample(1, adapter=NAME).versions == [str(follower.version)]


@pytest.mark.parametrize("kind", ["real_vllm", "real_sglang"])
def test_a_real_server_without_lora_says_how_to_start_it(engine, follow, adapters):
    adapters.publish()
    with pytest.raises(pulse_rl.InvalidArgumentError, match="--enable-lora"):
        follow().sync()
