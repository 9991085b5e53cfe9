"""A PEFT adapter's settings and shapes, and the checks of them that neither engine makes."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from pulse_rl._errors import InvalidArgumentError, UnsupportedError

_LORA_TENSOR = re.compile(r"(.+)\.lora_(?:[AB]\.weight|embedding_[AB])")
# In the language model only: a vision tower has layers of its own, of another width.
_LAYER = re.compile(r"base_model\.model\.(?:model\.|language_model\.)*layers\.(\d+)\.(.+)")
_READS_HIDDEN = re.compile(
    r"(?:self_attn\.(?:q|k|v|qkv)|mlp\.(?:gate|up|gate_up))_proj\.lora_A\..+"
)
_WRITES_HIDDEN = re.compile(r"(?:self_attn\.o|mlp\.down)_proj\.lora_B\..+")


@dataclass(frozen=True)
class Adapter:
    config: Mapping[str, Any]  # adapter_config.json
    shapes: Mapping[str, Sequence[int]]

    @property
    def modules(self) -> set[str]:
        """The last part of the name of each module that it adapts, such as "q_proj"."""
        found = filter(None, map(_LORA_TENSOR.fullmatch, self.shapes))
        return {match[1].rpartition(".")[2] for match in found}

    def check_is_lora(self) -> None:
        """The engines skip some other tensors, and report success."""
        if (kind := self.config.get("peft_type")) != "LORA":
            _refuse(f"the adapter's peft_type is {kind!r}, and the engines serve only 'LORA'")
        if others := sorted(name for name in self.shapes if not _LORA_TENSOR.fullmatch(name)):
            _refuse(f"the engines load only an adapter's LoRA matrices, but it has {others[0]}")

    def check_unset(self, engine: str, settings: Sequence[str]) -> None:
        if used := [name for name in settings if self.config.get(name)]:
            _refuse(f"{engine} would ignore the adapter's {' and '.join(used)}")

    def check_fits(self, url: str, base_config: Mapping[str, Any]) -> None:
        """SGLang would exit at the adapter's first request, and vLLM would pad it with zeros."""
        text = base_config.get("text_config") or base_config
        layers, hidden_size = text.get("num_hidden_layers"), text.get("hidden_size")
        if layers is None or hidden_size is None:  # Its modules have other names, too.
            return
        for name, shape in self.shapes.items():
            if not (match := _LAYER.fullmatch(name)):
                continue
            if (
                int(match[1]) >= layers
                or (_READS_HIDDEN.fullmatch(match[2]) and shape[-1] != hidden_size)
                or (_WRITES_HIDDEN.fullmatch(match[2]) and shape[0] != hidden_size)
            ):
                raise InvalidArgumentError(
                    f"the adapter's {name} of shape {list(shape)} does not fit {url}, which has "
                    f"{layers} layers of width {hidden_size}; start it on the adapter's base model"
                )


def _refuse(reason: str) -> NoReturn:
    raise UnsupportedError(f"{reason}; publish with merge_adapters=True")
