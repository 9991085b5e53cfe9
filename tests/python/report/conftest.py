import io
import sys
from pathlib import Path

import pytest

from pulse_rl.__main__ import main

from .pages import Page


@pytest.fixture
def report(tmp_path, monkeypatch, capsys):
    """Runs the command in `tmp_path`. Returns its page, or its error if `status` is not 0."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, pipe="", status=0):
        data = pipe if isinstance(pipe, bytes) else pipe.encode()
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
        ended = main(["report", *arguments])
        printed = capsys.readouterr()
        assert ended == status, printed.err
        if status:
            return printed.err
        return Page(printed.out or Path("report.html").read_text(encoding="utf-8"))

    return run
