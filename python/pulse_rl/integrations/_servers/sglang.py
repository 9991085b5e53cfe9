"""SGLang's routes."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from pulse_rl._errors import DeniedError, InvalidArgumentError, UnsupportedError
from pulse_rl._releases import check_release
from pulse_rl.integrations._servers import sglang_plugin
from pulse_rl.integrations._servers.adapter import Adapter
from pulse_rl.integrations._servers.client import Client
from pulse_rl.integrations._servers.server import InFlight, ServerState, refuse_shared_caches
from pulse_rl.integrations._servers.sglang_sample import WeightSample
from pulse_rl.integrations.sglang import _protocol

_Result = TypeVar("_Result")

_PAUSE_MODES = {"keep": "retract", "keep-kv": "in_place", "abort": "abort"}
_ABORT_SECONDS = 30
_IGNORED_ADAPTER_SETTINGS = (
    *("use_rslora", "rank_pattern", "alpha_pattern", "alora_invocation_tokens"),
    *("layer_replication", "use_bdlora", "use_qalora"),
)
# SGLang has no route that reports released memory. Its checkpoint status does so in passing.
_RELEASED = "Memory is already released"
_CANNOT_RELEASE = "requires --enable-memory-saver"


class SglangServer:
    """Releasing and resuming its memory discards the weights, and leaves no other trace. So if the
    server is able to release, each `state` has it hash a few weights, for comparison with their
    hash after the last load.
    """

    def __init__(self, client: Client) -> None:
        self._client = client
        self._pause_mode: str | None = None
        self._can_release = False  # At the last `state`.
        self._adapter: tuple[str, str] | None = None  # The name and folder that it was last given.
        self._sample: WeightSample | None = None
        self._loaded_checksum: str | None = None

    def state(self) -> ServerState:
        info = self._client.look("/model_info")
        ready = self._client.look("/ready")
        if ready.status not in (200, 503):
            raise ready.error()
        paused = ready.status != 200
        self._can_release, released = self._memory_state()
        checksum = self._loaded_checksum
        # Released memory cannot be read, and whoever paused the server may be about to release it.
        if self._sample is not None and self._can_release and not (paused or released):
            checksum = self._sample.checksum()
        return ServerState(
            label=info.get("weight_version", str),
            paused=paused,
            asleep=released,
            weights_marker=(info.get("model_path", str), checksum, self._adapter_folder()),
        )

    def pause(self, in_flight: InFlight) -> None:
        if in_flight not in _PAUSE_MODES:
            raise InvalidArgumentError("SGLang can keep or abort requests in flight, but not wait")
        self._pause_mode = _PAUSE_MODES[in_flight]
        self._client.post("/pause_generation", {"mode": self._pause_mode}).require("status", "ok")

    def resume(self) -> None:
        # Emptying the device's allocator takes time, and a flush has done it already.
        body = {"torch_empty_cache": False}
        self._client.post("/continue_generation", body).require("status", "ok")

    def set_label(self, label: str) -> None:
        body = {"new_version": label, "abort_all_requests": False}
        self._client.post("/update_weight_version", body).require("success", True)

    def clear_cache(self) -> None:
        # Aborted requests may still be leaving the scheduler. With any timeout, SGLang would also
        # wait for retracted requests, which stay until it resumes.
        seconds = _ABORT_SECONDS if self._pause_mode == "abort" else 0
        reply = self._client.post(f"/flush_cache?timeout={seconds}")
        if reply.status != 200 or not reply.text.startswith("Cache flushed"):
            raise reply.error()

    def check_shares_no_cache(self) -> None:
        # SGLang flushes only when no request is running, and the keys of its radix cache have
        # nothing of the weights in them. Only a flush drops the encoders' outputs, too.
        with self._client.look("/server_info").reading() as settings:
            remedies = {
                "with --disable-radix-cache": not settings["disable_radix_cache"],
                "without --enable-streaming-session": settings["enable_streaming_session"],
            }
        with self._client.look("/model_info").reading() as model:
            remedies["with --language-model-only"] = (
                model["has_image_understanding"] or model["has_audio_understanding"]
            )
        refuse_shared_caches(self._client.url, remedies)

    def base_model(self) -> str:
        # /model_info has the folder of the last reload.
        return self._client.look("/server_info").get("model_path", str)

    def check_config(self, config: Mapping[str, Any]) -> None:
        # SGLang skips tensors whose names it does not know, and reports success.
        served = self._client.look("/model_info").get("model_type", object)
        offered = config.get("model_type")
        if served and offered and served != offered:
            raise InvalidArgumentError(
                f"the stream holds a {offered!r} model, but {self._client.url} serves {served!r}"
            )

    def reload(self, folder: str) -> None:
        # "auto", because the default is the format that it started with, which may be "dummy".
        body = {"model_path": folder, "load_format": "auto", "flush_cache": False}
        route = "/update_weights_from_disk"
        self._load(lambda: self._client.post(route, body).require("success", True))

    def check_adapter(self, adapter: Adapter) -> None:
        url = self._client.url
        if not self._client.look("/server_info").get("enable_lora", object):
            raise InvalidArgumentError(
                f"{url} takes no adapters; start it with --enable-lora, --max-lora-rank and "
                "--lora-target-modules"
            )
        adapter.check_unset("SGLang", _IGNORED_ADAPTER_SETTINGS)

    def load_adapter(self, name: str, folder: str) -> None:
        """Only after a pause with "abort": an unload waits for every request of the adapter."""
        # It is tried even if the name is not listed, since that also ends a load that failed.
        unloaded = self._client.post("/unload_lora_adapter", {"lora_name": name})
        if not (unloaded.status == 400 and "does not exist" in unloaded.text):
            unloaded.require("success", True)
        body = {"lora_name": name, "lora_path": folder}
        self._client.post("/load_lora_adapter", body).require("success", True)
        self._adapter = name, folder

    def check_plugin_release(self) -> None:
        found = self._client.look("/server_info").get("version", str)
        check_release("SGLang", _protocol.RELEASES, found=found)

    def call_ranks(self, method: str, request: Mapping[str, Any]) -> list[Any]:
        return sglang_plugin.call_ranks(self._client, method, request)

    def load_in_place(self, request: Mapping[str, Any]) -> list[Any]:
        return self._load(lambda: sglang_plugin.load_in_place(self._client, request))

    def _memory_state(self) -> tuple[bool, bool]:
        """Whether it is able to release its memory, and whether it has."""
        try:
            status = self._client.look("/checkpoint/status", admin=True)
        except DeniedError:  # A release that lacks the route says so only to the API key.
            status = self._client.look("/checkpoint/status")
        if status.status != 404:
            return _CANNOT_RELEASE not in status.text, _RELEASED in status.text
        if self._client.look("/server_info").get("enable_memory_saver", bool):
            raise UnsupportedError(
                f"this release of SGLang does not show when {self._client.url} has discarded its "
                "weights; start it without --enable-memory-saver, or use SGLang 1.0.1"
            )
        return False, False

    def _load(self, load: Callable[[], _Result]) -> _Result:
        if not self._can_release:
            self._loaded_checksum = None
            return load()
        sample = self._sample = self._sample or WeightSample(self._client)
        result = load()
        self._loaded_checksum = sample.checksum()
        return result

    def _adapter_folder(self) -> str | None:
        if self._adapter is None:
            return None
        name, folder = self._adapter
        # One that is not listed was evicted or unloaded, and SGLang reads it again when it is used.
        return self._client.model_folder(name) or folder
