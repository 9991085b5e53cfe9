"""A tiny random model with a character tokenizer, saved as a folder. It needs no download."""

import string
from dataclasses import replace

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoModelForCausalLM,
    LlamaConfig,
    OlmoHybridConfig,
    PreTrainedTokenizerFast,
)

from pulse_rl._rl.rollouts import Sampler
from pulse_rl._rl.settings import SamplingSettings
from pulse_rl._rl.tasks import Score
from pulse_rl._rl.tasks.arithmetic import Arithmetic
from pulse_rl._rl.train.batches import sample_batch

TEMPERATURE = 0.8
TOKENS = ["<end>", "<unknown>", *string.digits, *"+-*= \n"]
SHAPE = {"vocab_size": len(TOKENS), "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}


def tiny_tokenizer():
    vocabulary = {token: index for index, token in enumerate(TOKENS)}
    characters = Tokenizer(models.WordLevel(vocabulary, "<unknown>"))
    characters.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    characters.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(
        tokenizer_object=characters, eos_token="<end>", pad_token="<end>"
    )


def tiny_config():
    return LlamaConfig(
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=64,
        tie_word_embeddings=True,
        **SHAPE,
    )


def with_parameters_made_in_fp32():
    sizes = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 2}
    layers = ["linear_attention", "full_attention"]
    return OlmoHybridConfig(num_attention_heads=2, layer_types=layers, **sizes, **SHAPE)


def save_tiny_policy(folder, config=None, seed=0):
    """At a learning rate of 1e-3 it learns the built-in task's format within 20 steps."""
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(config or tiny_config(), dtype=torch.bfloat16)
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def varied_batch(policy):
    """Has a repeated response, and a group whose rewards are all equal."""
    settings = SamplingSettings(prompts=4, rollouts=6, max_new_tokens=7, temperature=TEMPERATURE)
    groups = sample_batch(Sampler(policy.working, policy.tokenizer, Arithmetic(), settings), 0, 0)
    scores = tuple(Score(reward, reward > 0.5) for reward in (0.15, 0.15, 1, 0, 0.3, 0.85))
    repeated = (groups[0].rollouts[1], *groups[0].rollouts[1:])
    return [
        replace(groups[0], rollouts=repeated, scores=scores),
        *(replace(group, scores=scores[::-1]) for group in groups[1:3]),
        replace(groups[3], scores=scores[:1] * 6),
    ]
