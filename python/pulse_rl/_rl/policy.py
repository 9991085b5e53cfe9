"""A causal language model, as it is trained and as it is served."""

from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from typing import Any, TypeAlias

import torch
from safetensors import SafetensorError
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import cached_file
from transformers.utils import logging as transformers_logging

import pulse_rl
from pulse_rl._errors import InvalidArgumentError, first_line
from pulse_rl._model.casting import kept_in_f32
from pulse_rl._rl.lora import Adapter, is_adapter_folder
from pulse_rl._rl.settings import LoraSettings, ModelSettings, SettingError
from pulse_rl._rl.shards import Shards, own_part

Model: TypeAlias = Any  # A transformers model.
Tokenizer: TypeAlias = Any

_DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
_SAME_SIZE_INTEGER = {2: torch.int16, 4: torch.int32}
_PROCESSOR_FILES = (
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
)


class Policy:
    """`stored` holds the weights that the optimizer moves, and that are saved and published.
    `working` runs every forward pass, on those weights as a worker would receive them.

    With `lora`, `stored` is frozen, and `working` has the `adapter` merged into it. A policy that
    is not `trainable` stores the served weights, for an update to be applied to.
    """

    def __init__(
        self,
        name_or_path: str | Path,
        settings: ModelSettings,
        trainable: bool = True,
        lora: LoraSettings | None = None,
        shards: Shards | None = None,
    ) -> None:
        transformers_logging.disable_progress_bar()
        self._source, self.shards = name_or_path, shards or Shards()
        self.device = choose_device(settings.device)
        self.served_dtype = torch.float32 if settings.weights == "fp32" else torch.bfloat16
        lora = lora if lora is not None and lora.rank else None
        masters = trainable and settings.weights == "master" and lora is None
        stored_dtype = torch.float32 if masters else self.served_dtype
        working_dtype = _working_dtype(settings, self.device)
        self.stored = _load_model(name_or_path, stored_dtype)
        self.tokenizer = load_tokenizer(name_or_path)
        self._text_weights: int = self.stored.num_parameters(only_trainable=True)
        # By it, ranks and adapters know that they were given the same model.
        self.first_digest = pulse_rl.digest(self.stored) if lora or self.shards.count > 1 else ""
        self.adapter: Adapter | None = None
        if lora is not None:
            self.adapter = Adapter(self.stored, self.first_digest, lora).to(self.device)
        self._place(self.stored)
        if trainable or working_dtype != stored_dtype:
            self.working = self._place(_load_model(name_or_path, working_dtype))
        else:
            self.working = self.stored
        self.trained, self.published = self.stored, self.stored
        if self.adapter is not None:
            self.adapter.attach(self.working)
            self.trained, self.published = self.adapter, self.working
        self.processor_files = _processor_files(name_or_path, self.stored)
        self._served_in_f32 = _loaded_in_f32(self.stored, self.served_dtype)
        self._round_buffers(self.published)
        self.refresh()

    def publisher_options(self) -> dict[str, Any]:
        """With these, a stream of `published` has the dtypes that a worker's model has."""
        casts = self.served_dtype != torch.float32
        return {
            "dtype": "auto" if casts else None,
            "keep_dtype": sorted(self._served_in_f32) if casts else [],
            "side_files": [self.tokenizer, self.processor_files],
        }

    def gradient_pairs(self) -> list[tuple[Tensor, Tensor]]:
        """Each parameter that a backward pass reaches, with the one that the optimizer moves."""
        reached = self.working if self.adapter is None else self.adapter
        return [
            (parameter, self.trained.get_parameter(name))
            for name, parameter in reached.named_parameters()
            if parameter.requires_grad
        ]

    def copy_of_working(self) -> Model:
        copied = _load_model(self._source, self.working.dtype).requires_grad_(False)
        self._place(copied).load_state_dict(self.working.state_dict())
        return copied

    @torch.no_grad()
    def refresh(self) -> None:
        """Brings `working` up to `stored`."""
        self._copy_served(count=False)

    @torch.no_grad()
    def refresh_and_measure(self) -> float:
        """The same, and returns the share of the text model's weights that are served unchanged."""
        return 1 - int(self.shards.sum(self._copy_served(count=True))) / self._text_weights

    def save_weights(self, weights: Mapping[str, Tensor], folder: Path) -> None:
        """`weights` is a whole `state_dict` of `trained`."""
        if self.adapter is None:
            self.stored.save_pretrained(folder, state_dict=dict(weights))
        else:
            self.adapter.save(weights, folder)

    def read_weights(self, folder: Path) -> dict[str, Tensor]:
        """What `save_weights` was given. Raises SettingError if it is of another kind of run."""
        if is_adapter_folder(folder) != (self.adapter is not None):
            holds = "whole weights" if self.adapter is not None else "an adapter"
            raise SettingError("lora.rank", f"must stay as it was, since {folder} holds {holds}")
        if self.adapter is not None:
            return self.adapter.read(folder)
        weights: dict[str, Tensor] = _load_model(folder, self.stored.dtype).state_dict()
        if _shapes(weights) != _shapes(self.stored.state_dict()):
            raise InvalidArgumentError(f"{folder} holds another model than {self._source}")
        return weights

    def _place(self, model: Model) -> Model:
        if self.adapter is not None:
            model.requires_grad_(False)
        self.shards.place(model, self.device)
        return model

    def _round_buffers(self, model: Model) -> None:
        """A publisher casts no buffer, and a worker's model must have the stream's dtypes."""
        saved = model.state_dict().keys()
        for name, buffer in model.named_buffers():
            if name in saved and buffer.dtype == torch.float32 and name not in self._served_in_f32:
                buffer.data = buffer.to(self.served_dtype)

    def _copy_served(self, count: bool) -> Tensor:
        changed = torch.zeros((), dtype=torch.int64, device=self.device)
        if self.working is self.stored:
            return changed
        self.shards.drop_gathered(self.working)
        for name, parameter in self.working.named_parameters():
            served, target = self._served(name), own_part(parameter)
            if count:
                bits = _SAME_SIZE_INTEGER[served.element_size()]
                changed += torch.count_nonzero(served.view(bits) ^ target.to(served).view(bits))
            target.copy_(served)
        persistent = self.stored.state_dict()
        for name, buffer in self.working.named_buffers():
            if name in persistent:
                buffer.copy_(persistent[name])
        return changed

    def _served(self, name: str) -> Tensor:
        weight = own_part(self.stored.get_parameter(name))
        if self.adapter is not None and (factors := self.adapter.factors(name)):
            weight = weight + self.shards.own_rows(factors[0]) @ factors[1]
        return weight if name in self._served_in_f32 else weight.to(self.served_dtype)


def _loaded_in_f32(model: Model, dtype: torch.dtype) -> set[str]:
    """The tensors that stay FP32 if it is loaded in `dtype`. Some are named only in its code."""
    with torch.device("meta"):
        empty = AutoModelForCausalLM.from_config(deepcopy(model.config), dtype=dtype)
    listed = kept_in_f32(model, "BF16")
    return {
        name
        for name, tensor in empty.state_dict().items()
        if tensor.dtype == torch.float32 or (listed is not None and listed.search(name))
    }


def _shapes(tensors: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise SettingError("device", f"{name!r} cannot be used: {first_line(error)}") from None


def _working_dtype(settings: ModelSettings, device: torch.device) -> torch.dtype:
    if settings.compute == "auto":
        return _DTYPES["fp32" if settings.weights == "fp32" or device.type == "cpu" else "bf16"]
    if settings.weights == "fp32" and settings.compute == "bf16":
        raise SettingError("compute", "cannot be bf16 when the weights are fp32; try master")
    return _DTYPES[settings.compute]


def _load_model(name_or_path: str | Path, dtype: torch.dtype) -> Model:
    try:
        model = AutoModelForCausalLM.from_pretrained(name_or_path, dtype=dtype)
    except (OSError, ValueError, SafetensorError) as error:
        raise InvalidArgumentError(
            f"cannot load a causal language model from {name_or_path}: {first_line(error)}"
        ) from error
    _freeze_all_but_text(model)
    # Dropout would make the policy that is trained differ from the one that was sampled.
    return model.eval()


def load_tokenizer(name_or_path: str | Path) -> Tokenizer:
    try:
        tokenizer = AutoTokenizer.from_pretrained(name_or_path)
    except (OSError, ValueError) as error:
        raise InvalidArgumentError(
            f"cannot load a tokenizer from {name_or_path}: {first_line(error)}"
        ) from error
    # A folder with no tokenizer can load as an empty one of the model's class.
    if not tokenizer.encode("1", add_special_tokens=False):
        raise InvalidArgumentError(f"{name_or_path} has no tokenizer")
    return tokenizer


def _freeze_all_but_text(model: Model) -> None:
    """Text gives a vision or audio tower no gradient, which would count as sparsity."""
    if _is_multimodal(model):
        model.requires_grad_(False)
        for part in (
            model.get_decoder(),
            model.get_input_embeddings(),
            model.get_output_embeddings(),
        ):
            part.requires_grad_(True)


def _processor_files(name_or_path: str | Path, model: Model) -> dict[str, bytes]:
    """An engine needs these to load a multimodal model, and nothing else here saves them."""
    files = {}
    for name in _PROCESSOR_FILES if _is_multimodal(model) else ():
        with suppress(OSError):
            if path := cached_file(name_or_path, name):
                files[name] = Path(path).read_bytes()
    return files


def _is_multimodal(model: Model) -> bool:
    return model.config.get_text_config() is not model.config
