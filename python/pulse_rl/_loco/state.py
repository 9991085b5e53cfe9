"""A rank's state as a dictionary, and the checks of one that comes back."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from pulse_rl import _core
from pulse_rl._arrays import wrap
from pulse_rl._arrays.bound import checksums
from pulse_rl._arrays.devices import Gpus
from pulse_rl._errors import CorruptError, InvalidArgumentError, UnsupportedError
from pulse_rl._loco.agreement import differences
from pulse_rl._records import TensorInfo

KIND = "loco"
FORMAT = 1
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


def buffers_of(replica: _core.LocoReplica, infos: Sequence[TensorInfo]) -> dict[str, Tensors]:
    """Views, each with a storage of its own, so that `torch.save` writes no byte twice."""
    arrays = [replica.state(tensor) for tensor in range(len(infos))]
    return {
        buffer: {
            info.name: torch.from_numpy(np.reshape(three[position], info.shape))
            for info, three in zip(infos, arrays, strict=True)
        }
        for position, buffer in enumerate(BUFFERS)
    }


def digest_of(tensors: Mapping[str, object], threads: int) -> str:
    arrays = [wrap(name, tensor) for name, tensor in tensors.items()]
    crcs = checksums(arrays, Gpus(), threads)
    return _core.digest([(array.info, crc) for array, crc in zip(arrays, crcs, strict=True)])


def check_state(
    state: Any, place: str, settings: Mapping[str, Any], own: Tensors, threads: int
) -> None:
    """Raises unless `state` is whole, and was saved by a rank in this `place`."""
    if not isinstance(state, Mapping) or state.get("kind") != KIND:
        raise InvalidArgumentError("this is not what LoCo.state_dict() returns")
    if state.get("format") != FORMAT:
        raise UnsupportedError(
            f"this is a LoCo state of format {state.get('format')!r}, and this build reads "
            f"{FORMAT}; upgrade PULSE"
        )
    for field, kind in _FIELDS.items():
        if not isinstance(state.get(field), kind) or (kind is int and state[field] < 0):
            raise CorruptError(f"the LoCo state has no valid {field!r}")
    if state["place"] != place:
        raise InvalidArgumentError(
            f"the state was saved by {state['place']}, and this is {place}; each rank must save "
            "and load its own, in a run of the same size"
        )
    for buffer in BUFFERS:
        for name, saved, wanted in differences(_shapes(state[buffer]), _shapes(own)):
            raise InvalidArgumentError(
                f"the state is of another model: its {buffer} of {name!r} is {saved}, not {wanted}"
            )
        if digest_of(state[buffer], threads) != state["digests"].get(buffer):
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
