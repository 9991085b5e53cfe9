"""The small model and task that the examples share: continue a run of consecutive tokens."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

VOCABULARY = 256


def new_model() -> torch.nn.Module:
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        tie_word_embeddings=True,
    )
    model: torch.nn.Module = LlamaForCausalLM(config)
    return model


def loss_of(model: torch.nn.Module, seed: int) -> torch.Tensor:
    starts = torch.randint(VOCABULARY, (8, 1), generator=torch.Generator().manual_seed(seed))
    tokens = ((starts + torch.arange(16)) % VOCABULARY).to(next(model.parameters()).device)
    loss: torch.Tensor = model(tokens, labels=tokens).loss
    return loss


def train_step(model: torch.nn.Module, optimizer: torch.optim.Optimizer, seed: int) -> None:
    loss_of(model, seed).backward()
    optimizer.step()
    optimizer.zero_grad()
