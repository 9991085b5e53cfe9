"""Refuses a folder whose tensors are not an unmodified server's, which would load it anyway."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pulse_rl._errors import InvalidArgumentError
from pulse_rl.integrations._model_folder import Shapes, read_json, read_shapes
from pulse_rl.integrations._optional_tensors import is_optional

# Releases of Transformers save one model with different wrappers, and engines take any of them.
_WRAPPERS = re.compile(r"^(?:(?:model|language_model|transformer)\.)+")
_EXPERTS = re.compile(r"(.+?\.experts)\.(\d+\.)?")


@dataclass(frozen=True)
class ServedTensors:
    """No route lists them under a checkpoint's names, so they are taken from a checkpoint."""

    origin: str  # Which checkpoint, for a message.
    shapes: Shapes
    config: Mapping[str, Any]

    @classmethod
    def read(cls, folder: Path, origin: str) -> "ServedTensors":
        if not (shapes := read_shapes(folder)):
            raise FileNotFoundError(f"{folder} has no safetensors files")
        return cls(origin, shapes, read_json(folder / "config.json"))

    def refuse_others(self, offered: Shapes) -> None:
        by_layer = _numbers_experts(self.shapes) != _numbers_experts(offered)
        ours, theirs = (self._comparable(each, by_layer) for each in (self.shapes, offered))
        both = ours.keys() & theirs.keys()
        differences = {
            "lacks {} of them": [ours[key][0] for key in ours.keys() - both],
            "has {} more": [theirs[key][0] for key in theirs.keys() - both],
            "has {} in another shape": [
                theirs[key][0] for key in both if ours[key][1] != theirs[key][1]
            ],
        }
        found = [
            f"{phrase.format(len(names))}, such as {min(names)}"
            for phrase, names in differences.items()
            if names
        ]
        if found:
            raise InvalidArgumentError(
                f"the server has the tensors of {self.origin}, but the stream "
                f"{', and '.join(found)}; start the server on a version of the stream, which "
                "`pulse pull` gives"
            )

    def _comparable(self, shapes: Shapes, by_layer: bool) -> dict[str, tuple[str, object]]:
        """Each name and shape, under a key that does not depend on how the model was saved. With
        `by_layer`, all the experts of a layer count as one tensor of any shape.
        """
        found: dict[str, tuple[str, object]] = {}
        for name, shape in shapes.items():
            if not is_optional(name, self.config):
                key = _WRAPPERS.sub("", name)
                experts = _EXPERTS.match(key) if by_layer else None
                # A scale is saved both as a scalar and as a vector of one.
                sizes = [size for size in shape if size != 1]
                found[experts[1] if experts else key] = name, None if experts else sizes
        return found


def _numbers_experts(shapes: Shapes) -> bool:
    """The other way is to stack a layer's experts in one tensor."""
    return any(match[2] for match in map(_EXPERTS.match, shapes) if match)
