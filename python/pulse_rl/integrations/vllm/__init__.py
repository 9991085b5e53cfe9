"""A vLLM plugin, which adds the weight-transfer backend "pulse".

Each vLLM worker gets a `PulseEngine` (`_transfer.py`), which passes calls to a `RankUpdater`. That
reaches the model through a `VllmEngine` (`_engine.py`). Every vLLM process imports this module, so
those are imported only once the backend is used. A trainer imports its own side, `trainer.py`.
"""

import json
from typing import Any

__all__ = ["register"]

BACKEND = "pulse"
DRAWS_ARGUMENT = "pulse_draws"  # In the `vllm_xargs` of a request, for `draws.py`.


def register() -> None:
    """The `vllm.general_plugins` entry point. vLLM may call it more than once."""
    try:
        from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
        from vllm.v1.worker.worker_base import WorkerBase
    except ImportError:
        return  # A release that has no weight transfer must still start.
    if hasattr(WorkerBase, "pulse_call"):
        return
    WeightTransferEngineFactory.register_engine(BACKEND, f"{__name__}._transfer", "PulseEngine")
    # vLLM's own calls neither stage outside a pause nor return anything, and a server has room for
    # only one --worker-extension-cls, which is the user's.
    WorkerBase.pulse_call = pulse_call
    WorkerBase.pulse_stage = pulse_stage
    WorkerBase.pulse_status = pulse_status


def pulse_stage(worker: Any, version: int | str) -> dict[str, Any]:
    """For `collective_rpc`: starts to stage `version` in the background, and returns the status."""
    return pulse_call(worker, "stage", json.dumps({"version": int(version)}))


def pulse_status(worker: Any) -> dict[str, Any]:
    """For `collective_rpc`: what this rank holds, what it has staged, and its last failure."""
    return pulse_call(worker, "status")


def pulse_call(worker: Any, call: str, request: str = "{}") -> dict[str, Any]:
    """For a follower's `collective_rpc`: one call of `RankUpdater`, with its request as JSON."""
    if call == "pull":  # Of an adapter, which vLLM then loads from a folder by itself.
        from pulse_rl.integrations.vllm._adapter_sync import pull_status

        return pull_status(json.loads(request))
    config = worker.vllm_config.weight_transfer_config
    if config is not None and config.backend == BACKEND:
        return dict(worker.weight_transfer_engine.call(call, json.loads(request)))
    advice = f"start vLLM with --weight-transfer-config '{json.dumps({'backend': BACKEND})}'"
    return {"error": {"code": "invalid_argument", "message": f"{advice}, or reload from a folder"}}
