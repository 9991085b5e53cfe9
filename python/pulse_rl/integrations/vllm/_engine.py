"""One rank of vLLM, through its interfaces for reloading weights and for planning a load."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
import vllm
from vllm.distributed import get_pp_group, get_tp_group
from vllm.model_executor.model_loader import reload

from pulse_rl._errors import UnsupportedError
from pulse_rl._releases import check_release
from pulse_rl.integrations._in_place.engine import CheckpointTensor, Plan
from pulse_rl.integrations._servers import EngineError

# Patching goes beyond what vLLM promises of a plan, so it is done only where it has been checked.
RELEASES = ("0.34", "0.35", "0.36")


class VllmEngine:
    """vLLM reloads a model either directly, into the memory that it has, or layer by layer. Only a
    direct reload can be planned, or be started again after a failure.
    """

    def __init__(self, model: Any, vllm_config: Any, device: torch.device) -> None:
        self._model = model
        self._model_config = vllm_config.model_config
        self._has_replicas = vllm_config.parallel_config.data_parallel_size > 1
        self._device = device
        self._in_layerwise_reload = False

    @property
    def model(self) -> Any:
        return self._model

    def begin(self) -> None:
        # It would go on with the layer that was left half loaded, apart from its graphs' memory.
        if self._in_layerwise_reload:
            raise EngineError("a layerwise reload has failed, which vLLM cannot undo; restart it")
        if self._reloads_directly():
            reload.start_reload(self._model)

    def plan(self, tensors: Sequence[CheckpointTensor]) -> Plan:
        check_release("vLLM", RELEASES, found=vllm.__version__)
        from vllm.distributed.weight_transfer.base import ParamMeta

        try:
            reload.check_plannable(self._model)
            plan = reload.plan_loads(self._model, [ParamMeta(*tensor) for tensor in tensors])
        except RuntimeError as error:
            raise UnsupportedError(str(error)) from error
        destinations = {tensor.name: plan.get_dest(tensor.name) for tensor in tensors}
        parameters = self._model.named_parameters(remove_duplicate=False)
        return Plan(
            {name: found for name, found in destinations.items() if found is not None},
            frozenset(name for name, each in parameters if getattr(each, "fill_on_reload", False)),
        )

    def load_whole(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> Collection[str] | None:
        if not self._reloads_directly():
            self._in_layerwise_reload = True
            reload.initialize_layerwise_reload(self._model)
        loaded: Collection[str] | None = self._model.load_weights(tensors)
        return loaded

    def finish(self, written: Collection[str]) -> None:
        if not self._reloads_directly():
            reload.finalize_layerwise_reload(self._model, self._model_config)
            self._in_layerwise_reload = False
            return
        # Releases from 0.35 refuse an update unless they know that each parameter was loaded.
        if mark_loaded := getattr(reload.direct, "mark_loaded", None):
            for name in written:
                mark_loaded(self._model, name)
        reload.finish_reload(self._model, self._model_config, self._device)

    def required_parameters(self) -> Collection[str]:
        names = {name for name, weight in self._model.named_parameters() if weight.numel() > 1}
        # Leaves out what processing has added.
        names &= getattr(self._model, "_ckpt_param_names", names)
        if self._model_config.quantization is None:
            return names
        # A quantised layer has further parameters, which checkpoints may leave out.
        if not self._reloads_directly():
            return ()
        return {name for name in names if name.endswith(("weight", "weight_packed", "scale_inv"))}

    def gather(self, item: Any) -> list[Any]:
        """Over one replica, since replicas do not take their calls in step."""
        items = [item]
        for group in (get_tp_group(), get_pp_group()):
            if group.world_size > 1:
                gathered: list[Any] = [None] * group.world_size
                torch.distributed.all_gather_object(gathered, items, group=group.cpu_group)
                items = [each for part in gathered for each in part]
        return items

    def is_outside_group(self, tensor_name: str) -> bool:
        return self._has_replicas and "experts" in tensor_name

    def _reloads_directly(self) -> bool:
        """The start of a server that will do so leaves this record."""
        return hasattr(self._model, "_ckpt_param_names")
