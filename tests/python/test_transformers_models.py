import copy
import json

import peft
import pytest
import torch
from safetensors.torch import load_file
from torch_weights import bits, language_model, nudge, pulled_bits, saved_bits, served, sync
from transformers import AutoModelForCausalLM
from transformers.core_model_loading import Chunk, WeightConverter

import pulse_rl

TOKENS = torch.tensor([[1, 5, 9, 33, 70]])


@torch.no_grad()
def logits(model):
    return model(TOKENS).logits


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral", "qwen3_moe"])
def test_a_pulled_model_is_the_one_that_transformers_saves(kind, stream, tmp_path, publisher_for):
    trainer, publisher = language_model(kind), publisher_for()
    config_before = trainer.config.to_json_string()
    publisher.publish(trainer).wait()
    pulse_rl.pull(stream, tmp_path / "pulled")
    worker, report = AutoModelForCausalLM.from_pretrained(
        tmp_path / "pulled", output_loading_info=True
    )
    assert not any(report.values())
    assert worker.dtype == torch.bfloat16

    subscriber = pulse_rl.Subscriber(stream, target=worker)
    for step in range(2):
        nudge(trainer, step)
        publisher.publish(trainer).wait()
        assert sync(subscriber, worker).info.anchor is None
        assert bits(worker) == bits(served(trainer))
    assert trainer.config.to_json_string() == config_before

    served(trainer).save_pretrained(tmp_path / "saved")
    pulse_rl.pull(stream, tmp_path / "pulled")
    assert saved_bits(tmp_path / "pulled") == saved_bits(tmp_path / "saved")
    for name in ("config.json", "generation_config.json"):
        ours, theirs = (json.loads((tmp_path / f / name).read_text()) for f in ("pulled", "saved"))
        assert ours == theirs
    assert torch.equal(
        logits(worker), logits(AutoModelForCausalLM.from_pretrained(tmp_path / "saved"))
    )
    assert publisher.publish(trainer.named_parameters(), like=trainer).info.changed == 0


def test_fused_experts_also_arrive_under_the_modules_own_names(stream, publisher_for):
    trainer, worker = served(language_model("mixtral")), served(language_model("mixtral", seed=1))
    publisher, subscriber = publisher_for(), pulse_rl.Subscriber(stream, target=worker)
    for step in range(2):
        nudge(trainer, step)
        publisher.publish(trainer.state_dict())
        update = sync(subscriber, worker)
        assert bits(worker) == bits(trainer)
    assert update.info.anchor is None


def test_tensors_that_are_joined_when_saved_are_published_but_not_written(
    stream, tmp_path, publisher_for
):
    model = served(language_model())
    model._weight_conversions = [
        WeightConverter(
            "mlp.both.weight", ["mlp.gate_proj.weight", "mlp.up_proj.weight"], [Chunk(0)]
        )
    ]
    publisher = publisher_for()
    digest = publisher.publish(model).digest
    assert publisher.publish(model.named_parameters(), like=model).wait().digest == digest
    model.save_pretrained(tmp_path / "saved")
    assert "model.layers.0.mlp.both.weight" in pulled_bits(stream)
    assert pulled_bits(stream) == saved_bits(tmp_path / "saved")
    with pytest.raises(pulse_rl.UnsupportedError, match="converted when this model is saved"):
        sync(pulse_rl.Subscriber(stream), model)


def test_side_files_come_from_a_folder_without_its_weights_or_training_state(
    stream, tmp_path, publisher_for
):
    model = language_model()
    model.save_pretrained(tmp_path / "base", max_shard_size="20KB")
    for name in ("tokenizer.json", "trainer_state.json", "optimizer.pt"):
        (tmp_path / "base" / name).write_text("{}")
    publisher_for(side_files=tmp_path / "base").publish(model)
    files = pulse_rl.Subscriber(stream).stage().side_files()
    assert sorted(files) == ["config.json", "generation_config.json", "tokenizer.json"]
    assert json.loads(files["config.json"])["dtype"] == "bfloat16"


def with_lora(seed=0, **options):
    base = language_model(tie_word_embeddings=False)
    torch.manual_seed(seed)
    config = peft.LoraConfig(
        r=4,
        target_modules=["q_proj", "down_proj"],
        modules_to_save=["lm_head"],
        init_lora_weights=False,
        task_type="CAUSAL_LM",
        **options,
    )
    return peft.get_peft_model(base, config).eval()


def test_a_peft_model_publishes_its_adapter_alone(stream, tmp_path, publisher_for):
    trainer, worker = with_lora(), with_lora(seed=1)
    publisher, subscriber = publisher_for(), pulse_rl.Subscriber(stream)
    for step in range(2):
        nudge(trainer, step)
        publisher.publish(trainer)
        sync(subscriber, worker)
        assert bits(worker) == bits(trainer)
    pulse_rl.pull(stream, tmp_path / "pulled")
    trainer.save_pretrained(tmp_path / "saved")
    assert saved_bits(tmp_path / "pulled") == saved_bits(tmp_path / "saved")
    loaded = peft.PeftModel.from_pretrained(
        language_model(tie_word_embeddings=False), tmp_path / "pulled"
    )
    assert torch.equal(logits(loaded), logits(trainer))


def test_an_adapter_added_through_transformers_is_published_as_it_is_saved(
    stream, tmp_path, publisher_for
):
    model = language_model()
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    publisher_for().publish(model).wait()
    model.save_pretrained(tmp_path / "saved")
    assert pulled_bits(stream) == saved_bits(tmp_path / "saved")


@pytest.mark.parametrize("use_dora", [False, True])
def test_merging_never_moves_the_trainers_weights(use_dora, stream, tmp_path, publisher_for):
    trainer = with_lora(use_dora=use_dora)
    nudge(trainer, 0)
    before, logits_before = bits(trainer), logits(trainer)
    publisher = publisher_for(merge_adapters=True)
    publisher.publish(trainer).wait()
    assert bits(trainer) == before
    assert torch.equal(logits(trainer), logits_before)
    pulse_rl.pull(stream, tmp_path / "pulled")
    merged = served(copy.deepcopy(trainer).merge_and_unload())
    assert bits(AutoModelForCausalLM.from_pretrained(tmp_path / "pulled")) == bits(merged)
    assert publisher.publish(merged.named_parameters(), like=trainer).info.changed == 0


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_an_fp8_checkpoint_loads_in_transformers(kind, stream, tmp_path, publisher_for):
    trainer = language_model(kind)
    publisher_for(transform=pulse_rl.BlockFp8(block=(16, 16))).publish(trainer).wait()
    pulse_rl.pull(stream, tmp_path / "pulled")
    config = json.loads((tmp_path / "pulled" / "config.json").read_text())["quantization_config"]
    assert config["weight_block_size"] == [16, 16]
    assert "lm_head" in config["modules_to_not_convert"]
    stored = load_file(tmp_path / "pulled" / "model.safetensors")
    assert stored["model.layers.0.self_attn.q_proj.weight"].dtype == torch.float8_e4m3fn
    assert stored["model.embed_tokens.weight"].dtype == torch.bfloat16

    from transformers import FineGrainedFP8Config

    loaded, report = AutoModelForCausalLM.from_pretrained(
        tmp_path / "pulled",
        quantization_config=FineGrainedFP8Config(dequantize=True),
        output_loading_info=True,
    )
    assert not any(report.values())
    for name, expected in trainer.state_dict().items():
        # E4M3 keeps three bits after the leading one.
        torch.testing.assert_close(
            loaded.state_dict()[name].float(), expected, rtol=0.07, atol=1e-5
        )
    with pytest.raises(pulse_rl.InvalidArgumentError, match="does not fit"):
        sync(pulse_rl.Subscriber(stream), served(trainer))


def test_fp8_blocks_are_scaled_each_by_its_own_largest_value():
    torch.manual_seed(0)
    weight = (torch.randn(2100, 2050) * torch.rand(2100, 1)).bfloat16()
    weight[:128, :128] = 0
    out = dict(pulse_rl.BlockFp8()("proj.weight", weight))
    assert out["proj.weight_scale_inv"].shape == (17, 17)
    for row, column in [(0, 0), (0, 16), (14, 3), (15, 3), (16, 16)]:
        where = (slice(row * 128, row * 128 + 128), slice(column * 128, column * 128 + 128))
        block = weight[where].float()
        scale = block.abs().max() / 448 if block.any() else 1.0
        assert out["proj.weight_scale_inv"][row, column] == scale
        expected = (block / scale).to(torch.float8_e4m3fn)
        assert bits({"w": out["proj.weight"][where]}) == bits({"w": expected})
    weight[5, 5] = float("nan")
    with pytest.raises(pulse_rl.InvalidArgumentError, match="NaN"):
        dict(pulse_rl.BlockFp8()("proj.weight", weight))
