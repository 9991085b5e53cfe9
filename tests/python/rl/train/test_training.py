import json
import statistics

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Gemma3Config

import pulse_rl
from pulse_rl.__main__ import main
from pulse_rl._rl.train.streaming import Streaming

from ..tiny_policy import SHAPE, save_tiny_policy
from .runs import arguments, checkpoints, logged, train, weights


def test_reward_rises(model, tmp_path):
    def last_rewards(lr):
        lines = train(model, tmp_path / lr, "--steps=30", f"--lr={lr}")
        return statistics.fmean(line["reward"] for line in lines[-10:])

    assert last_rewards("1e-3") > last_rewards("1e-12") + 0.1


@pytest.mark.parametrize(
    "flags",
    [
        ["--weights=bf16", "--lr=1e-5"],
        ["--weights=master", "--lr=3e-6", "--compute=bf16", "--reuse=2"],
        ["--weights=fp32"],
    ],
)
def test_rollouts_from_a_subscriber_give_the_run_that_dense_copies_give(model, tmp_path, flags):
    runs = {}
    for name, source in {"dense": [], "sparse": ["--sample-from-stream"]}.items():
        stream = f"--publish={tmp_path / name}-stream"
        runs[name] = train(model, tmp_path / name, "--steps=10", stream, *flags, *source)
    assert runs["sparse"] == runs["dense"]
    assert len({line["digest"] for line in runs["sparse"]}) == 11
    assert weights(tmp_path / "sparse", 10) == weights(tmp_path / "dense", 10)


def test_a_subscriber_that_falls_behind_would_give_another_run(model, tmp_path, monkeypatch):
    """So the test above does depend on the patches."""
    flags = ["--steps=3", "--weights=bf16", "--lr=1e-5"]
    train(model, tmp_path / "dense", *flags)
    monkeypatch.setattr(Streaming, "update_worker", lambda *_: None)
    train(model, tmp_path / "stale", *flags, "--sample-from-stream", f"--publish={tmp_path}/s")
    assert weights(tmp_path / "stale", 3) != weights(tmp_path / "dense", 3)


def test_the_stream_holds_each_step_signed_as_the_log_says(model, tmp_path, stream, capsys):
    key = tmp_path / "trainer.key"
    pulse_rl.keygen(key)
    flags = ["--steps=3", "--lr=3e-6", f"--publish={stream}", f"--key={key}", "--json"]
    train(model, tmp_path / "out", *flags)
    printed = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    versions = pulse_rl.log(stream)

    assert [(v.version, v.step, v.digest) for v in versions] == [
        (line["version"], line["step"], line["digest"]) for line in printed
    ]
    assert [v.bytes for v in versions[1:]] == [line["patch_bytes"] for line in printed[1:]]
    pulse_rl.pull(stream, tmp_path / "pulled", trust=f"{key}.pub")
    pulled = AutoModelForCausalLM.from_pretrained(tmp_path / "pulled")
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "out" / "checkpoint-3")
    assert (pulled.dtype, saved.dtype) == (torch.bfloat16, torch.float32)
    assert pulse_rl.digest(pulled) == pulse_rl.digest(saved.bfloat16())
    assert AutoTokenizer.from_pretrained(tmp_path / "pulled").encode("12") == [3, 4]


def test_reuse_trains_on_each_batch_again(model, tmp_path):
    lines = train(model, tmp_path, "--steps=6", "--reuse=3", "--lr=5e-3")[1:]
    batches = [(line["reward"], line["response_tokens"]) for line in lines]
    assert batches == [batches[0]] * 3 + [batches[3]] * 3
    assert batches[0] != batches[3]
    assert [line["clipped"] > 0 for line in lines] == [False, True, True] * 2


def test_schedules(model, tmp_path):
    lines = train(
        model, tmp_path, "--steps=7", "--eval-every=3", "--save-every=2", "--keep-checkpoints=3"
    )
    assert [line["step"] for line in lines if "pass_at_1" in line] == [0, 3, 6, 7]
    assert checkpoints(tmp_path) == [4, 6, 7]


def test_a_multimodal_model_trains_its_text_part_and_keeps_its_processor(tmp_path, stream):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = Gemma3Config(
        text_config={"num_hidden_layers": 1, "num_key_value_heads": 1, **sizes, **SHAPE},
        vision_config={"num_hidden_layers": 2, "image_size": 8, "patch_size": 4, **sizes},
        mm_tokens_per_image=4,
    )
    source = save_tiny_policy(tmp_path / "gemma", config)
    (source / "preprocessor_config.json").write_text('{"size": 8}')

    lines = train(source, tmp_path / "out", "--steps=2", f"--publish={stream}")

    assert lines[-1]["gradient_sparsity"] < 0.01
    pulse_rl.pull(stream, tmp_path / "pulled")
    for folder in (tmp_path / "pulled", tmp_path / "out" / "checkpoint-2"):
        assert (folder / "preprocessor_config.json").read_text() == '{"size": 8}'


def test_the_seed_changes_the_rollouts(model, tmp_path):
    runs = [train(model, tmp_path / str(seed), "--steps=1", f"--seed={seed}") for seed in (0, 1)]
    assert runs[0] != runs[1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--lr=0"], "--lr must be above 0"),
        (["--lr=nan"], "--lr must be a finite number"),
        (["--betas=0.9,1"], "--betas must be below 1"),
        (["--rollouts=1"], "--rollouts must be at least 2"),
        (["--key=k"], "--key needs --publish"),
        (["--loco=paper"], "--loco needs --store, or two or more replicas"),
        (["--quorum=2"], "--quorum needs --store"),
        (["--store=s", "--trust=t"], "--store needs --key"),
        (["--device=gpu"], "--device 'gpu' cannot be used"),
        (["--weights=fp32", "--compute=bf16"], "--compute cannot be bf16"),
        (["--max-new-tokens=60"], "do not fit the model's 64 positions"),
        (["--model=/no/such/model"], "cannot load a causal language model from /no/such/model"),
    ],
)
def test_a_mistake_is_named_and_does_not_spoil_the_folder(model, tmp_path, capsys, flags, message):
    assert main(arguments(model, tmp_path, *flags)) == 2
    assert message in capsys.readouterr().err
    train(model, tmp_path, "--steps=1")
    assert logged(tmp_path)[-1]["step"] == 1
