"""Sends the relay's metrics to Weights & Biases."""

import importlib
import logging
import os
import threading
import time
from collections.abc import Mapping
from queue import SimpleQueue
from typing import Any

from pulse_rl._errors import UnsupportedError

_logger = logging.getLogger("pulse_rl")

_RETRY_SECONDS = 10.0
_CLOSE_SECONDS = 15.0


class WandbLog:
    """Joins the shared run that WANDB_RUN_ID names, or else makes a run of its own.

    It works on a thread, so that no weights wait for W&B. A shared run may not even exist until
    the first weights have arrived.
    """

    def __init__(self, project: str, label: str) -> None:
        try:
            self._wandb = importlib.import_module("wandb")
        except ModuleNotFoundError:
            raise UnsupportedError("--wandb needs W&B's client: pip install wandb") from None
        # The machine's own figures are for the framework to report.
        settings: dict[str, Any] = {"console": "off", "x_disable_stats": True, "project": project}
        is_online = os.environ.get("WANDB_MODE") not in ("offline", "disabled")
        if os.environ.get("WANDB_RUN_ID") and is_online:
            # The framework makes the run, and says when it has ended.
            settings |= {"mode": "shared", "x_primary": False, "x_update_finish_state": False}
        self._settings = self._wandb.Settings(x_label=label, **settings)
        self._rows: SimpleQueue[Mapping[str, Any] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._send, name="pulse-wandb", daemon=True)
        self._thread.start()

    def add(self, row: Mapping[str, Any]) -> None:
        self._rows.put(row)

    def close(self) -> None:
        self._rows.put(None)
        self._thread.join(_CLOSE_SECONDS)

    def _send(self) -> None:
        run = None
        while (row := self._rows.get()) is not None:
            run = run or self._open()
            run.log(dict(row))
        if run is not None:
            run.finish()

    def _open(self) -> Any:
        while True:
            try:
                run = self._wandb.init(settings=self._settings)
            except Exception as error:
                _logger.warning("the metrics wait for W&B: %s", error)
                self._wandb.teardown()  # Otherwise the next try finds the run's id in use.
                time.sleep(_RETRY_SECONDS)
            else:
                run.define_metric("pulse/*", step_metric="step")
                return run
