import json
import os
import shutil
import subprocess

import pytest

from pulse_rl._rl.settings import TaskSettings
from pulse_rl._rl.tasks import load_task


@pytest.fixture(scope="session")
def task_from(tmp_path_factory):
    """Loads a task from rows, or from a file's bytes. By default nothing is held out."""

    def load(task, rows, name="task.jsonl", **settings):
        path = tmp_path_factory.mktemp("task") / name
        if not isinstance(rows, bytes):
            rows = "".join(json.dumps(row) + "\n" for row in rows).encode()
        path.write_bytes(rows)
        return load_task(TaskSettings(task, str(path), **{"validation_size": 0, **settings}))

    return load


@pytest.fixture(scope="session")
def bubblewrap():
    """Its path. Many containers forbid the namespaces that it needs, but CI's must not."""
    program = shutil.which("bwrap")
    trial = [program, "--unshare-all", "--ro-bind", "/", "/", "true"]
    if not program or subprocess.run(trial).returncode:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("bubblewrap cannot start")
    return program
