import os
from pathlib import Path

import pytest

from .samples import install


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setenv("PULSE_STORE_BACKOFF", "0.001")
    monkeypatch.setenv("PULSE_STORE_PATIENCE", "0.1")


@pytest.fixture
def provide(tmp_path, monkeypatch):
    """Installs entry points, for this process and its children."""

    def provide_stores(entry_points, source=Path(__file__).parents[1]):
        install(tmp_path / "site", entry_points)
        for folder in (tmp_path / "site", source):
            monkeypatch.syspath_prepend(folder)
            monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)

    return provide_stores
