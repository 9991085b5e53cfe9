"""Each kind of publisher and subscriber, on a stream that builds on a base model."""

import logging

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from test_sharded_targets import at, gathered, policy, shard, subscriber_for, sync
from torch_processes import run_ranks
from torch_weights import bits, served

import pulse_rl
from golden.checkpoints import weights_at
from golden.two_ranks import publish_from_two_ranks
from harness import write_safetensors


def state_at(step, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    state = {name: torch.randn(150_000, generator=generator).bfloat16() for name in "ab"}
    for _ in range(step):
        for tensor in state.values():
            tensor.view(torch.int16)[torch.rand(len(tensor), generator=generator) < 0.01] ^= 1
    return {name: tensor.to(device) for name, tensor in state.items()}


@pytest.fixture
def base(tmp_path):
    save_file(state_at(0), tmp_path / "base.safetensors")
    return tmp_path / "base.safetensors"


def publish_steps(stream, base, steps, device="cpu", **options):
    with pulse_rl.Publisher(stream, base=base, anchor_every=2, **options) as publisher:
        return [publisher.publish(iter(state_at(step, device).items())).wait() for step in steps]


def test_a_live_model_that_is_the_base_takes_only_changes(stream, base, device):
    sent = publish_steps(stream, base, range(1, 5), device)
    assert sent[0].on_base and sent[0].share_changed == pytest.approx(0.01, rel=0.1)
    model = state_at(0, device)
    with pulse_rl.Subscriber(stream, target=model).stage() as update:
        update.apply_to(model)
    got = update.info
    assert (got.anchor, got.from_seed) == (2, True) and got.downloaded_bytes < got.dense_bytes / 20
    assert bits(model) == bits(state_at(4))


def test_a_mirror_on_a_gpu_is_compared_with_the_base(stream, base, gpu):
    publish_steps(stream, base, range(1, 4), gpu, mirror_on_gpu=True)
    got = pulse_rl.pull(stream, stream.parent / "out", seed=base)
    assert (
        got.digest == pulse_rl.digest(state_at(3)) and got.downloaded_bytes < got.dense_bytes / 20
    )


@pytest.mark.parametrize("kind", ["mirror", "target", "half", "blind"])
def test_any_subscriber_takes_the_base_from_a_seed(stream, base, kind):
    publish_steps(stream, base, range(1, 5), codec="values")
    model = {name: torch.zeros_like(tensor) for name, tensor in state_at(0).items()}
    if kind == "half":
        model["a"] = state_at(0)["a"]
    options = {"mirror": {}, "blind": {"base": "none"}}.get(kind, {"target": model})
    with pytest.raises(pulse_rl.WrongBaseError, match="cannot be found"):
        pulse_rl.Subscriber(stream, **options).stage()
    with pulse_rl.Subscriber(stream, seed=base, **options) as subscriber:
        for version in (2, 3):
            with subscriber.stage(version=version) as update:
                update.apply_to(model)
            assert bits(model) == bits(state_at(version + 1))
            assert update.info.anchor == (2 if version == 2 else None)


@pytest.mark.parametrize("is_fork", [False, True])
def test_a_worker_that_has_overwritten_its_base_outlasts_an_abandoned_version(
    stream, base, is_fork
):
    def broken():
        yield "a", torch.zeros(10**7, dtype=torch.bfloat16)
        raise RuntimeError("out of memory")

    if is_fork:
        publish_steps(stream.with_name("parent"), None, [0])
    named = stream.with_name("parent") if is_fork else base
    model = state_at(0)
    with (
        pulse_rl.Publisher(stream, base=named, buffer_bytes=1 << 20) as publisher,
        pulse_rl.Subscriber(stream, target=model) as subscriber,
    ):
        publisher.publish(state_at(1)).wait()
        subscriber.stage().apply_to(model)
        with pytest.raises(RuntimeError):
            publisher.publish(broken())
        sent = publisher.publish(state_at(2)).wait()
        assert (sent.full, sent.on_base) == (True, is_fork)
        subscriber.stage().apply_to(model)
    assert bits(model) == bits(state_at(2))
    assert pulse_rl.detach(stream, seed=base) > 0
    assert pulse_rl.revert(stream, 0).digest == pulse_rl.digest(state_at(1))


def test_only_an_infinity_where_the_base_is_finite_counts_against_a_first_version(tmp_path):
    state = state_at(0) | {"mask": torch.full((5,), -torch.inf).bfloat16()}
    save_file(state, tmp_path / "masked.safetensors")
    state["new mask"] = torch.full((3,), -torch.inf).bfloat16()
    for name, value, expected in (("sound", 1, (0, 8, False)), ("bad", torch.inf, (1, 9, True))):
        state["a"][0] = value
        with pulse_rl.Publisher(tmp_path / name, base=tmp_path / "masked.safetensors") as publisher:
            info = publisher.publish(state).wait()
        assert (info.turned_non_finite, info.non_finite, info.has_diverged) == expected


def test_a_base_that_is_overwritten_during_the_run_is_given_up(stream, base, caplog):
    with pulse_rl.Publisher(stream, base=base) as publisher, caplog.at_level(logging.WARNING):
        publisher.publish(state_at(1))
        with base.open("r+b") as file:
            file.seek(-1000, 2)
            file.write(b"changed")
        publisher.publish(state_at(2), anchor=True)
        with pytest.raises(pulse_rl.WrongBaseError, match="has changed"):
            publisher.flush()
        publisher.publish(state_at(3))
    assert pulse_rl.pull(stream, stream.parent / "out").digest == pulse_rl.digest(state_at(3))


def test_ranks_resume_on_the_base_and_must_all_have_the_same(stream, tmp_path):
    def tensors(step):
        return {"w": weights_at(step, "BF16", (2, 150_000), one_in=100)}

    for name, step in (("base", 0), ("other", 1)):
        write_safetensors(tmp_path / name / "model.safetensors", tensors(step))
    base, other = tmp_path / "base", tmp_path / "other"
    with pytest.raises(pulse_rl.WrongBaseError, match="differs between the ranks"):
        publish_from_two_ranks(stream, None, [tensors(1)], None, bases=(base, other), aliases={})
    for steps in ((1, 2), (3, 4)):
        publish_from_two_ranks(stream, None, list(map(tensors, steps)), 1, (base, base), aliases={})
    assert [version.full for version in pulse_rl.log(stream)] == [True, False, False, False]
    got = pulse_rl.pull(stream, tmp_path / "out", seed=base)
    assert got.anchor == 3 and got.downloaded_bytes < got.dense_bytes / 10


def publish_and_follow_with_fsdp2(rank, stream, base):
    options = {"base": base, "group": dist.group.WORLD, "anchor_every": 2, "threads": 1}
    with pulse_rl.Publisher(stream, **options) as publisher:
        for step in (1, 2, 3, 4):
            publisher.publish(shard(at(policy, step)))
    model = shard(served(policy(7)))
    with subscriber_for(stream, model, "target", seed=base) as subscriber:
        for version in (2, 3):
            got = sync(subscriber, model, version=version)
            assert gathered(model) == bits(at(policy, version + 1).state_dict())
            assert got.downloaded_bytes < got.dense_bytes / 5


@pytest.mark.slow
def test_fsdp2_on_both_sides(stream, tmp_path):
    with pulse_rl.Publisher(tmp_path / "first") as publisher:
        publisher.publish(at(policy, 0))
    pulse_rl.pull(tmp_path / "first", tmp_path / "base")
    run_ranks(2, publish_and_follow_with_fsdp2, stream, tmp_path / "base")
