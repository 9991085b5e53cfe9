"""A rank's state as a dictionary, and the checks of one that comes back."""

import hashlib
import json
import logging
from collections.abc import Mapping
from typing import Any

import torch

from pulse_rl import _core
from pulse_rl._arrays import wrap
from pulse_rl._arrays.bound import checksums
from pulse_rl._arrays.devices import Gpus
from pulse_rl._errors import CorruptError, InvalidArgumentError, UnsupportedError
from pulse_rl._loco.agreement import differences

KIND = "loco"
GROUP_FORMAT = 1
SITE_FORMAT = 2  # It adds the field "site".
BUFFERS = ("theta", "momentum", "error")
_FIELDS = {
    "place": str,
    "settings": Mapping,
    "rounds": int,
    "local_steps": int,
    "weights": Mapping,
    "digests": Mapping,
    **dict.fromkeys(BUFFERS, Mapping),
}

Tensors = Mapping[str, torch.Tensor]


def digest_of(tensors: Mapping[str, object], gpus: Gpus, threads: int) -> str:
    arrays = [wrap(name, tensor) for name, tensor in tensors.items()]
    crcs = checksums(arrays, gpus, threads)
    return _core.digest([(array.info, crc) for array, crc in zip(arrays, crcs, strict=True)])


def fingerprint(values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:16]


def check_fields(state: Any) -> None:
    if not isinstance(state, Mapping) or state.get("kind") != KIND:
        raise InvalidArgumentError("this is not what LoCo.state_dict() returns")
    if state.get("format") not in (GROUP_FORMAT, SITE_FORMAT):
        raise UnsupportedError(
            f"this is a LoCo state of format {state.get('format')!r}, and this build reads up to "
            f"{SITE_FORMAT}; upgrade PULSE"
        )
    for field, kind in _FIELDS.items():
        if not isinstance(state.get(field), kind) or (kind is int and state[field] < 0):
            raise CorruptError(f"the LoCo state has no valid {field!r}")


def check_place(state: Mapping[str, Any], place: str) -> None:
    if state["place"] != place:
        raise InvalidArgumentError(
            f"the state was saved by {state['place']}, and this is {place}; each rank must save "
            "and load its own, in a run of the same size"
        )


def check_buffers(
    state: Mapping[str, Any], settings: Mapping[str, Any], own: Tensors, gpus: Gpus, threads: int
) -> None:
    """Raises unless they are whole, and have the shapes of `own`."""
    for buffer in BUFFERS:
        for name, saved, wanted in differences(_shapes(state[buffer]), _shapes(own)):
            raise InvalidArgumentError(
                f"the state is of another model: its {buffer} of {name!r} is {saved}, not {wanted}"
            )
        if digest_of(state[buffer], gpus, threads) != state["digests"].get(buffer):
            raise CorruptError(
                f"the state's {buffer} fails its digest: the file is damaged, or a round ran "
                "between state_dict() and saving it"
            )
    for name, saved, wanted in differences(state["settings"], settings):
        logging.getLogger("pulse_rl").warning(
            "LoCo's state was saved with %s=%s, and goes on with %s", name, saved, wanted
        )


def _shapes(tensors: Mapping[str, Any]) -> dict[str, str]:
    return {
        name: f"{value.dtype}{list(value.shape)}"
        if isinstance(value, torch.Tensor)
        else type(value).__name__
        for name, value in tensors.items()
    }
