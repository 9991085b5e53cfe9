"""Checkpoints that are cast as they are published."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch_weights import bits

import pulse_rl


def hard_values():
    """Every 16-bit float, the halfway points between them and their neighbours, and random bits."""
    patterns = torch.arange(-(2**15), 2**15, dtype=torch.int32)
    exact = torch.cat(
        [patterns << 16, patterns.short().view(torch.float16).float().view(torch.int32)]
    )
    near = torch.cat(
        [exact + offset for offset in (0, 0xFFF, 0x1000, 0x1001, 0x7FFF, 0x8000, 0x8001)]
    )
    generator = torch.Generator().manual_seed(0)
    noise = torch.randint(-(2**31), 2**31, (100_000,), generator=generator, dtype=torch.int32)
    return torch.cat([near, noise]).view(torch.float32)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_values_are_rounded_as_pytorch_rounds_them(stream, tmp_path, dtype):
    values = hard_values()
    state = {"f32": values, "f64": values[::7].double() * (1 + 2**-30), "count": torch.arange(3)}
    state |= {
        "f16": values[::5].half(),
        "bf16": values[::5].bfloat16(),
        "kept.bias": values[:9].clone(),
    }
    save_file(state, tmp_path / "model.safetensors")
    with pulse_rl.Publisher(stream, keep_dtype="kept.*") as publisher:
        publisher.publish_checkpoint(tmp_path / "model.safetensors", dtype=dtype)
    pulse_rl.pull(stream, tmp_path / "out")
    got = load_file(tmp_path / "out/model.safetensors")
    for name, tensor in state.items():
        expected = tensor if name in ("count", "kept.bias") else tensor.to(dtype)
        numbers = ~expected.isnan()  # PyTorch's own kernels differ in the bits of a NaN.
        assert torch.equal(got[name].isnan(), ~numbers)
        assert bits({name: got[name][numbers]}) == bits({name: expected[numbers]})


@pytest.mark.slow
def test_a_saved_run_gives_the_versions_that_its_trainer_would_have(stream, tmp_path):
    from transformers import AutoModelForCausalLM, LlamaConfig

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 99}
    model = AutoModelForCausalLM.from_config(LlamaConfig(num_hidden_layers=1, **sizes))
    with pulse_rl.Publisher(tmp_path / "live") as live:
        for step in (5, 10):
            model.lm_head.weight.data += 1e-5
            model.save_pretrained(tmp_path / f"checkpoint-{step}", max_shard_size="30KB")
            live.publish(model)
    with pulse_rl.Publisher(stream) as publisher:
        for expected in ([5, 10], []):
            sent = publisher.publish_checkpoints(tmp_path.glob("checkpoint-*"), dtype="bfloat16")
            assert [receipt.step for receipt in sent] == expected
    assert [v.digest for v in pulse_rl.log(stream)] == [
        v.digest for v in pulse_rl.log(tmp_path / "live")
    ]
    got = pulse_rl.pull(stream, tmp_path / "out")
    index = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == got.dense_bytes
    assert (
        AutoModelForCausalLM.from_pretrained(tmp_path / "out", dtype="auto").dtype == torch.bfloat16
    )


def test_a_quantised_models_scales_keep_their_precision(stream, tmp_path):
    (tmp_path / "c").mkdir()
    save_file(
        {"a.weight": torch.ones(4), "a.weight_scale": torch.ones(4)},
        tmp_path / "c/model.safetensors",
    )
    config = '\ufeff{"torch_dtype" : "float32",\r\n"quantization_config": {}, "limit": Infinity}'
    (tmp_path / "c/config.json").write_bytes(config.encode())
    with pulse_rl.Publisher(stream) as publisher:
        assert publisher.publish_checkpoint(tmp_path / "c", dtype="bfloat16").info.dense_bytes == 24
    pulse_rl.pull(stream, tmp_path / "out")
    assert (tmp_path / "out/config.json").read_bytes() == config.replace(
        "float32", "bfloat16"
    ).encode()
