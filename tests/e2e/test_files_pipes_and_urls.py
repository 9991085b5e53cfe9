"""Inputs that come through a pipe, and URLs where a file is needed."""

import os
import threading

import pytest

from harness import files_of


def through_shell(pulse, line, **settings):
    return pulse(wrapper=("bash", "-c", line.replace("pulse ", '"$0" ')), **settings)


def test_keys_may_come_through_pipes(pulse, run, tmp_path):
    pulse("keygen", "k")
    pulse("keygen", "other")
    through_shell(pulse, f"pulse publish {run[0]} s --key <(head -c 9 k; sleep 0.2; tail -c +10 k)")
    through_shell(pulse, "cat k.pub | pulse pull s out --trust /dev/stdin --trust /dev/stdin")
    assert files_of(tmp_path / "out") == files_of(run[0])
    refused = through_shell(pulse, "pulse pull s no --trust <(cat other.pub) --json", status=1)
    assert '"untrusted"' in refused.stderr
    empty = through_shell(pulse, "pulse pull s no --trust <(false)", status=2)
    assert "no key came through" in empty.stderr
    assert "over the limit" in pulse.fails("pull", "s", "no", "--trust", "/dev/zero")


def test_a_named_pipe_is_waited_for(pulse, run, tmp_path):
    pulse("keygen", "k")
    os.mkfifo(tmp_path / "pipe")
    key = (tmp_path / "k").read_bytes()
    threading.Timer(0.3, (tmp_path / "pipe").write_bytes, [key]).start()
    pulse("publish", run[0], "s", "--key", "pipe")
    pulse("verify", "s", "--trust", "k.pub")


def test_patches_may_come_through_pipes(pulse, run, tmp_path):
    for step in (1, 2):
        pulse("diff", run[step - 1], run[step], "-o", f"{step}.patch")
    through_shell(pulse, f"cat 1.patch | pulse apply {run[0]} /dev/stdin <(cat 2.patch) -o out")
    assert files_of(tmp_path / "out") == files_of(run[2])
    piped = through_shell(pulse, "pulse info <(cat 1.patch)")
    assert piped.stdout == pulse("info", "1.patch").stdout
    cut = through_shell(pulse, "pulse info <(head -c 999 1.patch)", status=1)
    assert "cut short" in cut.stderr


def test_what_cannot_be_a_pipe_says_so(pulse, run):
    piped = through_shell(pulse, f"pulse diff {run[0]} <(true) -o patch", status=1)
    assert "is a pipe" in piped.stderr
    redirected = through_shell(pulse, f"pulse diff {run[0]} {run[1]} -o /dev/fd/1 >p", status=2)
    assert "must be a regular file" in redirected.stderr


@pytest.mark.parametrize("url", ["s3://bucket/x", "http://user:secret@127.0.0.1:9/x"])
def test_a_url_is_not_taken_for_a_path(pulse, run, tmp_path, url):
    pulse("diff", run[0], run[1], "-o", "patch")
    pulse("publish", run[0], "s")
    before = sorted(tmp_path.iterdir())
    for command in [
        ("info", url),
        ("diff", url, run[1], "-o", "new"),
        ("diff", run[0], run[1], "-o", url),
        ("apply", run[0], url, "-o", "new"),
        ("apply", run[0], "patch", "-o", url),
        ("bench", url, url),
        ("analyze", url),
        ("plan", url, url, "--step-time", "1s", "--bandwidth", "1Gbit/s"),
        ("keygen", url),
        ("publish", url, "s"),
        ("publish", run[1], "s", "--key", url),
        ("publish", run[1], "s", "--state", url),
        ("pull", "s", url),
        ("pull", "s", "new", "--trust", url),
    ]:
        message = pulse.fails(*command, code="invalid_argument", status=2)
        assert "is a URL, where a local file" in message and "secret" not in message, command
        assert sorted(tmp_path.iterdir()) == before, command


def test_a_stream_is_not_taken_for_a_checkpoint_or_a_patch(pulse, run):
    pulse("publish", run[0], "s")
    for command in ("info", "s"), ("diff", run[0], "s", "-o", "p"), ("publish", "s", "other"):
        assert "'s' is a stream" in pulse.fails(*command, code="invalid_argument", status=2)


def test_a_seeds_url_is_taken_for_a_forks_parent(pulse, run):
    pulse("publish", run[0], "s")
    with_password = "http://user:secret@127.0.0.1:9/x"
    message = pulse.fails("pull", "s", "new", "--seed", with_password, status=2)
    assert "no user name" in message and "secret" not in message
    assert "not a fork" in pulse("pull", "s", "new", "--seed", "http://127.0.0.1:9/x").stderr
