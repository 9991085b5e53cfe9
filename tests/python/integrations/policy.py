"""Tiny models whose weights move as RL moves them, and the stream that one publishes to."""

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
CONFIGS = {
    "dense": CONFIG,
    "moe": CONFIG
    | {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "head_dim": 32,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
        "norm_topk_prob": True,
        "tie_word_embeddings": False,
    },
    # Each of two ranks must get whole blocks of 128.
    "fp8": CONFIG | {"hidden_size": 256, "head_dim": 128, "intermediate_size": 512},
    "nvfp4": CONFIG,
    "mxfp4": CONFIG,
}
CONFIGS["fp8 moe"] = CONFIGS["moe"] | {"head_dim": 128, "moe_intermediate_size": 128}


def _fp4_pairs(groups):
    midpoints = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
    codes = (torch.bucketize(groups.abs(), midpoints) + 8 * (groups < 0)).flatten(1).to(torch.uint8)
    return codes[:, ::2] | codes[:, 1::2] << 4


def _compressed_tensors(kind, **forms):
    settings = {"quant_method": "compressed-tensors", "format": f"{kind}-pack-quantized"}
    groups = {"all": {"targets": ["Linear"], **forms}}
    return {"quantization_config": settings | {"ignore": ["lm_head"], "config_groups": groups}}


class Nvfp4(pulse_rl.Transform):
    """The projections, as compressed-tensors stores them: two 4-bit codes in each byte, an FP8
    scale for each 16 weights, and two scales for the layer.
    """

    def __call__(self, name, tensor):
        if not name.endswith("_proj.weight"):
            return [(name, tensor)]
        groups = tensor.float().unflatten(1, (-1, 16))
        scales = (groups.abs().amax(2) * 1024 / 6).to(torch.float8_e4m3fn)
        # The input's scale differs at each step, and vLLM derives other parameters from it.
        input_scale = 1.0 + tensor.view(torch.int16).sum().reshape(1) % 7
        return [
            (f"{name}_packed", _fp4_pairs(groups * 1024 / scales.float()[..., None])),
            (f"{name}_scale", scales),
            (f"{name}_global_scale", torch.tensor([1024.0])),
            (name.replace(".weight", ".input_global_scale"), input_scale),
        ]

    def configure(self, tensors):
        form = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
        inputs = form | {"dynamic": "local"}
        return _compressed_tensors("nvfp4", weights=form, input_activations=inputs)


class Mxfp4(pulse_rl.Transform):
    """The same codes, with a power of two for each 32 weights, stored as its biased exponent."""

    def __call__(self, name, tensor):
        if not name.endswith("_proj.weight"):
            return [(name, tensor)]
        groups = tensor.float().unflatten(1, (-1, 32))
        exponents = groups.abs().amax(2).log2().floor() - 2
        return [
            (f"{name}_packed", _fp4_pairs(groups / exponents.exp2()[..., None])),
            (f"{name}_scale", (exponents + 127).to(torch.uint8)),
        ]

    def configure(self, tensors):
        form = {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32}
        return _compressed_tensors("mxfp4", weights=form)


def shapes_of(config):
    """Those of a Llama, or with "num_experts" of a Qwen3 mixture of experts."""
    hidden = config["hidden_size"]
    head = config.get("head_dim", hidden // config["num_attention_heads"])
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    layer = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
    }
    blocks, inner = ["mlp"], config["intermediate_size"]
    if experts := config.get("num_experts"):
        blocks = [f"mlp.experts.{number}" for number in range(experts)]
        inner = config["moe_intermediate_size"]
        layer |= {"self_attn.q_norm": (head,), "self_attn.k_norm": (head,)}
        layer["mlp.gate"] = (experts, hidden)
    for block in blocks:
        layer |= {f"{block}.{name}_proj": (inner, hidden) for name in ("gate", "up")}
        layer[f"{block}.down_proj"] = (hidden, inner)
    shapes = {"model.embed_tokens": (config["vocab_size"], hidden), "model.norm": (hidden,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head"] = shapes["model.embed_tokens"]
    for number in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{number}.{name}": shape for name, shape in layer.items()}
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def random_weights(seed, kind="dense"):
    generator = torch.Generator().manual_seed(seed)
    return {
        name: (torch.randn(shape, generator=generator) / 20 + (len(shape) == 1)).bfloat16()
        for name, shape in shapes_of(CONFIGS[kind]).items()
    }


def save_checkpoint(folder, weights):
    folder.mkdir(exist_ok=True)
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    return folder


def other_checkpoint(folder, kind):
    """For a server to start on: that kind of model, with weights that no test publishes."""
    with Policy(folder / "other-stream", seed=0, kind=kind) as policy:
        policy.publish()
    pulse_rl.pull(policy.stream, folder / "other")
    return folder / "other"


def same_bits(one, other):
    return one.keys() == other.keys() and all(
        one[name].dtype == other[name].dtype and _bits(one[name]).equal(_bits(other[name]))
        for name in one
    )


def _bits(tensor):
    return tensor.detach().contiguous().reshape(-1).view(torch.uint8)


class Policy:
    """`versions[n]` holds the weights of version n, before any quantisation."""

    def __init__(self, stream, seed=1, config=None, kind="dense", **options):
        self.stream = stream
        self.weights = random_weights(seed, kind)
        if "fp8" in kind:
            options["transform"] = pulse_rl.BlockFp8()
        elif "fp4" in kind:
            options["transform"] = Nvfp4() if kind == "nvfp4" else Mxfp4()
        self.versions = []
        self._generator = torch.Generator().manual_seed(seed)
        files = {"config.json": json.dumps(config or CONFIGS[kind]).encode()}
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
