"""Adapters for trainers and inference engines, and the kit that trainers' adapters are built on.

Those that need a framework are in modules of its name, such as `transformers`, `trl` and `vllm`.
The kit is in `_kit`. `Follower` needs no framework. It prepares each version by one of the
`_deliveries`, and has a `_managed_server` switch to it through the routes in `_servers`.
`_status_file` reports how that goes.
"""

import importlib
from typing import TYPE_CHECKING

from pulse_rl._releases import check_release
from pulse_rl.integrations._follower import Follower
from pulse_rl.integrations._kit.serving import wait_until_served
from pulse_rl.integrations._servers import EngineError

if TYPE_CHECKING:
    from pulse_rl.integrations._kit.receiver import WeightReceiver
    from pulse_rl.integrations._kit.sender import WeightSender
else:
    # These import NumPy, which would double the memory of a follower and of a host's service.
    _IMPORTED_ON_USE = {"WeightReceiver": "_kit.receiver", "WeightSender": "_kit.sender"}

    def __getattr__(name: str) -> object:
        if name not in _IMPORTED_ON_USE:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_IMPORTED_ON_USE[name]}"), name)


__all__ = [
    "EngineError",
    "Follower",
    "WeightReceiver",
    "WeightSender",
    "check_release",
    "wait_until_served",
]

EngineError.__module__ = __name__
