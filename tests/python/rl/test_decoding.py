"""Sampling and scoring share work between rows, and must still give what a plain pass gives."""

import pytest
import torch
import transformers

from pulse_rl._rl.decoding import log_probabilities, padded, predict_responses
from pulse_rl._rl.rollouts import Sampler
from pulse_rl._rl.settings import SamplingSettings
from pulse_rl._rl.tasks import Problem
from pulse_rl._rl.tasks.arithmetic import Arithmetic

from .tiny_policy import SHAPE, tiny_config, tiny_tokenizer

SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.2, **SHAPE}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 32}
CONFIGS = {
    "llama": tiny_config,
    "learned positions": lambda: transformers.GPT2Config(n_head=2, **SMALL),
    "alibi": lambda: transformers.BloomConfig(n_head=2, **SMALL),
    "sliding window": lambda: transformers.Gemma2Config(
        sliding_window=3, head_dim=8, **HEADS, **SMALL
    ),
    "experts": lambda: transformers.MixtralConfig(num_local_experts=4, **HEADS, **SMALL),
    "recurrent": lambda: transformers.MambaConfig(state_size=4, **SMALL),
    "hybrid": lambda: transformers.Lfm2Config(
        layer_types=["conv", "full_attention"], block_multiple_of=8, **HEADS, **SMALL
    ),
    "no cache": lambda: transformers.OpenAIGPTConfig(n_head=2, **SMALL),
}
PROBLEMS = [Problem("1+2="), Problem("10+20+30+40="), Problem("7")]


def make_sampler(name="llama", **settings):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS[name]()).eval()
    settings = {"rollouts": 5, "max_new_tokens": 6, "temperature": 0.7} | settings
    return Sampler(model, tiny_tokenizer(), Arithmetic(), SamplingSettings(**settings))


def plain_distributions(model, prompt, response):
    logits = model(input_ids=torch.tensor([[*prompt, *response]]), use_cache=False).logits
    return (logits[0, len(prompt) - 1 : -1] / 0.7).log_softmax(-1)


def plain_logprobs(model, prompt, response):
    return plain_distributions(model, prompt, response)[range(len(response)), list(response)]


@pytest.mark.parametrize("name", CONFIGS)
def test_rollouts_and_their_gradient_are_those_of_plain_forward_passes(name):
    sampler = make_sampler(name)
    model = sampler.model
    groups = sampler.sample(PROBLEMS, [b"a", b"b", b"c"])
    rows = [(group.prompt, rollout) for group in groups for rollout in group.rollouts]
    responses = [rollout.tokens for _, rollout in rows]
    assert max(map(len, responses)) > 2

    logits = predict_responses(model, [prompt for prompt, _ in rows], responses).logits
    scored = log_probabilities(logits, padded(responses, model.device), 0.7)
    ours = torch.cat([row[: len(tokens)] for row, tokens in zip(scored, responses, strict=True)])
    plain = torch.cat([plain_logprobs(model, prompt, rollout.tokens) for prompt, rollout in rows])
    sampled = torch.tensor([value for _, rollout in rows for value in rollout.logprobs])

    torch.testing.assert_close(sampled, plain, atol=2e-4, rtol=0)
    torch.testing.assert_close(ours, plain, atol=2e-4, rtol=0)
    gradients = [torch.autograd.grad(x.mean(), list(model.parameters())) for x in (ours, plain)]
    torch.testing.assert_close(*gradients, atol=2e-4, rtol=1e-3)


def test_a_prompt_is_read_once_however_many_responses_it_has():
    sampler = make_sampler()
    read = []
    sampler.model.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: read.append(tuple(inputs[0].shape))
    )
    (group,) = sampler.sample(PROBLEMS[1:2], [b"a"])
    assert read[0] == (1, 12)
    assert {width for _, width in read[1:]} == {1}

    read.clear()
    predict_responses(sampler.model, [group.prompt] * 4, [(3, 4, 5)] * 4)
    assert read == [(1, 12), (4, 2)]


def test_a_chat_template_is_applied_with_a_date_that_never_changes():
    tokenizer, task = tiny_tokenizer(), Arithmetic()
    tokenizer.chat_template = (
        "{{ strftime_now('%d %b %Y') }}*{{ messages[0].content }}{{ '=' if add_generation_prompt }}"
    )
    task.chat = True
    sampler = Sampler(make_sampler().model, tokenizer, task, SamplingSettings())
    assert list(sampler.prompt_tokens(Problem("1+2"))) == tokenizer.encode("26 Jul 2024*1+2=")


def test_the_size_of_a_sampling_batch_does_not_change_the_text():
    texts = [
        [
            rollout.tokens
            for group in make_sampler(sampling_batch=size).sample(PROBLEMS, [b"a", b"b", b"c"])
            for rollout in group.rollouts
        ]
        for size in (1, 4, 64)
    ]
    assert texts[0] == texts[1] == texts[2]
    assert len(set(texts[0])) > 10
