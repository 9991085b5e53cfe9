"""The relay with W&B's real client, and a loopback mock of the service that it talks to."""

import gzip
import json
import os
import subprocess
import sys
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from safetensors.numpy import save_file

import pulse_rl
from harness import wait_until


class Service(ThreadingHTTPServer):
    """A run can be joined only once `has_run` is set. `rows` has each run's path and its logs."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.has_run, self.refusals, self.rows, self.endings = False, 0, [], []

    def answer(self, path, body):
        if path.endswith("/file_stream"):
            lines = body.get("files", {}).get("wandb-history.jsonl", {}).get("content", [])
            self.rows += [(path, json.loads(line)) for line in lines]
            self.endings += [path] * bool(body.get("complete"))
            return 200, {}
        if "upsertBucket" not in body.get("query", ""):
            return 200, {"data": {"viewer": {"id": "1", "entity": "team", "username": "me"}}}
        if not self.has_run:
            self.refusals += 1
            return 404, {"errors": [{"message": "run not found"}]}
        project = {"id": "2", "name": body["variables"].get("project"), "entity": {"name": "team"}}
        run = {"id": "3", "name": body["variables"].get("name"), "project": project}
        return 200, {"data": {"upsertBucket": {"bucket": run}}}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        if self.headers["Content-Encoding"] == "gzip":
            body = gzip.decompress(body)
        is_json = "json" in (self.headers["Content-Type"] or "")
        status, reply = self.server.answer(self.path, json.loads(body) if is_json else {})
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def service():
    with Service() as service:
        threading.Thread(target=service.serve_forever, daemon=True).start()
        yield service
        service.shutdown()


def test_both_relays_log_to_a_shared_run_that_starts_after_them(service, tmp_path):
    stream, here, there = tmp_path / "stream", tmp_path / "here", tmp_path / "there"
    environment = os.environ | {
        "HOME": str(tmp_path),
        "WANDB_BASE_URL": f"http://127.0.0.1:{service.server_port}",
        "WANDB_API_KEY": "0" * 40,
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_DIR": str(tmp_path),
        "WANDB_RUN_ID": "math-1",
    }

    def save(step):
        (folder := here / f"step_{step}").mkdir(parents=True)
        weights = np.arange(10_000, dtype=np.float32)
        weights[:100] += step
        save_file({"weight": weights}, folder / "model.safetensors")
        (folder / "STABLE").touch()
        wait_until((there / f"step_{step}/STABLE").exists)

    with ExitStack() as stack:
        for ends in ((here / "step_{step}", stream), (stream, there / "step_{step}")):
            command = [sys.executable, "-m", "pulse_rl", "relay", *ends, "--marker", "STABLE"]
            relay = subprocess.Popen([*command, "--wandb", "math"], env=environment)
            stack.callback(stack.enter_context(relay).terminate)
        save(0)
        wait_until(lambda: service.refusals >= 2)
        save(1)  # The weights do not wait for W&B.
        service.has_run = True
        wait_until(lambda: len(service.rows) == 4)

    assert {path for path, _ in service.rows} == {"/files/team/math/math-1/file_stream"}
    assert not service.endings
    sent, received = sorted(
        (row for _, row in service.rows if row["step"] == 1), key=lambda r: "pulse/lag_seconds" in r
    )
    info = pulse_rl.log(stream)[1]
    assert (sent["pulse/bytes"], sent["pulse/share_changed"]) == (info.bytes, 0.01)
    assert sent["pulse/held_seconds"] == 0 and received["pulse/lag_seconds"] > 0
