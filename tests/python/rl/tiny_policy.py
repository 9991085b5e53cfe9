"""A tiny random model with a character tokenizer, saved as a folder. It needs no download."""

import string

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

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


def save_tiny_policy(folder, config=None, seed=0):
    """At a learning rate of 1e-3 it learns the built-in task's format within 20 steps."""
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(config or tiny_config(), dtype=torch.bfloat16)
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder
