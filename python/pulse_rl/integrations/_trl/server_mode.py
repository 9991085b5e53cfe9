"""Replaces the NCCL sync of TRL's `GRPOTrainer` in server mode."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any, TypeVar, cast
from unittest.mock import patch

from accelerate.utils import gather_object
from transformers import TrainerCallback

from pulse_rl._errors import InvalidArgumentError
from pulse_rl._model.classes import is_peft_model
from pulse_rl._model.configs import transformers_files
from pulse_rl._records import PathLike
from pulse_rl._releases import check_release
from pulse_rl.integrations._kit.sender import WeightSender
from pulse_rl.integrations._trainers import MetricsCallback, final_step, finish
from pulse_rl.integrations._trl import RELEASES
from pulse_rl.integrations._trl.rollout_func import CheckedRolloutFunc
from pulse_rl.integrations._trl.rollouts import check_client, check_server
from pulse_rl.integrations._trl.served_dtype import options_for

_Trainer = TypeVar("_Trainer")

_NEEDS_SERVER_MODE = (
    'with_pulse needs a trainer with use_vllm=True and vllm_mode="server"; give an '
    "AsyncGRPOTrainer a PulseWeightTransfer, and any other a PulseCallback"
)


def with_pulse(
    trainer_class: type[_Trainer],
    stream: PathLike,
    *,
    servers: str | Iterable[str] | None = None,
    **options: Any,
) -> type[_Trainer]:
    """A subclass of `GRPOTrainer`, or of a class derived from it, that syncs through a stream.

    It takes a class because TRL's constructor already sets up NCCL. Each server needs a `Follower`
    of the stream. A sync returns once they serve it, and a rollout from older weights is asked for
    again, if need be by calling `rollout_func` again. A LoRA adapter is merged. The final weights
    are published too.

    Args:
        trainer_class: To be made with `use_vllm=True` and `vllm_mode="server"`.
        stream: A folder, or a bucket such as s3://bucket/prefix.
        servers: Those to wait for; by default the one in the trainer's configuration. Name each one
            that is behind a load balancer.
        options: Those of `pulse_rl.Publisher`.
    """
    check_release("trl", RELEASES)
    if not isinstance(trainer_class, type):
        raise InvalidArgumentError("with_pulse takes the trainer's class, before a trainer is made")
    if refused := options.keys() & {"group", "merge_adapters"}:
        raise InvalidArgumentError(
            f"TRL gathers and merges the weights, so give no {refused.pop()}"
        )
    urls = None if servers is None else [servers] if isinstance(servers, str) else list(servers)
    WeightSender(stream, servers=urls or (), **options)  # Refuses bad options at once.

    @wraps(trainer_class.__init__)
    def construct(trainer: Any, *arguments: Any, **keywords: Any) -> None:
        with _without_nccl():
            trainer_class.__init__(trainer, *arguments, **keywords)
        if not hasattr(trainer, "vllm_generation"):
            raise InvalidArgumentError(_NEEDS_SERVER_MODE)
        trainer.add_callback(_ServerSync(trainer, stream, urls, options))

    subclass = type(trainer_class.__name__, (trainer_class,), {"__init__": construct})
    return cast(type[_Trainer], subclass)


class _ServerSync(TrainerCallback):  # type: ignore[misc]
    def __init__(
        self, trainer: Any, stream: PathLike, servers: list[str] | None, given: dict[str, Any]
    ) -> None:
        self._trainer = trainer
        generation = trainer.vllm_generation
        generation.sync_weights = self._sync
        timeout = given.get("server_timeout", generation.server_timeout)
        is_main = trainer.accelerator.is_main_process
        if servers is None:  # Only the main process has a client.
            servers = gather_object([generation.vllm_client.base_url if is_main else None])[:1]
        self._checked = partial(
            CheckedRolloutFunc,
            version=self._version,
            servers=servers,
            timeout=timeout,
            api_key=given.get("api_key"),
        )
        if not is_main:
            self._sender = WeightSender(stream, sends=False)
            return
        client = generation.vllm_client
        model = generation.model
        model = model.get_base_model() if is_peft_model(model) else model
        dequantised = getattr(model, "is_loaded_in_4bit", False)
        files = transformers_files(model, untie=False, dequantised=dequantised)
        check_server(client.base_url, generation.server_timeout)
        options = options_for(client.get_server_info(), given)
        options["side_files"] = [files, options.get("side_files", ())]
        # Not like=model: under FSDP1 and ZeRO-3, one rank alone cannot list the model's tensors.
        defaults = {
            "like": model.config,
            "tokenizer": trainer.processing_class,
            "servers": servers,
            "server_timeout": timeout,
        }
        self._sender = WeightSender(stream, **defaults | options)
        check_client(client, self._version, generation.server_timeout)
        MetricsCallback(self._sender.metrics).join(trainer.callback_handler)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._forget_step()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._forget_step()
        weights = self._trainer.vllm_generation._iter_named_params()
        finish(self._sender, weights, final_step(args, state))

    def _sync(self) -> None:
        # Here, just before TRL calls it, since it may be assigned after the trainer is made.
        function = getattr(self._trainer, "rollout_func", None)
        if function is not None and not isinstance(function, CheckedRolloutFunc):
            self._trainer.rollout_func = self._checked(function)
        weights = self._trainer.vllm_generation._iter_named_params()
        self._sender.publish(weights, step=self._trainer.state.global_step)
        self._sender.wait()

    def _version(self) -> int | None:
        receipt = self._sender.receipt
        return None if receipt is None else receipt.version

    def _forget_step(self) -> None:
        """TRL syncs only at a step other than that of its last sync. But a second `train`, a resume
        or a return to the best model can give one step other weights.
        """
        self._trainer._last_loaded_step = -1


@contextmanager
def _without_nccl() -> Iterator[None]:
    """While TRL's constructor runs, it neither joins the server's NCCL group nor asks for one."""
    from trl.generation import vllm_client, vllm_generation

    connect = vllm_generation.VLLMGeneration._init_vllm

    def connect_to_server(generation: Any) -> None:
        if generation.mode != "server":
            raise InvalidArgumentError(_NEEDS_SERVER_MODE)
        connect(generation)

    def skip(*_arguments: Any, **_keywords: Any) -> bool:
        return False

    # The last two are new in 1.21. An adapter sync would need a folder that the server shares.
    with (
        patch.object(vllm_generation.VLLMGeneration, "_init_vllm", connect_to_server),
        patch.object(vllm_client.VLLMClient, "init_communicator", skip),
        patch.object(vllm_client.VLLMClient, "_check_weight_transfer", skip, create=True),
        patch.object(vllm_generation, "select_adapter_sync", skip, create=True),
    ):
        yield
