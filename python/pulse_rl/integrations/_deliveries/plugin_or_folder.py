"""Delivers through the plugin, or through a folder to a release that the plugin does not know."""

import logging
import threading
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pulse_rl._errors import CancelledError, UnsupportedError
from pulse_rl._options import Selector
from pulse_rl._receive.puller import Puller
from pulse_rl._records import VersionInfo
from pulse_rl.integrations._deliveries.delivery import Delivery
from pulse_rl.integrations._deliveries.folder import FolderDelivery
from pulse_rl.integrations._deliveries.plugin import PluginDelivery
from pulse_rl.integrations._servers import Server

_logger = logging.getLogger("pulse_rl")


class PluginOrFolderDelivery:
    def __init__(
        self,
        plugin: PluginDelivery,
        open_puller: Callable[[Path], Puller],
        server_model: str | None,
    ) -> None:
        self._plugin = plugin
        self._open_puller = open_puller
        self._server_model = server_model
        self._folder: FolderDelivery | None = None
        self._chosen: Delivery = plugin
        self._lock = threading.Lock()  # Over the two below.
        self._resources = ExitStack()
        self._closed = False

    @property
    def newest_version(self) -> int | None:
        return self._chosen.newest_version

    def check(self, server: Server) -> None:
        """Every kind takes one of the two."""

    def prepare(
        self, server: Server, selector: Selector, served: VersionInfo | None, timeout: float
    ) -> VersionInfo:
        if served is None:  # It may have restarted as another release.
            try:
                server.check_plugin_release()
                self._chosen = self._plugin
            except UnsupportedError as reason:
                self._chosen = self._folder_delivery(reason)
        return self._chosen.prepare(server, selector, served, timeout)

    def load(self, server: Server, info: VersionInfo) -> dict[str, Any] | None:
        return self._chosen.load(server, info)

    def close(self) -> None:
        self._plugin.close()
        with self._lock:
            self._closed = True
            self._resources.close()

    def _folder_delivery(self, reason: UnsupportedError) -> FolderDelivery:
        with self._lock:
            if self._closed:
                raise CancelledError("the follower was closed")
            if self._folder is None:
                parent = self._resources.enter_context(TemporaryDirectory(prefix="pulse-"))
                folder = Path(parent, "pulled")
                self._folder = FolderDelivery(self._open_puller, folder, None, self._server_model)
                self._resources.callback(self._folder.close)
                _logger.warning(
                    "the server will reload each version in full from %s, and not update in place: "
                    "%s; --folder chooses another place",
                    *(folder, reason),
                )
            return self._folder
