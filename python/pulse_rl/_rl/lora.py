"""A LoRA adapter that is trained through the merged weights which workers are served.

Merging rounds to BF16, which drops a small adapter's effect. PEFT's layers add that effect to their
output unrounded, so they would compute another policy than the one that sampled the rollouts.
"""

import hashlib
import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn.functional import linear

from pulse_rl._rl.settings import LoraSettings, SettingError

_WEIGHTS_FILE = "adapter_model.safetensors"
_CONFIG_FILE = "adapter_config.json"


class Adapter(nn.Module):
    """For the linear layers of `base` that require a gradient, apart from its head."""

    def __init__(self, base: Any, base_digest: str, settings: LoraSettings) -> None:
        super().__init__()
        layers = _targets(base, settings)
        self._settings, self._base_name = settings, base.name_or_path
        self._index = {name: index for index, name in enumerate(layers)}
        self._scale = settings.alpha / settings.rank
        self.down, self.up = nn.ParameterList(), nn.ParameterList()
        generator = torch.Generator().manual_seed(0)  # Ranks and sites must all start alike.
        for layer in layers.values():
            start = torch.rand(settings.rank, layer.in_features, generator=generator)
            self.down.append((2 * start - 1) * layer.in_features**-0.5)
            self.up.append(torch.zeros(layer.out_features, settings.rank))
        meaning = json.dumps([base_digest, settings.rank, float(settings.alpha), list(layers)])
        self._identity = hashlib.sha256(meaning.encode()).digest()
        # LoCo refuses a site whose frozen parameters differ from the run's.
        self.identity = nn.Parameter(torch.tensor(list(self._identity), dtype=torch.uint8), False)

    def factors(self, weight_name: str) -> tuple[Tensor, Tensor] | None:
        """Two matrices, whose product is what it adds to that weight."""
        layer, _, kind = weight_name.rpartition(".")
        if kind != "weight" or (index := self._index.get(layer)) is None:
            return None
        return self._scale * self.up[index], self.down[index]

    def attach(self, merged: Any) -> None:
        """Has backward passes through `merged` give it gradients. No output changes."""
        for name, index in self._index.items():
            merged.get_submodule(name).register_forward_hook(partial(self._add_zero, index))

    def save(self, state: Mapping[str, Tensor], folder: Path) -> None:
        """Writes a `state_dict` in PEFT's format."""
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": self._base_name,
            "r": self._settings.rank,
            "lora_alpha": self._settings.alpha,
            "target_modules": list(self._index),
        }
        folder.mkdir(exist_ok=True)
        (folder / _CONFIG_FILE).write_text(json.dumps(config, indent=2) + "\n")
        tensors = {saved: state[own] for own, saved in self._saved_names().items()}
        metadata = {"format": "pt", "pulse_identity": self._identity.hex()}
        save_file(tensors, folder / _WEIGHTS_FILE, metadata)

    def read(self, folder: Path) -> dict[str, Tensor]:
        """The `state_dict` that `save` wrote."""
        with safe_open(folder / _WEIGHTS_FILE, "pt") as file:
            if (file.metadata() or {}).get("pulse_identity") != self._identity.hex():
                raise SettingError(
                    "[lora]", f"and model.name must stay as they were for the adapter in {folder}"
                )
            tensors = {own: file.get_tensor(saved) for own, saved in self._saved_names().items()}
        return tensors | {"identity": self.identity.detach()}

    def _saved_names(self) -> dict[str, str]:
        return {
            f"{side}.{index}": f"base_model.model.{name}.lora_{letter}.weight"
            for name, index in self._index.items()
            for side, letter in (("down", "A"), ("up", "B"))
        }

    def _add_zero(self, index: int, _: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return output
        # The merged weight already gives the input all of its gradient.
        rows = inputs[0].detach()
        added = linear(linear(rows, self.down[index].to(rows)), self.up[index].to(rows))
        return output + self._scale * (added - added.detach())


def is_adapter_folder(folder: Path) -> bool:
    return (folder / _CONFIG_FILE).exists()


def _targets(base: Any, settings: LoraSettings) -> dict[str, nn.Linear]:
    head = base.get_output_embeddings()
    layers = {
        name: module
        for name, module in base.named_modules()
        if type(module) is nn.Linear and module.weight.requires_grad and module is not head
    }
    if not layers:
        raise SettingError("rank", "must be 0, since the model has no nn.Linear layer to adapt")
    for target in settings.targets:
        if not any(f".{name}".endswith(f".{target}") for name in layers):
            kinds = ", ".join(sorted({name.rpartition(".")[2] for name in layers}))
            raise SettingError("targets", f"names {target!r}, but the layers are {kinds}")
    endings = tuple(f".{target}" for target in settings.targets) or ("",)
    return {name: layer for name, layer in layers.items() if f".{name}".endswith(endings)}
