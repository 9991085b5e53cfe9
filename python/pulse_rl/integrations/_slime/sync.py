"""One weight sync, on every rank of the trainer."""

import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import ray
import torch
import torch.distributed as dist

from pulse_rl._errors import InvalidArgumentError, UnsupportedError
from pulse_rl._model.side_files import Files
from pulse_rl._records import VersionInfo
from pulse_rl.integrations._kit.host_folder import (
    checkpoint_in,
    last_look,
    poll_pauses,
    request_for,
)
from pulse_rl.integrations._kit.options import absolute_stream, refuse_skipping
from pulse_rl.integrations._kit.sender import WeightSender
from pulse_rl.integrations._servers import EngineError
from pulse_rl.integrations._slime.engine_hook import PENDING, route_body

Pairs = Iterator[tuple[str, torch.Tensor]]
# Runs the framework's gathers, and returns what its argument makes of this rank's tensors.
Export = Callable[[Callable[[Pairs], Any]], Any]

# The group's own timeout, of 30 minutes, would end the run in an outage or a slow first upload.
_RANK_0_TIMEOUT = timedelta(days=20)


def replace_updater(actor_module: Any, updater: type) -> None:
    """The actor looks this name up after the hook has run. Neither framework has a registry."""
    if not hasattr(actor_module, "UpdateWeightFromDistributed"):
        raise UnsupportedError(f"{actor_module.__name__} differs from that of its release")
    actor_module.UpdateWeightFromDistributed = updater


def call_engines(engines: Sequence[Any], method: str, *args: Any, **kwargs: Any) -> None:
    for reply in ray.get([getattr(engine, method).remote(*args, **kwargs) for engine in engines]):
        if isinstance(reply, Mapping) and reply.get("success") is False:
            raise EngineError(f"an engine failed in {method}: {reply}")


def wait_for_rank_0(group: Any) -> None:
    """On a gloo group of all the ranks. It raises at once if rank 0 dies."""
    signal = torch.zeros(1, device="cpu")
    if dist.get_rank() == 0:
        works = [dist.isend(signal, rank, group) for rank in range(1, dist.get_world_size())]
    else:
        works = [dist.irecv(signal, 0, group)]
    for work in works:
        assert work is not None  # Only a rank outside the group gets none.
        work.wait(_RANK_0_TIMEOUT)


class WeightSync:
    """Reads `args.pulse`: "stream", "folder", "trust", "seed", and any options of `WeightSender`.

    With a folder, the engines pull into it and reload. Without one they must be external, and
    each has a follower.
    """

    def __init__(self, args: Any, group: Callable[[], Any], side_files: Files) -> None:
        options = getattr(args, "pulse", None)
        if not isinstance(options, Mapping) or "stream" not in options:
            raise InvalidArgumentError("set pulse.stream in the file of --custom-config-path")
        options = dict(options)
        self._stream = absolute_stream(options.pop("stream"))
        self._folder = options.pop("folder", None)
        self._reader = {name: options.pop(name) for name in ("trust", "seed") if name in options}
        refuse_skipping(options)
        options["side_files"] = [side_files, options.get("side_files", ())]
        servers = self._followed_engines(args)
        options.setdefault("dtype", None)
        self._make_sender = partial(WeightSender, self._stream, servers=servers, **options)
        self._sender = self._make_sender()  # Only to refuse wrong options at the start.
        self._group = group  # It is made anew whenever the trainer wakes from offloading.
        self._has_stages = args.pipeline_model_parallel_size > 1
        self._sent_by_others: set[str] | None = None
        self.version = 0
        self.metrics: dict[str, float] = {}

    def run(self, export: Export, engines: Sequence[Any], reload: Callable[[str], None]) -> None:
        """Returns once the engines serve `version`. `reload` has them pause and read a folder."""
        began = time.monotonic()
        if self._sent_by_others is None:
            self._sender = self._make_sender(group=self._group())
            self._sent_by_others = self._names_on_earlier_ranks(export)
        skipped = self._sent_by_others
        receipt = export(
            lambda pairs: self._sender.publish(p for p in pairs if p[0] not in skipped)
        )
        self.version = receipt.version
        shared: list[Any] = [{}]
        try:
            if dist.get_rank() == 0:
                self._sender.wait()
                paused = self._deliver(receipt.info, engines, reload) if self._folder else {}
                seconds = time.monotonic() - began
                times = {"pulse/held_seconds": seconds, "pulse/lag_seconds": seconds}
                shared = [self._sender.metrics() | times | paused]
        finally:
            wait_for_rank_0(self._group())
            # The rank that logs is in the last pipeline stage.
            dist.broadcast_object_list(shared, src=0, group=self._group())
        self.metrics = shared[0]

    def pop_metrics(self) -> dict[str, float]:
        metrics, self.metrics = self.metrics, {}
        return metrics

    def _followed_engines(self, args: Any) -> list[str]:
        if self._folder is not None:
            if not Path(self._folder).is_absolute():
                raise InvalidArgumentError("pulse.folder must be an absolute path")
            return []
        if not (args.rollout_external and args.rollout_external_engine_addrs):
            raise InvalidArgumentError(
                "set pulse.folder, where each host of the engines keeps the weights; or run "
                "`pulse-rl follow` beside each of --rollout-external-engine-addrs"
            )
        for name in self._reader:
            raise InvalidArgumentError(f"pulse.{name} needs pulse.folder; give a follower --{name}")
        addresses = args.rollout_external_engine_addrs
        return [each if "://" in each else f"http://{each}" for each in addresses]

    def _names_on_earlier_ranks(self, export: Export) -> set[str]:
        """Two pipeline stages may both hold the embedding, which a version can have only once."""
        if not self._has_stages:
            return set()
        by_rank: list[Any] = [None] * dist.get_world_size()
        mine = export(lambda pairs: [name for name, _ in pairs])
        dist.all_gather_object(by_rank, mine, group=self._group())
        return {name for names in by_rank[: dist.get_rank()] for name in names}

    def _deliver(
        self, info: VersionInfo, engines: Sequence[Any], reload: Callable[[str], None]
    ) -> dict[str, float]:
        request = request_for(self._stream, info, self._folder, self._reader)
        try:
            _pull(engines, route_body(request))
            _pull(engines, route_body(last_look(request)))
        except Exception as error:
            raise EngineError(
                f"an engine could not pull version {info.version}; was it started with PULSE's "
                f"--custom-pull-weights-pre-read-hook? {_with_reply(error)}"
            ) from error
        began = time.monotonic()
        reload(str(checkpoint_in(self._folder)))
        return {"pulse/pause_seconds": time.monotonic() - began}


def _pull(engines: Sequence[Any], body: Mapping[str, Any]) -> None:
    """Returns once every engine says that it has the version. They go on generating meanwhile."""
    for pause in poll_pauses():
        calls = [(each, each._make_request.remote("pull_weights", body)) for each in engines]
        if not (engines := [engine for engine, call in calls if _is_pending(call)]):
            return
        time.sleep(pause)


def _is_pending(call: Any) -> bool:
    try:
        ray.get([call])
    except Exception as error:
        if PENDING in _with_reply(error):
            return True
        raise
    return False


def _with_reply(error: Exception) -> str:
    """The engine's actor puts the route's reply in a note of its exception."""
    return "".join(traceback.format_exception_only(error))
