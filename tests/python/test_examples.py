import re
from pathlib import Path

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from torch_processes import run_scripts
from torch_weights import language_model
from transformers import PreTrainedTokenizerFast

import pulse_rl

EXAMPLES = Path(__file__).parents[2] / "examples"


def digests(output):
    return {int(step): digest for step, digest in re.findall(r"step (\d+):.* digest (\w+)", output)}


def test_the_worker_ends_with_the_trainers_weights(stream, tmp_path):
    public_key = pulse_rl.keygen(tmp_path / "key")
    worker, trainer = run_scripts(
        [EXAMPLES / "worker.py", stream, "--steps", 3, "--trust", public_key],
        [EXAMPLES / "trainer.py", stream, "--steps", 3, "--key", tmp_path / "key"],
    )
    assert len(set(digests(trainer).values())) == 3
    assert 3 in digests(worker)
    assert digests(worker).items() <= digests(trainer).items()


def test_a_worker_follows_the_fsdp2_trainer(stream):
    trainer, _ = run_scripts(*[[EXAMPLES / "fsdp2_trainer.py", stream, "--steps", 3]] * 2)
    (worker,) = run_scripts([EXAMPLES / "worker.py", stream, "--steps", 3])
    assert len(set(digests(trainer).values())) == 3
    assert digests(worker) == {3: digests(trainer)[3]}


def test_an_old_step_is_evaluated(stream):
    (output,) = run_scripts(
        [EXAMPLES / "evaluate_old_step.py", stream, "--steps", 5, "--evaluate", 2]
    )
    assert digests(output) == {2: pulse_rl.log(stream)[1].digest}


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_the_demo_takes_a_folder(kind, tmp_path):
    words = Tokenizer(models.WordLevel({"?": 0, "the": 1, "is": 2, "a": 3}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    language_model(kind).save_pretrained(tmp_path)
    (output,) = run_scripts([EXAMPLES / "demo.py", "--model", tmp_path, "--steps", 2])
    assert pulse_rl.simd_target() in output
    assert len(re.findall(r"^ +\d .* identical$", output, re.MULTILINE)) == 3
