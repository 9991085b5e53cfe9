"""What a follower needs of an inference server."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeAlias

from pulse_rl._errors import InvalidArgumentError
from pulse_rl.integrations._servers.adapter import Adapter

InFlight: TypeAlias = Literal["keep", "keep-kv", "wait", "abort"]


@dataclass(frozen=True)
class ServerState:
    label: str  # The weight version that it stamps on its replies.
    paused: bool
    # Its weights may have no memory behind them, so a load could crash it. None if it does not say.
    asleep: bool | None
    weights_marker: object  # Changes when the weights may have, though the label did not.
    sleeps: float = 0  # How often it has been told to sleep.


class Server(Protocol):
    """Each call returns once the server has confirmed it, or raises EngineError."""

    def state(self) -> ServerState: ...

    def pause(self, in_flight: InFlight) -> None: ...

    def resume(self) -> None: ...

    def set_label(self, label: str) -> None: ...

    def clear_cache(self) -> None:
        """Cannot follow a pause with "keep-kv"."""

    def check_shares_no_cache(self) -> None:
        """Refuses a server in which a request may use what was computed for an earlier one."""

    def base_model(self) -> str:
        """The folder, or the name on the Hugging Face hub, that it was started on."""

    def check_config(self, config: Mapping[str, Any]) -> None:
        """Refuses the config.json of a model that the server would load wrongly."""

    def reload(self, folder: str) -> None: ...

    def check_adapter(self, adapter: Adapter) -> None:
        """Refuses an adapter that the server cannot take, or would load wrongly."""

    def load_adapter(self, name: str, folder: str) -> None:
        """Replaces any adapter of that name. The server may read the folder again at any time."""

    def check_plugin_release(self) -> None:
        """Raises UnsupportedError if PULSE's plugin cannot run in this release of the engine."""

    def call_ranks(self, method: str, request: Mapping[str, Any]) -> list[Any]:
        """Has PULSE's plugin "stage", "plan" or give its "status". Returns each rank's status."""

    def load_in_place(self, request: Mapping[str, Any]) -> list[Any]:
        """Has the plugin write what it staged. Returns each rank's status after that.

        A vLLM rank's status has "updating", which is true from the start of a weight update to its
        finish. By that, an update which was left open is ended first.
        """


def refuse_shared_caches(url: str, remedies: Mapping[str, object]) -> None:
    """`remedies` has the way to turn off each cache, and whether the server has that cache."""
    if needed := [remedy for remedy, has_cache in remedies.items() if has_cache]:
        raise InvalidArgumentError(
            f"{url} cannot clear its caches while running requests keep their keys and values, so "
            f"new requests would reuse what older weights computed; start it {' and '.join(needed)}"
            ", or use --in-flight keep"
        )
