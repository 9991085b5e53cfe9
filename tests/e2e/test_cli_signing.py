"""keygen, --key and --trust."""

import shutil
import stat
import subprocess

import pytest

from harness import files_of


@pytest.fixture
def keys(pulse):
    """Makes the pairs `a` and `b`, and returns their public keys."""
    return {name: pulse.json("keygen", name)["public_key"] for name in "ab"}


def test_keys_are_private_standard_and_never_overwritten(pulse, keys, tmp_path):
    assert stat.S_IMODE((tmp_path / "a").stat().st_mode) == 0o600
    derived = subprocess.check_output(["openssl", "pkey", "-in", tmp_path / "a", "-pubout"])
    assert derived == (tmp_path / "a.pub").read_bytes()

    before = files_of(tmp_path)
    refused = pulse("keygen", "a", status=None)
    assert refused.returncode != 0 and "exists" in refused.stderr
    assert files_of(tmp_path) == before


def test_a_signed_stream_is_trusted(pulse, run, publish, keys, tmp_path):
    publish(run[:3], "--key", "a")
    assert pulse("pull", "s", "out", "--trust", "a.pub").stderr == ""
    assert files_of(tmp_path / "out") == files_of(run[2])
    assert {entry["signer"] for entry in pulse.lines("log", "s", "--trust", "a.pub")} == {keys["a"]}
    assert pulse.json("verify", "s", "--trust", "a.pub")["ok"]


@pytest.mark.parametrize("signing", [(), ("--key", "b")])
def test_what_the_trusted_key_did_not_sign_is_refused(pulse, run, publish, keys, tmp_path, signing):
    publish(run[:2], *signing)
    for command in ["pull s out", "pull s out --follow", "log s"]:
        pulse.fails(*command.split(), "--trust", "a.pub", code="untrusted")
    pulse.fails("verify", "s", "--trust", "a.pub")
    assert not (tmp_path / "out").exists()


def test_a_follower_keeps_its_weights_when_a_stranger_publishes(
    pulse, run, publish, keys, tmp_path
):
    publish(run[:1], "--key", "a")
    follower = pulse.start("pull", "s", "out", "--follow", "--trust", "a.pub", "--json")
    follower.wait_for_version(0)
    publish(run[1:2], "--key", "b", "--state", "stranger")
    follower.wait_for(lambda: "retrying" in follower.stderr)
    assert files_of(tmp_path / "out") == files_of(run[0])
    assert follower.stop() == 0


def test_a_key_is_rotated(pulse, run, publish, keys, tmp_path):
    publish(run[:2], "--key", "a")
    (tmp_path / "both.pub").write_text("".join((tmp_path / f"{k}.pub").read_text() for k in keys))
    pulse("pull", "s", "old-worker", "--trust", "both.pub")
    publish(run[2:4], "--key", "b")

    pulse.fails("pull", "s", "old-worker", "--trust", "a.pub", code="untrusted")
    assert pulse.json("pull", "s", "old-worker", "--trust", "both.pub")["patches"] == 2
    assert pulse.json("pull", "s", "new-worker", "--trust", "b.pub")["anchor"] == 2
    assert (
        files_of(tmp_path / "old-worker") == files_of(tmp_path / "new-worker") == files_of(run[3])
    )
    assert pulse.json("verify", "s", "--trust", "a.pub", "--trust", "b.pub")["ok"]


def test_an_edited_manifest_is_refused(pulse, run, publish, keys, tmp_path):
    publish(run[:2], "--key", "a", "--metadata", "stage=draft")
    manifest = tmp_path / "s" / "versions" / "000000000001.json"
    assert "draft" in manifest.read_text()
    manifest.write_text(manifest.read_text().replace("draft", "final"))
    pulse.fails("pull", "s", "out", "--trust", "a.pub")
    assert not (tmp_path / "out").exists()


def test_a_reader_can_insist_on_one_stream(pulse, run, publish, keys, tmp_path):
    (sent,) = publish(run[:1], "--key", "a")
    insist = ("--trust", "a.pub", "--stream-id", sent["stream_id"])
    pulse("pull", "s", "out", *insist)
    pulse("publish", run[1], "other", "--key", "a")
    assert sent["stream_id"] in pulse.fails("pull", "other", "out2", *insist)
    assert not (tmp_path / "out2").exists()


def test_a_rolled_back_stream_does_not_move_a_reader_back(pulse, run, publish, keys, tmp_path):
    publish(run[:1], "--key", "a")
    shutil.copytree(tmp_path / "s", tmp_path / "stale")
    publish(run[1:2], "--key", "a")
    pulse("pull", "s", "out", "--trust", "a.pub")
    pulse.fails("pull", "stale", "out", "--trust", "a.pub")
    assert files_of(tmp_path / "out") == files_of(run[1])


def test_a_trusting_reader_takes_only_a_signed_pin(pulse, run, publish, keys):
    publish(run[:2], "--key", "a")
    pulse("pin", "s", 0, "plain")
    assert pulse.json("pin", "s", 0, "signed", "--key", "a")["signed"]
    pulse.fails("pull", "s", "out", "--trust", "a.pub", "--pin", "plain", code="untrusted")
    assert pulse.json("pull", "s", "out", "--trust", "a.pub", "--pin", "signed")["version"] == 0


def test_key_files_survive_a_windows_editor(pulse, run, publish, keys, tmp_path):
    for path in (tmp_path / "a", tmp_path / "a.pub"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert publish(run[:1], "--key", "a")[0]["signer"] == keys["a"]
    pulse("pull", "s", "out", "--trust", "a.pub")


@pytest.mark.parametrize("line", ["publish model s --key a.pub", "pull s out --trust a"])
def test_the_wrong_half_of_a_pair_is_named_and_not_shown(pulse, keys, tmp_path, line):
    refused = pulse(*line.split(), status=None)
    assert refused.returncode != 0
    assert "public" in refused.stderr or "private" in refused.stderr
    assert (tmp_path / "a").read_text().splitlines()[1] not in refused.stderr


def test_trust_is_not_silently_ignored_for_a_checkpoint(pulse, run, keys):
    assert "check a stream" in pulse.fails("verify", run[0], "--trust", "a.pub", status=2)
