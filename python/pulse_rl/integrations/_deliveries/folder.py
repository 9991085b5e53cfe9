"""Delivers a version as a checkpoint folder."""

import json
import os
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from pulse_rl import _core
from pulse_rl._errors import InvalidArgumentError
from pulse_rl._options import Selector
from pulse_rl._receive.puller import Puller
from pulse_rl._records import PathLike, VersionInfo
from pulse_rl.integrations._deliveries.delivery import same_version
from pulse_rl.integrations._deliveries.pulled_folder import PulledFolder
from pulse_rl.integrations._deliveries.served_tensors import ServedTensors
from pulse_rl.integrations._deliveries.server_model import reading_model
from pulse_rl.integrations._model_folder import read_json, read_shapes, refuse_adapter
from pulse_rl.integrations._servers import Server


class FolderDelivery:
    """Pulls into a folder, which the server reads again in full.

    The server may have started on that very folder. Its tensors are then noted in a file beside the
    folder, or else the next follower would take a version that this one refused for the server's.
    """

    def __init__(
        self,
        open_puller: Callable[[Path], Puller],
        folder: PathLike,
        server_folder: PathLike | None,
        server_model: str | None,
    ) -> None:
        self._folder = PulledFolder(open_puller, Path(folder).absolute())
        self._server_folder = os.fspath(server_folder or self._folder.path)
        self._server_model = server_model
        self._tensors: ServedTensors | None = None
        self._note = Path(f"{self._folder.path.resolve()}.served-tensors.json")
        self._folder_fits = False  # Whether what was last pulled has passed the checks.

    @property
    def newest_version(self) -> int | None:
        return self._folder.newest_version

    def check(self, server: Server) -> None:
        """Every kind reloads from a folder."""

    def prepare(
        self, server: Server, selector: Selector, served: VersionInfo | None, timeout: float
    ) -> VersionInfo:
        if served is None or self._tensors is None:  # It may have restarted on another model.
            self._tensors = self._read_tensors(self._server_model or server.base_model())
        self._folder_fits = False
        info = self._folder.pull(selector, served, timeout)
        if not same_version(served, info):
            names = self._folder.file_names()
            refuse_adapter(names)
            if "config.json" in names:
                server.check_config(read_json(self._folder.path / "config.json"))
            self._tensors.refuse_others(read_shapes(self._folder.path))
        self._folder_fits = True
        return info

    def load(self, server: Server, info: VersionInfo) -> None:
        server.reload(self._server_folder)

    def close(self) -> None:
        self._folder.close()
        if self._folder_fits:
            self._note.unlink(missing_ok=True)

    def _read_tensors(self, model: str) -> ServedTensors:
        is_pulled = os.path.normpath(model) == os.path.normpath(self._server_folder)
        try:
            with reading_model(os.fspath(self._folder.path) if is_pulled else model) as folder:
                if folder.resolve() != self._folder.path.resolve():
                    return ServedTensors.read(folder, model)
                if not self._note.exists():
                    origin = f"{model}, as noted in {self._note} (delete that if it is outdated)"
                    found = asdict(ServedTensors.read(folder, origin))
                    _core.replace_file(self._note, json.dumps(found).encode())
                return ServedTensors(**read_json(self._note))
        except InvalidArgumentError:
            # A server needs its checkpoint only to start, so that may have been deleted since.
            if self._tensors is None or self._tensors.origin != model:
                raise
            return self._tensors
