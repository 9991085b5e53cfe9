"""The trainer's side of the kit that adapters are built on."""

import json
from importlib import metadata

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import pulse_rl
from pulse_rl.integrations import Follower, WeightSender, check_release, wait_until_served

from .following import running
from .mock_engines import MockVllm
from .policy import CONFIG, same_bits
from .tiny_trainers import pulled, served, stored, tiny_model, tiny_tokenizer

BIAS = "model.layers.1.mlp.gate.e_score_correction_bias"
ROUTER = "model.layers.1.mlp.gate.weight"


@pytest.fixture
def sender_for(stream):
    made = []
    yield lambda **options: made.append(WeightSender(stream, **options)) or made[-1]
    for sender in made:
        sender.close()


@pytest.fixture
def engine():
    with MockVllm() as engine:
        yield engine


def newest(stream):
    with pulse_rl.Subscriber(stream) as subscriber, subscriber.stage() as update:
        return dict(update.tensors()), update.side_files()


def through_one_buffer(weights):
    """As an exporter that gathers into memory which it uses again."""
    memory = torch.empty(1 << 20, dtype=torch.uint8)
    for name, tensor in weights.items():
        yield name, memory[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)


def one_tensor(value=0.0):
    return iter([("weight", torch.full((64, 64), value, dtype=torch.bfloat16))])


def routed_model():
    """It has a buffer and a layer that engines hold in F32."""
    sizes = {name: size for name, size in CONFIG.items() if type(size) is int}
    experts = {"n_routed_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}
    model = tiny_model(AutoConfig.for_model("glm4_moe", **sizes, **experts))
    model.get_buffer(BIAS).normal_()
    return model


@pytest.mark.parametrize("like", ["module", "config", "folder"])
def test_master_weights_become_the_checkpoint_of_the_model(sender_for, stream, tmp_path, like):
    model = tiny_model()
    for part in (model.config, tiny_tokenizer()):
        part.save_pretrained(tmp_path / "base")
    source = {"module": model, "config": model.config, "folder": tmp_path / "base"}[like]
    sender = sender_for(like=source)
    # A vector comes first, and the tied head last.
    weights = {"model.norm.weight": model.model.norm.weight.data.normal_()} | model.state_dict()
    sender.publish(through_one_buffer(weights)).wait()
    tensors, files = newest(stream)
    assert same_bits(tensors, stored(served(model)))
    assert json.loads(files["config.json"])["dtype"] == "bfloat16"
    assert ("tokenizer.json" in files) == (like == "folder")
    assert same_bits(pulled(stream), served(model))


@pytest.mark.parametrize("form", [dict, dict.items, lambda weights: list(weights.items())])
def test_a_collection_is_cast_and_untied_as_an_iterator_is(sender_for, stream, form):
    model = tiny_model()
    sender_for(like=model.config).publish(form(dict(model.state_dict()))).wait()
    assert same_bits(newest(stream)[0], stored(served(model)))


def test_retention_may_be_a_dict_as_in_a_configuration_file(sender_for, stream):
    sender = sender_for(retention={"versions": 1, "anchors": 1}, anchor_every=1)
    for value in range(3):
        sender.publish(one_tensor(value))
    sender.close()
    assert pulse_rl.collect_garbage(stream, dry_run=True).objects > 0


@pytest.mark.parametrize("dtype", ["auto", "float16"])
def test_what_engines_hold_in_f32_is_not_cast(sender_for, stream, dtype):
    model = routed_model()
    sender = sender_for(like=model.config, dtype=dtype, keep_dtype="model.norm.*")
    sender.publish(iter(model.state_dict().items())).wait()
    tensors, _ = newest(stream)
    in_f32 = {name for name, tensor in tensors.items() if tensor.dtype == torch.float32}
    assert in_f32 == {BIAS, ROUTER, "model.norm.weight"}


def test_weights_that_the_framework_has_cast_go_bit_for_bit(sender_for, stream):
    model = routed_model()
    weights = served(model) | {"model.norm.weight": torch.randn(CONFIG["hidden_size"])}
    sender_for(like=model.config).publish(through_one_buffer(weights)).wait()
    assert same_bits(newest(stream)[0], weights)


def test_a_model_that_transformers_lacks_goes_as_it_is(sender_for, stream, tmp_path):
    (tmp_path / "base").mkdir()
    (tmp_path / "base/config.json").write_text('{"model_type": "new", "tie_word_embeddings": true}')
    weights = AutoModelForCausalLM.from_config(tiny_model().config).float().state_dict()
    sender_for(like=tmp_path / "base").publish(iter(weights.items())).wait()
    assert same_bits(newest(stream)[0], weights)


def test_steps_may_be_absent_repeat_and_go_back(sender_for, stream):
    sender = sender_for()
    for value, step in enumerate([None, None, 7, 7]):
        assert sender.publish(one_tensor(value), step=step).version == value
    sender.close()
    sender.publish(one_tensor(4), step=3)
    sender.publish(one_tensor(5)).wait()
    assert [info.step for info in pulse_rl.log(stream)] == [0, 1, 7, 7, 3, 4]
    assert not any(info.full for info in pulse_rl.log(stream)[1:])


@pytest.mark.parametrize("failure", ["a missing key", "a name twice", "not a tensor"])
def test_the_iterator_is_drained_whatever_fails(sender_for, tmp_path, failure):
    key = tmp_path / "absent" if failure == "a missing key" else None
    first = "text" if failure == "not a tensor" else torch.ones(2, 2)
    pairs = iter([("a", first), *((name, torch.ones(2)) for name in "abc")])
    with pytest.raises(pulse_rl.PulseError):
        sender_for(like=tiny_model().config, key=key).publish(pairs)
    assert next(pairs, None) is None


def test_a_rank_that_does_not_send_only_drains(sender_for, stream):
    sender, pairs = sender_for(sends=False), one_tensor()
    assert sender.publish(pairs) is None and next(pairs, None) is None
    sender.wait()
    assert sender.metrics() == {} and not stream.exists()


def test_wait_returns_once_every_server_serves_the_version(sender_for, engine, stream, tmp_path):
    engine.started_on(one_tensor())
    with (
        MockVllm() as late,
        running(Follower(stream, engine.url, folder=tmp_path / "a", poll=0.01)),
    ):
        late.started_on(one_tensor())
        sender = sender_for(servers=[engine.url, late.url])
        sender.publish(one_tensor())
        wait_until_served(engine.url, 0)
        with pytest.raises(pulse_rl.TimedOutError, match=f"{late.url} .* serving 'default'"):
            wait_until_served([engine.url, late.url], 0, timeout=0)
        with running(Follower(stream, late.url, folder=tmp_path / "b", poll=0.01)):
            sender.publish(one_tensor(1))
            sender.wait()
            assert engine.holds(dict(one_tensor(1))) and late.holds(dict(one_tensor(1)))


@pytest.mark.parametrize(("label", "paused"), [("3", True), ("2", False), ("4", False)])
def test_a_paused_server_or_another_version_does_not_count(engine, label, paused):
    engine.label, engine.paused = label, paused
    with pytest.raises(pulse_rl.TimedOutError, match=f"'{label}'"):
        wait_until_served(engine.url, 3, timeout=0)


def test_the_lag_is_that_of_the_slowest_server(sender_for, engine):
    with MockVllm() as slow, MockVllm() as down:
        sender = sender_for(servers=[engine.url, slow.url, down.url])
        for value in range(4):
            sender.publish(one_tensor(value))
        down.faults["*"] = lambda: (None, "")
        assert "pulse/lag_versions" not in sender.metrics()
        engine.label, slow.label = "3", "1"
        assert sender.metrics()["pulse/lag_versions"] == 2


def test_without_servers_the_lag_is_that_of_the_store(faulty_s3, monkeypatch):
    stream, proxy = faulty_s3
    monkeypatch.setenv("PULSE_STORE_BACKOFF", "0.001")
    sender = WeightSender(stream)
    sender.publish(one_tensor()).wait()
    proxy.inject("503", "PUT", "versions/")
    sender.publish(one_tensor(1))
    assert sender.metrics()["pulse/lag_versions"] == 1
    proxy.reset()
    sender.wait()
    figures, info = sender.metrics(), pulse_rl.log(stream)[1]
    sender.close()
    assert figures.pop("pulse/held_seconds") > 0 and figures.pop("pulse/lag_seconds") > 0
    expected = {"version": 1, "bytes": info.bytes, "share_changed": 1, "lag_versions": 0}
    assert figures == {f"pulse/{name}": value for name, value in expected.items()}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"anchors_every": 1}, "anchors_every"),
        ({"like": "Qwen/Qwen3-8B"}, "Hub name"),
        ({"retention": {"days": 3}}, "days"),
        ({"like": 3}, "not a int"),
        ({"servers": "localhost:8000"}, "address"),
        ({"server_timeout": -1}, "negative"),
        ({"stream": None}, "folder or a bucket"),
    ],
)
def test_bad_arguments_are_refused_at_once(stream, options, cause):
    with pytest.raises(pulse_rl.InvalidArgumentError, match=cause):
        WeightSender(**{"stream": stream} | options)


def test_a_release_covers_those_that_start_with_its_numbers():
    check_release("pytest", [metadata.version("pytest")])
    for found in ("1.2", "1.2.5", "1.2.0.dev0", "0.9.1+local"):
        check_release("some-framework", ["0.9.1", "1.2"], found=found)
    for found in ("1.20.0", "11.2", "0.9.10", "0.9", "1x2"):
        with pytest.raises(
            pulse_rl.UnsupportedError, match=r"works with some-framework 0.9.1, 1.2"
        ):
            check_release("some-framework", ["0.9.1", "1.2"], found=found)
    with pytest.raises(pulse_rl.UnsupportedError, match="not installed"):
        check_release("some-framework", ["1.2"])
