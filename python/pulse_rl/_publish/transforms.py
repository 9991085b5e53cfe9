"""Transforms map the trainer's tensors to those that an engine loads."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, TypeAlias

from pulse_rl._errors import InvalidArgumentError
from pulse_rl._records import Tensor, TensorInfo

TransformFunction: TypeAlias = Callable[[str, Tensor], Iterable[tuple[str, Tensor]]]


class Transform(ABC):
    """A transform that also describes itself in config.json. Any function like `__call__` serves
    where that is not needed.
    """

    @abstractmethod
    def __call__(self, name: str, tensor: Tensor) -> Iterable[tuple[str, Tensor]]:
        """The tensors to publish in place of this one, which it must not change."""

    @abstractmethod
    def configure(self, tensors: Sequence[TensorInfo]) -> Mapping[str, Any]:
        """The entries to set in config.json, given every tensor that went in."""


class BlockFp8(Transform):
    """Quantises linear layers to E4M3 with one F32 scale for each block, as DeepSeek-V3 is stored.

    `NAME.weight` becomes FP8, beside `NAME.weight_scale_inv`, which it is multiplied by when it is
    loaded. A linear layer is a two-dimensional `.weight` whose module matches no shell pattern in
    `skip`.
    """

    DEFAULT_SKIP = (
        "*embed*",
        "*lm_head",
        "*wte",
        "*wpe",
        "*.gate",
        "*.router",
        "*shared_expert_gate",
    )

    def __init__(
        self, *, block: tuple[int, int] = (128, 128), skip: Iterable[str] = DEFAULT_SKIP
    ) -> None:
        if len(block) != 2 or min(block) < 1:
            raise InvalidArgumentError(f"a block is two positive sizes, not {block}")
        self._block = block
        self._skip = (skip,) if isinstance(skip, str) else tuple(skip)

    def __call__(self, name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        import torch

        if not isinstance(tensor, torch.Tensor):
            raise InvalidArgumentError(f"BlockFp8 needs PyTorch tensors, and {name!r} is not one")
        wide = tensor.is_floating_point() and tensor.element_size() > 1
        if wide and _is_matrix(name, tensor.shape) and not self._skips(name):
            weight, scales = self._quantise(name, tensor)
            yield name, weight
            yield f"{name}_scale_inv", scales
        else:
            yield name, tensor

    def configure(self, tensors: Sequence[TensorInfo]) -> Mapping[str, Any]:
        skipped = {
            info.name.removesuffix(".weight")
            for info in tensors
            if _is_matrix(info.name, info.shape) and self._skips(info.name)
        }
        # An iterator of parameters leaves out a tied head, which an engine would then quantise.
        if self._skips("lm_head.weight"):
            skipped.add("lm_head")
        return {
            "quantization_config": {
                "quant_method": "fp8",
                "fmt": "e4m3",
                "activation_scheme": "dynamic",
                "weight_block_size": list(self._block),
                "modules_to_not_convert": sorted(skipped),
            }
        }

    def _skips(self, name: str) -> bool:
        module = name.removesuffix(".weight")
        return any(fnmatchcase(module, pattern) for pattern in self._skip)

    def _quantise(self, name: str, tensor: Tensor) -> tuple[Tensor, Tensor]:
        import torch

        (rows, columns), (height, width) = tensor.shape, self._block
        limit = torch.finfo(torch.float8_e4m3fn).max
        weight = tensor.new_empty((rows, columns), dtype=torch.float8_e4m3fn)
        scales = tensor.new_empty((-(-rows // height), -(-columns // width)), dtype=torch.float32)
        # A band of blocks at a time bounds the F32 copy.
        band_rows = max(1, (4 << 20) // (height * max(columns, 1))) * height
        for top in range(0, rows, band_rows):
            band = tensor[top : top + band_rows].float()
            padded = torch.nn.functional.pad(band, (0, -columns % width, 0, -len(band) % height))
            blocks = padded.reshape(len(padded) // height, height, scales.shape[1], width)
            # On a GPU, dividing by a plain number multiplies by its inverse, and rounds otherwise.
            scale = blocks.abs().amax(dim=(1, 3), keepdim=True) / blocks.new_full((), limit)
            scale = torch.where(scale == 0, 1.0, scale)
            scaled = (blocks / scale).clamp(-limit, limit).reshape(padded.shape)
            weight[top : top + band_rows] = scaled[: len(band), :columns].to(weight.dtype)
            scales[top // height : (top + band_rows) // height] = scale[:, 0, :, 0]
        if not torch.isfinite(scales).all():
            raise InvalidArgumentError(f"{name!r} holds a NaN or an infinity, so it has no scale")
        return weight, scales


def _is_matrix(name: str, shape: Sequence[int]) -> bool:
    return name.endswith(".weight") and len(shape) == 2
