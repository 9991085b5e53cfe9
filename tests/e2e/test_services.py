"""The program on gs:// and hf://buckets/, against mocks. test_s3_faults.py runs there too."""

import os
import shutil
import subprocess

import pytest

import servers
from harness import ServiceRemote, files_of


@pytest.fixture
def google(s3):
    with ServiceRemote.open(s3, "gs_token") as remote:
        yield remote


@pytest.fixture
def hub(s3):
    with ServiceRemote.open(s3, "hf") as remote:
        yield remote


def complaints(pulse, remote, settings):
    checks = pulse.json("doctor", remote.location, status=1, **settings)["checks"]
    return {check["check"]: check["remedy"] for check in checks if check["status"] != "ok"}


@pytest.mark.parametrize("service", ["gs", "hf"])
def test_a_stream_is_published_pinned_collected_and_pulled(pulse, s3, run, tmp_path, service):
    with ServiceRemote.open(s3, service) as remote:
        stream, settings = remote.location, remote.direct
        for step in range(4):
            pulse("publish", run[step], stream, "--anchor-every", 3, "--state", "a", **settings)
        pulse("pin", stream, 1, "best", **settings)
        policy = ("--keep-versions", 1, "--keep-anchors", 1)
        assert 2 in pulse.json("gc", stream, *policy, **settings)["patches"]
        for selector, version in [(("--pin", "best"), 1), ((), 3)]:
            pulse("pull", stream, "out", *selector, **settings)
            assert files_of(tmp_path / "out") == files_of(run[version])
        assert not pulse.json("publish", run[4], stream, "--state", "b", **settings)["full"]
        pulse.fails("publish", run[5], stream, "--state", "a", code="fenced", **settings)
        assert pulse.json("verify", stream, **settings)["ok"]


def test_gcloud_gives_the_token_unless_something_else_is_set(pulse, google, run, tmp_path):
    gcloud = tmp_path / "gcloud"
    gcloud.write_text(f'#!/bin/sh\necho "$@" >>{tmp_path}/calls\ncat {tmp_path}/token\n')
    gcloud.chmod(0o755)
    path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
    settings = google.settings(google.proxy.url, PULSE_GCS_TOKEN_COMMAND="", PATH=path)
    assert "application-default login" in pulse.fails(
        "log", google.location, code="denied", **settings
    )
    assert google.proxy.count() == 0  # AWS's keys are set, and were not tried.

    (tmp_path / "calls").unlink()
    (tmp_path / "token").write_text(f"{servers.google.ACCESS_TOKEN}\n")
    pulse("publish", run[0], google.location, **settings)
    assert (tmp_path / "calls").read_text() == "auth application-default print-access-token\n"


def test_a_follower_gets_a_new_token_when_its_own_expires(pulse, google, run, tmp_path):
    pulse("publish", run[0], google.location, **google.direct)
    (tmp_path / "token").write_text(servers.google.ACCESS_TOKEN)
    settings = google.settings(google.proxy.url, PULSE_GCS_TOKEN_COMMAND="cat token")
    following = ("pull", google.location, "out", "--follow", "--poll", 0.02, "--json")
    follower = pulse.start(*following, **settings)
    follower.wait_for_version(0)
    google.proxy.tokens = {"ya29.secret-next"}
    follower.wait_for(lambda: "AuthenticationRequired" in follower.stderr)
    (tmp_path / "token").write_text("ya29.secret-next")
    pulse("publish", run[1], google.location, **google.direct)
    follower.wait_for_version(1)
    assert "secret-" not in follower.stderr


def test_a_google_reader_needs_only_to_get(pulse, google, run, tmp_path):
    pulse("publish", run[0], google.location, **google.direct)
    google.proxy.rights = {"get"}
    pulse("pull", google.location, "out", **google.proxied)
    pulse("pull", google.public_url(google.proxy), "public")
    assert files_of(tmp_path / "out") == files_of(tmp_path / "public") == files_of(run[0])
    google.proxy.rights = set()
    message = pulse.fails("pull", google.location, "out", code="denied", **google.proxied)
    assert "storage.objects.get" in message


def test_doctor_names_the_rights_as_each_service_does(pulse, google, hub):
    google.proxy.rights = {"get", "list"}
    remedies = complaints(pulse, google, google.proxied)
    assert list(remedies) == ["write"] and "storage.objects.create" in remedies["write"]
    remedies = complaints(pulse, hub, hub.settings(hub.proxy.url, servers.hub_gateway.READ_KEY))
    assert list(remedies) == ["write"] and "token that may write" in remedies["write"]


@pytest.mark.slow
def test_doctor_passes_each_service_and_leaves_nothing(pulse, google, hub):
    for remote in (google, hub):
        assert pulse.json("doctor", remote.location, **remote.direct)["ok"]
        assert remote.objects() == {}


@pytest.mark.slow
def test_doctor_runs_the_conformance_test_on_request(pulse, google):
    assert pulse.json("doctor", "folder", "--conformance")["checks"][-1]["check"] == "conformance"
    google.proxy.inject("ignore_conditions", "PUT", "/racing_creates/")
    report = pulse.json("doctor", google.location, "--conformance", status=1, **google.proxied)
    (failed,) = (check for check in report["checks"] if check["status"] != "ok")
    assert failed["detail"].startswith("racing_creates: 8 writers")


@pytest.mark.skipif(not shutil.which("curl"), reason="needs the curl program")
def test_the_mock_takes_googles_kind_of_signature_from_curl_too(google):
    """curl's signer is a third party to PULSE's and the mock's."""
    key = servers.google.HMAC_KEY
    nothing = "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"
    for secret, answer in [(key.secret, "NoSuchKey"), ("mistyped", "SignatureDoesNotMatch")]:
        signing = ["--aws-sigv4", "goog:goog:auto:storage", "--user", f"{key.id}:{secret}"]
        request = [
            "-H",
            f"x-goog-content-sha256: {nothing}",
            f"{google.public_url(google.proxy)}/a",
        ]
        command = ["curl", "--silent", "--noproxy", "*", *signing, *request]
        assert answer in subprocess.run(command, capture_output=True, text=True).stdout
