"""status, followers' reports, and the program's metrics."""

import re
import socket
import time

import pytest

import servers
from harness import files_of, flip_bit
from harness.metrics import samples_in, scrape

QUICKLY = ("--follow", "--poll", 0.02, "--json")


def test_status_describes_a_stream(pulse, publish, run, tmp_path):
    sent = publish(run[:4], "--anchor-every", 2)
    pulse("pin", "s", 1, "prod")
    status = pulse.json("status", "s")
    files = [path for path in (tmp_path / "s").rglob("*") if path.is_file()]
    assert status["newest"]["digest"] == sent[3]["digest"]
    assert 0 <= status["age_seconds"] <= time.time() - sent[3]["time"]
    span = sent[3]["time"] - sent[0]["time"]
    assert status["interval_seconds"] == pytest.approx(span / 3, abs=1e-3)
    assert status["patch_bytes"] == sum(version["bytes"] for version in sent[1:]) // 3
    assert (status["anchor_version"], status["anchors"]) == (2, 2)
    assert status["stored_bytes"] == sum(path.stat().st_size for path in files)
    assert (status["pins"], status["writer"], status["followers"]) == ({"prod": 1}, "none", [])
    text = pulse("status", "s").stdout
    assert re.search(r"^newest +version 3 \(step 3\), .* ago$", text, re.MULTILINE)
    assert "prod at 1" in text and "no trainer holds it" in text

    (tmp_path / "link").symlink_to("s")
    assert len(pulse.lines("status", ".")) == 1
    with servers.StaticServer(tmp_path) as web:
        public = pulse.json("status", f"{web.url}/s")
        assert "no stream" in pulse.fails("status", web.url, code="not_found")
    assert (public["newest"], public["stored_bytes"]) == (status["newest"], None)


def test_a_prefix_lists_its_streams(pulse, run, remote):
    bucket = f"s3://{remote.bucket}"
    assert "no stream" in pulse.fails("status", bucket, code="not_found", **remote.direct)
    for name, versions in ("runs/a", 2), ("runs/old/b", 1), ("other", 1):
        for checkpoint in run[:versions]:
            pulse("publish", checkpoint, f"{bucket}/{name}", **remote.direct)
    table = pulse("status", f"{bucket}/runs/", **remote.direct).stdout.splitlines()
    assert [row.split()[:2] for row in table] == [["STREAM", "VERSION"], ["a", "1"], ["old/b", "0"]]
    assert len(pulse.lines("status", bucket, **remote.direct)) == 3


def test_streams_are_listed_whatever_they_are_called(pulse, run, remote, tmp_path):
    names = ["lr=1e-6,seed=0", "my run/é+1"]
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs/loop").symlink_to(".")
    for prefix in ("runs", f"s3://{remote.bucket}/runs"):
        for name in names:
            pulse("publish", run[0], f"{prefix}/{name}", **remote.direct)
        table = pulse("status", prefix, **remote.direct).stdout.splitlines()
        assert [row.split("  ")[0] for row in table[1:]] == names


def test_followers_report_elsewhere_and_are_listed(pulse, publish, run, tmp_path):
    publish(run[:3])
    pulse("pin", "s", 1, "prod")
    pulse("publish", run[0], "other")
    before = files_of(tmp_path / "s")
    reporting = ("--report-to", "reports", "--name")
    pulse("pull", "other", "elsewhere", *reporting, "stranger")
    pulse("pull", "s", "old", "--version", 0, *reporting, "old")
    pulse("pull", "s", "none", "--stream-id", "ab", *reporting, "refusing", status=1)
    pulse.start("pull", "s", "a", *QUICKLY, *reporting, "new")
    pulse.start("pull", "s", "b", "--pin", "prod", *QUICKLY, *reporting, "prod")
    pulse.start("pull", "s", "c", "--exec", "exit 7", *QUICKLY, *reporting, "broken")
    watcher = pulse.start("status", "s", "--reports", "reports", "--watch", "--poll", 0.1, "--json")

    def followers():
        return {each["name"]: each for line in watcher.lines()[-1:] for each in line["followers"]}

    expected = {
        "broken": ("retrying", None, None),
        "new": ("following", 2, 0),
        "old": ("stopped", 0, 2),
        "prod": ("following", 1, 0),
        "refusing": ("failed", None, None),
    }
    keys = ("state", "version", "lag_versions")
    watcher.wait_for(
        lambda: {n: tuple(map(f.get, keys)) for n, f in followers().items()} == expected
    )
    assert "status 7" in followers()["broken"]["last_error"]["message"]
    assert followers()["refusing"]["last_error"]["code"] == "untrusted"
    assert watcher.stop() == 0
    assert files_of(tmp_path / "s") == before

    flip_bit(next(tmp_path.glob("reports/followers/old-*")))
    shown = pulse("status", "s", "--reports", "reports")
    assert re.search(r"^prod +following +pin prod +1 +0 ", shown.stdout, re.MULTILINE)
    assert "is left out" in shown.stderr


def test_a_report_that_cannot_be_written_does_not_fail_the_follower(pulse, publish, run, tmp_path):
    publish(run[:1])
    (tmp_path / "file").touch()
    assert "cannot report" in pulse("pull", "s", "out", "--report-to", "file/reports").stderr


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--metrics", "9400"), "neither HOST:PORT"),
        (("--metrics", "metrics.txt"), "ends in .prom"),
        (("--metrics", "127.0.0.1:70000"), "neither HOST:PORT"),
        (("--report-to", "reports", "--name", "../x"), "cannot name a follower"),
        (("--report-to", "http://127.0.0.1:1/r"), "only be read"),
    ],
)
def test_bad_reporting_flags_are_refused_at_the_start(pulse, options, cause):
    assert cause in pulse.fails("pull", "s", "out", "--follow", *options, status=None)


def test_a_follower_and_a_copier_serve_metrics(pulse, publish, run):
    publish(run[:1])
    served = ("--metrics", "127.0.0.1:0", *QUICKLY)
    processes = pulse.start("pull", "s", "out", *served), pulse.start("copy", "s", "r", *served)
    for process in processes:
        process.wait_for_version(0)
    sent = publish(run[1:2], "--step", 10)[0]
    for process in processes:
        process.wait_for_version(1)
        url, port = re.search(r"(http://127.0.0.1:(\d+)/metrics)", process.stderr).groups()
        with socket.create_connection(("127.0.0.1", int(port))):  # A client that says nothing.
            values = samples_in(scrape(url))
        values = {name.removeprefix("pulse_follower_"): value for name, value in values.items()}
        assert (values["ready"], values["version"], values["step"]) == (1, 1, 10)
        assert (values["lag_versions"], values["update_duration_seconds_count"]) == (0, 2)
        assert values["version_timestamp_seconds"] == pytest.approx(sent["time"], abs=1e-3)
        assert values["downloaded_bytes_total"] > sent["bytes"]
        assert "in use" in pulse.fails("pull", "s", "second", "--metrics", f"127.0.0.1:{port}")


def test_publish_leaves_its_metrics_in_a_file(pulse, run, tmp_path):
    stream = tmp_path / 'a "b"\\\n} c'
    pulse("publish", run[0], stream)
    sent = pulse.json("publish", run[1], stream, "--metrics", "textfiles/pulse.prom")
    values = samples_in((tmp_path / "textfiles/pulse.prom").read_text(), stream=str(stream))
    values = {name.removeprefix("pulse_publisher_"): value for name, value in values.items()}
    assert (values["version"], values["versions_total"], values["pending_versions"]) == (1, 1, 0)
    assert values["uploaded_bytes_total"] == values["version_bytes"] == sent["bytes"]
    assert values["changed_ratio"] == pytest.approx(sent["share_changed"])


def test_a_move_that_is_cut_short_is_no_fault_in_a_signed_stream(pulse, run, remote):
    pulse("keygen", "key")
    pulse("publish", run[0], remote.location, "--key", "key", **remote.direct)
    remote.proxy.inject("403", "PUT", "pins/prod")
    pulse.fails("pin", remote.location, 0, "prod", "--move", "--key", "key", **remote.proxied)
    assert len(remote.objects("pins/")) == 1
    for command in ("verify", "log", "status"):
        assert not pulse(command, remote.location, "--trust", "key.pub", **remote.direct).stderr
