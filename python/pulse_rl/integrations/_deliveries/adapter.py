"""Delivers a version as a LoRA adapter."""

import hashlib
import os
import shutil
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from pulse_rl._errors import InvalidArgumentError, LocalIOError, PulseError, UnsupportedError
from pulse_rl._options import Selector
from pulse_rl._receive.puller import Puller
from pulse_rl._records import PathLike, VersionInfo
from pulse_rl.integrations._deliveries.delivery import same_version
from pulse_rl.integrations._deliveries.pulled_folder import PulledFolder
from pulse_rl.integrations._deliveries.server_model import reading_model
from pulse_rl.integrations._model_folder import is_adapter, read_json, read_shapes
from pulse_rl.integrations._servers import Adapter, InFlight, Server, SglangServer


class AdapterDelivery:
    """Has an unmodified server load each version under one name.

    Both engines read an adapter's folder again after evicting it, and vLLM's running requests keep
    the path that they began with. So the server has a copy of its own, at one path, which changes
    only while it is paused and outlasts the follower.
    """

    def __init__(
        self,
        open_puller: Callable[[Path], Puller],
        name: str,
        folder: PathLike | None,
        server_folder: PathLike | None,
        server_model: str | None,
        url: str,
        in_flight: InFlight,
    ) -> None:
        # SGLang's OpenAI routes read "model:adapter".
        if not name or ":" in name:
            raise InvalidArgumentError(f"an adapter's name is not empty and has no colon: {name!r}")
        self._name, self._in_flight = name, in_flight
        self._server_model, self._url = server_model, url
        root = (_default_folder(url, name) if folder is None else Path(folder)).absolute()
        self._next, self._served = root / "next", root / "served"
        self._server_path = os.fspath(Path(server_folder or root, self._served.name))
        with ExitStack() as stack:
            # What a user has not named must not tie the next follower to this one's stream.
            parent = root if folder else stack.enter_context(TemporaryDirectory(prefix="pulse-"))
            self._pulled = PulledFolder(open_puller, Path(parent, "pulled"))
            stack.callback(self._pulled.close)
            self._resources = stack.pop_all()

    @property
    def newest_version(self) -> int | None:
        return self._pulled.newest_version

    def check(self, server: Server) -> None:
        if isinstance(server, SglangServer) and self._in_flight != "abort":
            raise InvalidArgumentError(
                "SGLang cannot replace an adapter that a request is using; pass --in-flight abort "
                "to end running requests at each update, or publish with merge_adapters=True"
            )

    def prepare(
        self, server: Server, selector: Selector, served: VersionInfo | None, timeout: float
    ) -> VersionInfo:
        info = self._pulled.pull(selector, served, timeout)
        if not same_version(served, info):
            with _local_files():
                weights = self._weights_file()
                config = read_json(self._pulled.path / "adapter_config.json")
                adapter = Adapter(config, read_shapes(self._pulled.path))
                adapter.check_is_lora()
                server.check_adapter(adapter)
                with reading_model(self._server_model or server.base_model()) as base:
                    adapter.check_fits(self._url, read_json(base / "config.json"))
                _remove(self._next)
                shutil.copytree(self._pulled.path, self._next)
                (self._next / weights).rename(self._next / "adapter_model.safetensors")
        return info

    def load(self, server: Server, info: VersionInfo) -> None:
        with _local_files():
            _remove(self._served)
            self._next.rename(self._served)
        server.load_adapter(self._name, self._server_path)

    def close(self) -> None:
        self._resources.close()

    def _weights_file(self) -> str:
        """A state dict is published under another name than the one that the engines read."""
        names = self._pulled.file_names()
        if not is_adapter(names):
            raise InvalidArgumentError("the stream holds no PEFT adapter; leave out --adapter")
        files = [name for name in names if name.endswith(".safetensors")]
        if len(files) != 1:
            raise UnsupportedError(
                f"the engines read an adapter from one file, but the stream has {len(files)}"
            )
        return files[0]


def _default_folder(url: str, name: str) -> Path:
    """Machines that share a home folder often give their servers the same address."""
    key = hashlib.sha256(repr((socket.gethostname(), url, name)).encode()).hexdigest()[:16]
    cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(cache, "pulse", "adapters", key)


def _remove(folder: Path) -> None:
    if folder.exists():
        shutil.rmtree(folder)


@contextmanager
def _local_files() -> Iterator[None]:
    try:
        yield
    except PulseError:
        raise
    except OSError as error:
        raise LocalIOError(f"cannot copy the adapter for the server: {error}") from None
