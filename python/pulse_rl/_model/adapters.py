"""PEFT models: the adapter alone, or merged into copies of the base layers."""

import copy
import json
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from pulse_rl._errors import InvalidArgumentError, UnsupportedError
from pulse_rl._model.modules import bare_modules, module_weights
from pulse_rl._model.weight import Derived, Weight, Workspace


def has_adapter(model: object) -> bool:
    return _is_peft_model(model) or getattr(model, "_hf_peft_config_loaded", False) is True


def base_model(model: Any) -> Any:
    return model.get_base_model() if _is_peft_model(model) else model


def adapter_weights(model: Any) -> dict[str, Weight]:
    """What PEFT saves as adapter_model.safetensors."""
    from peft import get_peft_model_state_dict

    state = {name: weight.value for name, weight in module_weights(model).items()}
    # By default PEFT asks the hub, at every call, whether the embeddings were resized.
    saved = get_peft_model_state_dict(
        model, state, _active_adapter(model), save_embedding_layers=False
    )
    own = set(map(id, state.values()))
    prefix = "" if _is_peft_model(model) else "base_model.model."
    return {
        prefix + name: Weight(prefix + name, tensor if id(tensor) in own else _copied(tensor))
        for name, tensor in saved.items()
    }


def adapter_config(model: Any) -> bytes:
    config = model.peft_config[_active_adapter(model)].to_dict() | {"inference_mode": True}
    # Sets are sorted, so that the file is the same in every process.
    return json.dumps(config, indent=2, sort_keys=True, default=sorted).encode()


def merged_weights(model: Any) -> dict[str, Weight]:
    """The base model's weights with the active adapters merged, one layer at a time."""
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    if model.peft_config[_active_adapter(model)].is_prompt_learning:
        raise UnsupportedError("a prompt-learning adapter cannot be merged into the weights")
    base = base_model(model)
    layers: dict[str, torch.nn.Module] = {}
    for path, module in bare_modules(base):
        if isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper):
            layers.setdefault(path, module)

    merged = {}
    done = set()
    for name, weight in module_weights(base).items():
        parts = name.split(".")
        parents = (".".join(parts[:depth]) for depth in range(len(parts)))
        path = next((parent for parent in parents if parent in layers), "")
        if not path:
            merged[name] = weight
        elif path not in done:
            done.add(path)
            merged.update(_merged_layer(path, layers[path]))
    return merged


def _merged_layer(path: str, layer: Any) -> dict[str, Weight]:
    inputs = (*layer.parameters(), *layer.buffers())
    merge = partial(_merge_copy, layer, inputs)
    weights = {}
    for key, own in module_weights(_innermost(layer)).items():
        value = Derived(tuple(own.value.shape), own.value.dtype, inputs, partial(_pick, merge, key))
        weights[f"{path}.{key}"] = Weight(f"{path}.{key}", value, own.is_buffer)
    return weights


def _innermost(layer: Any) -> Any:
    if hasattr(layer, "original_module") and layer.original_module is not None:
        return layer.original_module
    return getattr(layer, "token_adapter", layer).get_base_layer()


@torch.no_grad()
def _merge_copy(
    layer: Any, inputs: tuple[torch.Tensor, ...], space: Workspace
) -> dict[str, Weight]:
    copies: dict[int, Any] = {}
    for tensor in inputs:
        copied = space.whole(tensor).detach().clone()
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        copies[id(tensor)] = torch.nn.Parameter(copied, False) if is_parameter else copied
    layer = copy.deepcopy(layer, copies)
    if hasattr(layer, "unload_and_optionally_merge_module"):
        return module_weights(layer.unload_and_optionally_merge_module(True, False, None))
    if not layer.merged:
        layer.merge()
    return module_weights(layer.get_base_layer())


def _pick(merge: Callable[[Workspace], dict[str, Weight]], key: str, space: Workspace) -> Any:
    return space.once(merge)[key].value


def _copied(tensor: torch.Tensor) -> Derived:
    """Marks a tensor that PEFT made for saving, so that nothing is written into it."""
    return Derived(tuple(tensor.shape), tensor.dtype, (tensor,), lambda space: space.whole(tensor))


def _is_peft_model(model: object) -> bool:
    peft = sys.modules.get("peft")
    return peft is not None and isinstance(model, peft.PeftModel)


def _active_adapter(model: Any) -> str:
    active = model.active_adapters() if callable(model.active_adapters) else model.active_adapters
    if len(active) != 1:
        raise InvalidArgumentError(f"exactly one adapter must be active, not {list(active)}")
    return str(active[0])
