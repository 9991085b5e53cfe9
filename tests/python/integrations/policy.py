"""A tiny Llama whose weights move as RL moves them, and the stream that it publishes to."""

import json

import torch
from safetensors.torch import save_file

import pulse_rl

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "tie_word_embeddings": True,
}
_LAYER_SHAPES = {
    "input_layernorm": (128,),
    "post_attention_layernorm": (128,),
    "self_attn.q_proj": (128, 128),
    "self_attn.k_proj": (64, 128),
    "self_attn.v_proj": (64, 128),
    "self_attn.o_proj": (128, 128),
    "mlp.gate_proj": (256, 128),
    "mlp.up_proj": (256, 128),
    "mlp.down_proj": (128, 256),
}


def random_weights(seed):
    shapes = {"model.embed_tokens": (512, 128), "model.norm": (128,)}
    for layer in range(CONFIG["num_hidden_layers"]):
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in _LAYER_SHAPES.items()}
    generator = torch.Generator().manual_seed(seed)
    return {
        f"{name}.weight": (
            torch.randn(shape, generator=generator) / 20 + (len(shape) == 1)
        ).bfloat16()
        for name, shape in shapes.items()
    }


def save_checkpoint(folder, weights):
    folder.mkdir(exist_ok=True)
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    return folder


def same_bits(one, other):
    return one.keys() == other.keys() and all(
        one[name].dtype == other[name].dtype and _bits(one[name]).equal(_bits(other[name]))
        for name in one
    )


def _bits(tensor):
    return tensor.detach().contiguous().reshape(-1).view(torch.uint8)


class Policy:
    """`versions[n]` holds the weights of version n."""

    def __init__(self, stream, seed=1, config=CONFIG, **options):
        self.stream = stream
        self.weights = random_weights(seed)
        self.versions = []
        self._generator = torch.Generator().manual_seed(seed)
        files = {"config.json": json.dumps(config).encode()}
        self._publisher = pulse_rl.Publisher(stream, **{"side_files": files} | options)

    def publish(self):
        self.versions.append({name: tensor.clone() for name, tensor in self.weights.items()})
        return self._publisher.publish(self.weights, step=10 * len(self.versions)).wait().version

    def step(self):
        """Moves 2% of each matrix to a neighbouring value, and publishes."""
        for tensor in self.weights.values():
            if tensor.ndim == 2:
                moved = torch.rand(tensor.shape, generator=self._generator) < 0.02
                tensor.view(torch.int16)[moved] ^= 1
        return self.publish()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._publisher.close()
