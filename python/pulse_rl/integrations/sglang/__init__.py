"""An SGLang plugin, through which a follower updates an unmodified server in place.

Calls travel as an action of `/weights_checker`. That route needs the admin key, as every update
does, and reaches the schedulers of all replicas while they generate. `/plugin_weight_update` would
first wait for the running requests to end, and refuses replicas.

Each scheduler answers through `_calls.py`, and writes its weights through `_engine.py`. Every
SGLang process imports this module, so those two are imported only once a call arrives.
"""

import sys
from collections.abc import Callable
from typing import Any

from pulse_rl._releases import check_release
from pulse_rl.integrations.sglang._protocol import ACTION, RELEASES

__all__ = ["register"]

_MODULE = "sglang.srt.managers.scheduler_components.weight_updater"
_CLASS, _METHOD = "SchedulerWeightUpdaterManager", "check_weights"


def register() -> None:
    """The `sglang.srt.plugins` entry point."""
    # A scheduler has imported the module by now, and the other processes should not have to.
    if hasattr(getattr(sys.modules.get(_MODULE), _CLASS, None), _METHOD):
        from sglang.srt.plugins.hook_registry import HookRegistry, HookType

        HookRegistry.register(f"{_MODULE}.{_CLASS}.{_METHOD}", _check_weights, HookType.AROUND)


def _check_weights(plain: Callable[..., Any], manager: Any, *args: Any, **kwargs: Any) -> Any:
    if not args or getattr(args[0], "action", None) != ACTION:
        return plain(manager, *args, **kwargs)
    from sglang.srt.managers.io_struct import CheckWeightsReqOutput

    try:
        check_release("SGLang", RELEASES, found=sys.modules["sglang"].__version__)
        from pulse_rl.integrations.sglang._calls import answer

        return CheckWeightsReqOutput(success=True, message=answer(manager, args[0].names))
    except Exception as error:  # It would otherwise end the server.
        return CheckWeightsReqOutput(success=False, message=f"PULSE's plugin failed: {error!r}")
