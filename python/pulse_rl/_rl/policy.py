"""A causal language model, as it is trained and as it is served."""

from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

import torch
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import cached_file
from transformers.utils import logging as transformers_logging

from pulse_rl._errors import InvalidArgumentError, first_line
from pulse_rl._model.casting import kept_in_f32
from pulse_rl._rl.settings import ModelSettings, SettingError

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

    A policy that is not `trainable` stores the served weights, for an update to be applied to.
    """

    def __init__(
        self, name_or_path: str | Path, settings: ModelSettings, trainable: bool = True
    ) -> None:
        transformers_logging.disable_progress_bar()
        self.device = _choose_device(settings.device)
        self.served_dtype = torch.float32 if settings.weights == "fp32" else torch.bfloat16
        masters = trainable and settings.weights == "master"
        stored_dtype = torch.float32 if masters else self.served_dtype
        working_dtype = _working_dtype(settings, self.device)
        self.stored = _load_model(name_or_path, stored_dtype, self.device)
        self.tokenizer = load_tokenizer(name_or_path)
        if trainable or working_dtype != stored_dtype:
            self.working = _load_model(name_or_path, working_dtype, self.device)
        else:
            self.working = self.stored
        for model in (self.stored, self.working):
            _freeze_all_but_text(model)
        self.trained_weights: int = self.stored.num_parameters(only_trainable=True)
        self.processor_files = _processor_files(name_or_path, self.stored)
        self._kept_in_f32 = kept_in_f32(self.stored, "BF16")
        self.refresh()

    @torch.no_grad()
    def refresh(self) -> None:
        """Brings `working` up to `stored`."""
        self._copy_served(count=False)

    @torch.no_grad()
    def refresh_and_measure(self) -> float:
        """The same, and returns the share of the trained weights that are served unchanged."""
        return 1 - self._copy_served(count=True) / self.trained_weights

    def load_weights(self, folder: Path) -> None:
        """Takes, in place, the weights of a folder that `stored` was saved to."""
        saved = _load_model(folder, self.stored.dtype, torch.device("cpu"))
        self.stored.load_state_dict(saved.state_dict())
        self.refresh()

    def _copy_served(self, count: bool) -> int:
        if self.working is self.stored:
            return 0
        changed = torch.zeros((), dtype=torch.int64, device=self.device)
        for name, target in self.working.named_parameters():
            served = self.stored.get_parameter(name)
            if self._kept_in_f32 is None or not self._kept_in_f32.search(name):
                served = served.to(self.served_dtype)
            if count:
                bits = _SAME_SIZE_INTEGER[served.element_size()]
                changed += torch.count_nonzero(served.view(bits) ^ target.to(served).view(bits))
            target.copy_(served)
        persistent = self.stored.state_dict()
        for name, buffer in self.working.named_buffers():
            if name in persistent:
                buffer.copy_(persistent[name])
        return int(changed)


def _choose_device(name: str) -> torch.device:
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


def _load_model(name_or_path: str | Path, dtype: torch.dtype, device: torch.device) -> Model:
    try:
        model = AutoModelForCausalLM.from_pretrained(name_or_path, dtype=dtype)
    except (OSError, ValueError, SafetensorError) as error:
        raise InvalidArgumentError(
            f"cannot load a causal language model from {name_or_path}: {first_line(error)}"
        ) from error
    # Dropout would make the policy that is trained differ from the one that was sampled.
    return model.to(device).eval()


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
