"""`pulse-rl train` on a user's prompts and reward."""

import json
import statistics

import pytest
from transformers import AutoModelForCausalLM

from pulse_rl import InvalidArgumentError
from pulse_rl._rl.rollouts import Sampler
from pulse_rl._rl.settings import SamplingSettings
from pulse_rl._rl.tasks import Problem
from pulse_rl._rl.tasks.arithmetic import Arithmetic

from .tasks.test_custom import manuals_file
from .tiny_policy import save_tiny_policy, tiny_config, tiny_tokenizer
from .train.runs import train


def test_a_broken_reward_is_reported_and_once_fixed_is_learnt(tmp_path, monkeypatch, caplog):
    model, out = save_tiny_policy(tmp_path / "model"), tmp_path / "run"
    rows = [{"prompt": f"{a}+{a}=", "answer": "7"} for a in range(40)]
    (tmp_path / "problems.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "rewards.py").write_text("def exact(completions): return typo")
    monkeypatch.chdir(tmp_path)
    flags = ["--data=problems.jsonl", "--reward=rewards:exact", "--max-new-tokens=2", "--lr=3e-3"]
    train(model, out, *flags, "--steps=10")
    assert "it raised NameError" in caplog.text
    assert "no gradient for 10 steps: all the responses to a prompt got the same" in caplog.text

    (tmp_path / "rewards.py").write_text(manuals_file("rewards.py"))
    monkeypatch.chdir(model)
    lines = train(model, out, "--lr=3e-3", "--steps=40")
    assert statistics.fmean(line["reward"] for line in lines[-5:]) > 0.6
    assert (lines[0]["pass_at_1"], lines[-1]["pass_at_1"]) == (0, 1)


def test_messages_go_through_the_chat_template():
    tokenizer = tiny_tokenizer()
    model = AutoModelForCausalLM.from_config(tiny_config())
    sampler = Sampler(model, tokenizer, Arithmetic(), SamplingSettings())

    def posed(*roles):
        messages = [{"role": role, "content": str(n)} for n, role in enumerate(roles)]
        return sampler.text(sampler.prompt_tokens(Problem(messages)))

    with pytest.raises(InvalidArgumentError, match="has no chat template"):
        posed("user")
    tokenizer.chat_template = (
        "{% for m in messages %}{{ raise_exception('no tools') if m.role == 'tool' }}"
        "{{ m.content }}*{% endfor %}{{ '=' if add_generation_prompt }}"
    )
    assert (posed("system", "user"), posed("user", "assistant")) == ("0*1*=", "0*1")
    with pytest.raises(InvalidArgumentError, match=r"template refuses the prompt .*no tools"):
        posed("tool")

    assert posed("critic") == "0*="
    tokenizer.chat_template = (
        "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}="
    )
    with pytest.raises(InvalidArgumentError, match="leaves out a message whose role is 'User'"):
        posed("User")
