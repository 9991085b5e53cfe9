"""Replaces the NCCL broadcast of TRL's `AsyncGRPOTrainer`."""

import multiprocessing
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any
from unittest.mock import patch

from pulse_rl._errors import InvalidArgumentError, UnsupportedError
from pulse_rl._publish.publisher import Receipt
from pulse_rl._records import PathLike, Tensor
from pulse_rl._releases import check_release
from pulse_rl.integrations._kit.sender import WeightSender
from pulse_rl.integrations._trainers import MetricsCallback, finish
from pulse_rl.integrations._trl import RELEASES
from pulse_rl.integrations._trl.rollouts import check_server, checked_loop
from pulse_rl.integrations._trl.served_dtype import options_for


class PulseWeightTransfer:
    """To be assigned to `trainer.weight_transfer`. Each server needs a `Follower` of the stream.

    Args:
        stream: A folder, or a bucket such as s3://bucket/prefix.
        trainer: An `AsyncGRPOTrainer`.
        servers: Those to wait for; by default the trainer's `vllm_server_base_url`. Name each one
            that is behind a load balancer, or none.
        wait: Hold the trainer at each sync until the servers serve its version. No rollout is then
            older than TRL counts. False waits only for the first, and overlaps the rest with
            training.
        options: Those of `pulse_rl.Publisher`.

    Attributes:
        receipt: That of the last version published, or None.
    """

    def __init__(
        self,
        stream: PathLike,
        trainer: Any,
        *,
        servers: str | Iterable[str] | None = None,
        wait: bool = True,
        **options: Any,
    ) -> None:
        check_release("trl", RELEASES)
        if not hasattr(trainer, "weight_transfer"):
            raise InvalidArgumentError(
                f"{type(trainer).__name__} has no weight_transfer; give it a PulseCallback instead"
            )
        if getattr(trainer, "_lora_sync", False):
            raise UnsupportedError(
                "TRL sends this adapter to the server by itself, and would never call PULSE; "
                "start vLLM without --enable-lora to send merged weights"
            )
        if "group" in options:
            raise InvalidArgumentError("TRL sends from its main process alone, so give no group")
        servers = trainer.args.vllm_server_base_url if servers is None else servers
        self._trainer = trainer
        self._wait = wait
        self._options = {"merge_adapters": True} | options
        self._new_sender = partial(
            WeightSender,
            stream,
            tokenizer=trainer.processing_class,
            servers=servers if isinstance(servers, str) else list(servers),
            server_timeout=trainer.args.vllm_server_timeout,
        )
        self._sender = self._like_the_model(self._options)
        self._has_waited = False
        self._held_count = ExitStack()
        # The oldest version that a rollout may come from, which TRL's rollout process reads.
        self._oldest = multiprocessing.get_context("spawn").Value("q", 0)
        if (worker := trainer.rollout_worker) is not None:  # Only the main process has one.
            worker._loop_cls = partial(checked_loop, worker._loop_cls, self._oldest)
            MetricsCallback(lambda: self._sender.metrics()).join(trainer.callback_handler)

    @property
    def receipt(self) -> Receipt | None:
        return self._sender.receipt

    def init_weight_transfer(self) -> None:
        client = self._trainer.vllm_client
        client.wait_for_server_ready()
        if self._wait:
            check_server(client.server_url, client.timeout)
        self._sender.close()
        self._sender = self._like_the_model(options_for(client.get_server_info(), self._options))

    def pause(self) -> None:
        """Pauses no server: each follower pauses its own, once it has the version.

        TRL next has its worker count new rollouts as the new version's. They still come from the
        old one, so that is put off until `resume`.
        """
        if (worker := self._trainer.rollout_worker) is not None:
            self._held_count.enter_context(
                patch.object(worker, "update_model_version", lambda _version: None)
            )

    def send_weights(self, iterator: Iterator[tuple[str, Tensor]]) -> None:
        self._held_count.close()
        with _as_the_module_has_them():
            self._sender.publish(iterator, step=self._trainer.state.global_step)

    def resume(self) -> None:
        if self.receipt is not None and (self._wait or not self._has_waited):
            self._has_waited = True
            self._sender.wait()
            self._oldest.value = self.receipt.version
        if (worker := self._trainer.rollout_worker) is not None:
            worker.update_model_version(self._trainer.model_version)

    def destroy(self) -> None:
        finish(self._sender)

    def _like_the_model(self, options: dict[str, Any]) -> WeightSender:
        model = self._trainer.accelerator.unwrap_model(self._trainer.model)
        return self._new_sender(like=model, **options)


def _as_the_module_has_them() -> AbstractContextManager[object]:
    """From 1.21, TRL's iterator converts each parameter to the checkpoint's names and shapes. The
    publisher does that too, and converting twice could transpose a tensor back.
    """
    module = sys.modules.get("trl.trainer.async_grpo_trainer")
    if not hasattr(module, "revert_weight_conversion"):
        return nullcontext()
    return patch.object(module, "revert_weight_conversion", lambda _model, tensors: tensors)
