"""Small PyTorch models, and bitwise comparisons that owe nothing to PULSE."""

import copy
import os
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn

import pulse_rl

os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
torch.set_num_threads(1)


class Policy(nn.Module):
    """A tied head, sizes that divide by nothing, and buffers of every kind."""

    def __init__(self, seed=0, tied=True, width=34):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(1001, width)
        self.blocks = nn.ModuleList(nn.Linear(width, width) for _ in range(3))
        self.gain = nn.Linear(width, 1)
        self.head = nn.Linear(width, 1001, bias=False)
        if tied:
            self.head.weight = self.embed.weight
        self.register_buffer("table", torch.randint(1 << 40, (7,)))
        self.register_buffer("running", torch.rand(5))
        self.register_buffer("scratch", torch.rand(5), persistent=False)

    def forward(self, tokens):
        hidden = self.embed(tokens)
        for block in self.blocks:
            hidden = hidden + block(hidden).tanh()
        return self.head(hidden * self.gain(hidden))


def served(model):
    """A copy with its parameters in BF16 and its buffers as they are."""
    model = copy.deepcopy(model)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(torch.bfloat16)
    return model


def language_model(kind="llama", seed=0, **changes):
    import transformers

    sizes = {
        "vocab_size": 96,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "tie_word_embeddings": True,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    experts = {
        "mixtral": {"num_local_experts": 3},
        "qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    }
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **sizes | experts.get(kind, {}) | changes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@torch.no_grad()
def nudge(model, seed):
    """Moves about one trainable weight in fifty by enough for BF16 to show."""
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        if parameter.requires_grad:
            moves = torch.rand(parameter.shape, generator=generator) < 0.02
            parameter += (moves * (parameter.abs().cpu() / 64 + 1e-4)).to(parameter)


def bits(weights):
    state = weights.state_dict() if isinstance(weights, nn.Module) else dict(weights)
    return {name: (tensor.dtype, tensor.shape, _bytes(tensor)) for name, tensor in state.items()}


def _bytes(tensor):
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype)
    flat.view(tensor.shape).copy_(tensor.detach())
    return flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b""


def saved_bits(folder):
    files = Path(folder).glob("*.safetensors")
    return bits({name: tensor for file in files for name, tensor in load_file(file).items()})


def pulled_bits(stream, **choice):
    with tempfile.TemporaryDirectory() as parent:
        pulse_rl.pull(stream, Path(parent) / "model", **choice)
        return saved_bits(Path(parent) / "model")


def stored_bits(model):
    """What a stream should hold of a tied Policy."""
    return {name: value for name, value in bits(model).items() if name != "head.weight"}


def sync(subscriber, target, **choice):
    with subscriber.stage(timeout=60, **choice) as update:
        update.apply_to(target)
    return update
