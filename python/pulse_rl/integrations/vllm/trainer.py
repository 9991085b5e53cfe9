"""The backend "pulse" of vLLM's registry for trainers. Importing this module registers it."""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from vllm.distributed.weight_transfer.base import TrainerInitInfo, TrainerWeightTransferEngine
from vllm.distributed.weight_transfer.factory import WeightTransferTrainerFactory

from pulse_rl._errors import InvalidArgumentError, UnsupportedError
from pulse_rl._publish.publisher import Receipt
from pulse_rl._releases import check_release
from pulse_rl.integrations._kit.options import absolute_stream, refuse_skipping
from pulse_rl.integrations._kit.sender import WeightSender
from pulse_rl.integrations._servers import Client, VllmServer
from pulse_rl.integrations.vllm import BACKEND
from pulse_rl.integrations.vllm._adapter_sync import without_failure

__all__ = ["PulseInitInfo", "PulseTrainerEngine"]

RELEASES = ("0.33", "0.34", "0.35", "0.36")

_POLL_SECONDS = 0.05
_REQUEST_SECONDS = 600.0
_logger = logging.getLogger("pulse_rl")


@dataclass
class PulseInitInfo(TrainerInitInfo):  # type: ignore[misc]
    """For `WeightTransferTrainerFactory.trainer_init`.

    Args:
        stream: A folder, or a bucket such as s3://bucket/prefix.
        servers: The addresses behind the client, at which `prepare` stages each version. By
            default that of an `HTTPVLLMWeightSyncClient`.
        api_key: Their --api-key, if they have one.
        publisher: Options of `WeightSender`, such as "key". With "group", which must be that of
            all the trainer's ranks, they share the work. Otherwise rank 0 publishes alone.
        workers: Options of the servers' plugin, such as "trust" and "mirror". Paths are theirs.
    """

    backend: ClassVar[str] = BACKEND

    stream: str
    servers: Sequence[str] = ()
    api_key: str | None = field(default=None, repr=False)
    publisher: Mapping[str, Any] = field(default_factory=dict)
    workers: Mapping[str, Any] = field(default_factory=dict)


class PulseTrainerEngine(TrainerWeightTransferEngine):  # type: ignore[misc]
    """As with vLLM's own backends, every rank makes each call, and the caller pauses the servers
    around `send_weights` and clears their prefix caches.
    """

    init_info_cls = PulseInitInfo

    def __init__(self, info: PulseInitInfo, client: Any, source: Any) -> None:
        check_release("vllm", RELEASES)
        if source is None or not source.implements_iter_full():
            raise UnsupportedError("PULSE needs a WeightSource that has iter_full")
        refuse_skipping(info.publisher)
        super().__init__(client=client, source=source, is_sender=info.is_sender, rank=info.rank)
        group = info.publisher.get("group")
        self._left_to_others = _names_sent_by_others(info.rank, source.metadata, group)
        stream = absolute_stream(info.stream)
        options: dict[str, Any] = {"dtype": None, **info.publisher}
        self._sender = WeightSender(stream, sends=info.is_sender or group is not None, **options)
        self._plugin_source = {"stream": stream, "accept_new_stream": True, **info.workers}
        urls = [info.servers] if isinstance(info.servers, str) else list(info.servers)
        urls = urls or ([client.base_url] if hasattr(client, "base_url") else [])
        self._clients = [Client(url, _REQUEST_SECONDS, info.api_key) for url in urls]
        self._servers = [VllmServer(each) for each in self._clients]
        self._has_sent = False  # Until then every server is new, and none has work to go on with.
        self._prepared: tuple[Receipt | None, float] | None = None  # With when its sync began.
        self._seconds: dict[str, float] = {}

    @classmethod
    def trainer_init(
        cls, init_info: PulseInitInfo, *, client: Any, source: Any = None
    ) -> "PulseTrainerEngine":
        """The servers hear of the stream at each sync, once it has an id."""
        return cls(init_info, client, source)

    def prepare(self) -> None:
        """Publishes the weights and has the servers download them, while they go on generating.

        Call it before the pause, and the next `send_weights` only writes those weights. A server
        that has restarted or joined since the last sync gets them at once, in a pause of its own.
        """
        began, self._prepared = time.monotonic(), None
        receipt = self._sender.publish(self._tensors())
        if self.is_sender:
            assert receipt is not None
            self._sender.wait()
            # At every sync, since a server may have restarted or joined.
            stream_id = {"stream_id": receipt.info.stream_id}
            self.client.init_weight_transfer_engine(self._plugin_source | stream_id)
            self._stage(receipt)
        self._prepared = receipt, began
        self._seconds = {"held": time.monotonic() - began}

    def send_weights(self) -> None:
        """Returns once every server holds the weights, with the version's number as its label."""
        if self._prepared is None:
            self.prepare()
        assert self._prepared is not None
        (receipt, began), self._prepared = self._prepared, None
        if self.is_sender:
            assert receipt is not None
            start = time.monotonic()
            self.client.start_weight_update()
            self.client.update_weights(_identity(receipt))
            self.client.finish_weight_update(str(receipt.version))
            self._has_sent, end = True, time.monotonic()
            held = self._seconds["held"] + end - start
            self._seconds = {"held": held, "lag": end - began, "load": end - start}

    def metrics(self) -> dict[str, float]:
        """Rank 0's figures of the last sync, for the framework's logger."""
        if not self.is_sender:
            return {}
        seconds = {f"pulse/{name}_seconds": value for name, value in self._seconds.items()}
        return self._sender.metrics() | seconds

    def shutdown(self) -> None:
        self._sender.close()

    def _tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        with torch.no_grad():
            for name, tensor in self.source.iter_full():
                if name not in self._left_to_others:
                    yield name, tensor

    def _stage(self, receipt: Receipt) -> None:
        started = [server.call_ranks("stage", _identity(receipt)) for server in self._servers]
        for client, server, first in zip(self._clients, self._servers, started, strict=True):
            is_new = any(rank["version"] is None for rank in _staged(server, first))
            if is_new and self._has_sent and _can_pause_alone(client, server):
                _catch_up(server, receipt)


def _staged(server: VllmServer, ranks: list[Any]) -> list[Any]:
    """Waits for the ranks whose statuses these are, and returns their last."""
    has_warned = False
    while any(rank["staging"] for rank in without_failure(ranks)):
        outage = next((rank["outage"] for rank in ranks if rank["outage"]), None)
        if outage and not has_warned:
            has_warned = True
            _logger.warning("a server is waiting for the store: %s", outage)
        time.sleep(_POLL_SECONDS)
        ranks = server.call_ranks("status", {})
    return ranks


def _can_pause_alone(client: Client, server: VllmServer) -> bool:
    """Data-parallel replicas must pause together, and a paused server may be asleep."""
    with client.look("/server_info?config_format=json").reading("vllm_config") as config:
        replicas = config["parallel_config"]["data_parallel_size"]
    return replicas == 1 and not server.state().paused


def _catch_up(server: VllmServer, receipt: Receipt) -> None:
    """A new server can download only after its ranks have found their slices, which spoils its
    weights. So it pauses now, and the others need not pause for its download.
    """
    identity = _identity(receipt)
    server.pause("keep")
    without_failure(server.call_ranks("plan", identity))
    _staged(server, server.call_ranks("stage", identity))
    without_failure(server.load_in_place(identity))
    server.set_label(str(receipt.version))
    server.clear_cache()
    server.resume()
    _staged(server, server.call_ranks("stage", identity))  # For `send_weights`, which loads all.


def _identity(receipt: Receipt) -> dict[str, Any]:
    return {"version": receipt.version, "digest": receipt.digest}


def _names_sent_by_others(rank: int, metadata: Sequence[Any], group: Any) -> set[str]:
    """Every owner of a tensor gathers it whole, so they take turns."""
    if group is None:
        if lacking := [each.name for each in metadata if each.owners and 0 not in each.owners]:
            raise InvalidArgumentError(
                f"rank 0 does not own {lacking[0]!r}, so the ranks must publish together; pass "
                "publisher={'group': torch.distributed.group.WORLD}"
            )
        return set()
    owners = [each.owners or range(group.size()) for each in metadata]
    turns = (ranks[index % len(ranks)] for index, ranks in enumerate(owners))
    return {each.name for each, turn in zip(metadata, turns, strict=True) if turn != rank}


WeightTransferTrainerFactory.register_engine(BACKEND, PulseTrainerEngine)
