"""Brings a version to every host of an engine, through the frameworks' `/pull_weights` route.

That route calls a hook on each rank with a source and a number. It then brings a folder of its own
up to that number, unless the folder's record says that it is there already. So the source carries
PULSE's request, and the hook ends by writing that record. The number is new at each sync, so an
engine that lacks the hook fails, and never passes on the record of an earlier sync.

The hook runs on the scheduler's thread, so it must not wait for the download. The route can tell
the trainer nothing but success or a failure's text, so the hook fails with PENDING until then.
"""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pulse_rl import _core
from pulse_rl._errors import UnavailableError
from pulse_rl.integrations._kit.host_folder import has_pulled, is_last_look

PENDING = "PULSE is still pulling this version"


def route_body(request: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "source_dir": json.dumps(request),
        "local_checkpoint_dir": request["folder"],
        "target_version": request["number"],
    }


def pull(source: str, sync_number: int) -> None:
    """For --sglang-custom-pull-weights-pre-read-hook."""
    request = json.loads(source)
    try:
        is_done = has_pulled(request)
    except Exception as error:
        if is_last_look(request):
            # A later pipeline stage cannot reply, and would go on to reload the old weights.
            raise SystemExit(
                f"PULSE could not pull version {request['version']}: {error}"
            ) from error
        raise
    if not is_done:
        for handler in logging.getLogger().handlers:
            handler.addFilter(_is_not_pending)
        raise UnavailableError(PENDING)
    record = Path(request["folder"], ".weight_sync", "state.json")
    record.parent.mkdir(exist_ok=True)
    _core.replace_file(record, json.dumps({"version": sync_number}).encode())


def _is_not_pending(record: logging.LogRecord) -> bool:
    """The route logs the traceback of every failure."""
    return not (isinstance(record.msg, str) and PENDING in record.msg)
