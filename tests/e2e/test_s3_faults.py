"""What S3, its look-alikes, proxies and CDNs do wrong, from end to end."""

import json
import signal

import pytest

import servers
from harness import files_of

# For what only S3 does, or a test that needs its credentials.
only_s3 = pytest.mark.parametrize("any_remote", ["s3"], indirect=True)


class Trial:
    """Publishes `run` through the proxy, and checks the outcome without it."""

    def __init__(self, pulse, remote, run, folder):
        self._pulse, self._remote, self._run = pulse, remote, run
        self.out = folder / "out"

    def publish(self, step, *options):
        return self._pulse.json(*self.publishing(step, *options), **self._remote.proxied)

    def publishing(self, step, *options):
        return ("publish", self._run[step], self._remote.location, "--step", step, *options)

    @property
    def pulling(self):
        return ("pull", self._remote.location, self.out)

    def holds(self, step):
        return files_of(self.out) == files_of(self._run[step])

    def assert_history(self, *steps):
        stream, direct = self._remote.location, self._remote.direct
        assert tuple(entry["step"] for entry in self._pulse.lines("log", stream, **direct)) == steps
        assert self._pulse.json("verify", stream, **direct)["ok"]
        self._pulse(*self.pulling, **direct)
        assert self.holds(steps[-1])


@pytest.fixture
def remote(any_remote):
    return any_remote


@pytest.fixture
def trial(pulse, remote, run, tmp_path):
    return Trial(pulse, remote, run, tmp_path)


@pytest.fixture
def proxy(remote):
    return remote.proxy


@pytest.mark.parametrize("name", ["ignore_conditions", "refuse_conditions"])
def test_a_store_without_conditional_writes_needs_a_single_writer(pulse, remote, trial, name):
    if name == "refuse_conditions" and not remote.location.startswith("s3:"):
        pytest.skip("the condition is dropped only for S3, which services_test.cpp checks")
    fault = remote.proxy.inject(name)
    assert "single" in pulse.fails(*trial.publishing(0), **remote.proxied)
    assert fault.fired > 0 and remote.objects("versions/") == {}
    trial.publish(0, "--single-writer")
    trial.publish(1, "--single-writer")
    trial.assert_history(0, 1)


@pytest.mark.parametrize("place", ["versions/", "anchors/", "data/"])
@pytest.mark.parametrize(("name", "times"), [("lost_reply", 1), ("late_write", 2), ("409", 1)])
def test_a_create_of_unknown_outcome_is_settled(trial, proxy, place, name, times):
    trial.publish(0)
    proxy.reset()
    fault = proxy.inject(name, "PUT", place, times)
    assert trial.publish(1, "--anchor", "--transfers", 1)["version"] == 1

    first, retry, *_ = (r for r in proxy.requests if r.method == "PUT" and place in r.path)
    assert fault.fired == 1
    (body_hash,) = (name for name in first.headers if name.endswith("-content-sha256"))
    assert first.headers[body_hash] == retry.headers[body_hash]
    assert not trial.publish(2)["full"]
    trial.assert_history(0, 1, 2)


def test_a_commit_that_landed_unconfirmed_is_built_on(pulse, remote, trial, proxy):
    trial.publish(0)
    fault = proxy.inject("lost_reply", "PUT", "versions/")
    pulse(*trial.publishing(1), status=None, **remote.proxied)
    assert fault.fired > 1
    proxy.reset()
    assert not trial.publish(2)["full"]
    trial.assert_history(0, 1, 2)


@pytest.mark.parametrize("place", ["versions/", "data/"])
def test_an_error_page_is_no_commit(pulse, remote, trial, proxy, place):
    trial.publish(0)
    fault = proxy.inject("error_page", "PUT", place)
    pulse.fails(*trial.publishing(1), code="unavailable", **remote.proxied)
    assert fault.fired > 0
    proxy.reset()
    trial.publish(2)
    trial.assert_history(0, 2)


@pytest.mark.parametrize("place", ["versions/0+1", "data/0+1"])
@pytest.mark.parametrize("name", ["error_page", "short_body", "short_body_without_length"])
def test_a_bad_reply_is_never_applied(pulse, remote, trial, proxy, place, name):
    trial.publish(0)
    pulse(*trial.pulling, **remote.proxied)
    trial.publish(1)
    fault = remote.body_sender.inject(name, "GET", place)
    pulse.fails(*trial.pulling, code="unavailable", **remote.proxied)
    assert fault.fired > 0 and trial.holds(0)


@only_s3
def test_followers_get_past_a_cdn_that_remembers_404(pulse, remote, run, trial, proxy):
    url = remote.public_url(proxy)
    cache = proxy.inject("cache")
    missing = proxy.inject("404", "GET", "data/0+1", times=1)  # Which the cache then keeps.
    follower = pulse.start("pull", url, trial.out, "--follow", "--poll", 0.02, "--json")
    for step in range(3):
        follower.wait_for(lambda step=step: proxy.count("GET", rf"versions/0+{step}\.json"))
        pulse(*trial.publishing(step), **remote.direct)
        follower.wait_for_version(step)
    assert trial.holds(2) and missing.fired == 1

    pulse("pull", url, "second")
    assert files_of(trial.out.with_name("second")) == files_of(run[2]) and cache.fired > 0
    checks = pulse.json("doctor", remote.location, "--public-url", url, **remote.direct)["checks"]
    assert [check["check"] for check in checks if check["status"] != "ok"] == ["cdn"]


def test_short_and_empty_pages_hide_no_pin_from_gc(pulse, remote, trial, proxy):
    for step in range(6):
        trial.publish(step, "--anchor")
    for step, name in [(0, "a"), (0, "b"), (0, "c"), (0, "d"), (2, "last")]:
        pulse("pin", remote.location, step, name, **remote.direct)
    gc = ("gc", remote.location, "--keep-versions", 1, "--keep-anchors", 1)
    planned = pulse.json(*gc, "--dry-run", **remote.direct)

    fault = proxy.inject("short_pages")
    done = pulse.json(*gc, **remote.proxied)
    assert fault.fired > 10
    assert done | {"dry_run": True} == planned and done["objects"] > 0
    pulse(*trial.pulling, "--pin", "last", **remote.proxied)
    assert trial.holds(2)


@only_s3
def test_a_reader_that_may_not_list_works_and_a_wrong_key_does_not(pulse, remote, trial, proxy):
    trial.publish(0)
    fault = proxy.inject("no_list_permission")
    follower = pulse.start(*trial.pulling, "--follow", "--poll", 0.02, "--json", **remote.proxied)
    follower.wait_for_version(0)
    pulse(*trial.publishing(1), **remote.direct)
    follower.wait_for_version(1)
    assert trial.holds(1) and fault.fired > 0 and follower.stop() == 0

    wrong = remote.settings(proxy.url, servers.Key(servers.ROOT_KEY.id, "mistyped-secret"))
    message = pulse.fails(*trial.pulling, "--follow", code="denied", **wrong)
    assert "credentials" in message and "mistyped" not in message


@pytest.mark.parametrize("name", ["429", "403", "stall"])
def test_a_failed_write_of_latest_fails_no_publish(remote, trial, proxy, name):
    trial.publish(0)
    fault = proxy.inject(name, "PUT", "/latest")
    trial.publish(1)
    # On S3 a denial is tried again, offering to pay.
    assert fault.fired == (2 if name == "403" and remote.location.startswith("s3:") else 1)
    trial.assert_history(0, 1)


@only_s3
def test_a_store_with_r2s_limits_takes_versions_in_quick_succession(trial, proxy):
    fault = proxy.inject("one_write_a_second", "PUT", "/latest")
    for step in range(8):
        trial.publish(step)
    assert fault.matched == 8
    headers = {name for request in proxy.requests for name in request.headers}
    assert "x-amz-content-sha256" in headers and not any("checksum" in name for name in headers)
    trial.assert_history(*range(8))


@pytest.mark.parametrize("name", ["429", "500", "503", "reset", "stall"])
def test_passing_faults_are_retried(pulse, remote, trial, proxy, name):
    settings = remote.settings(proxy.url, PULSE_STORE_STALL_TIMEOUT="0.5")
    places = [("PUT", "data/"), ("PUT", "versions/"), ("GET", "data/"), ("GET", "versions/")]
    faults = [proxy.inject(name, method, place, times=1) for method, place in places]
    pulse(*trial.publishing(0), **settings)
    pulse(*trial.pulling, **settings)
    assert [fault.fired for fault in faults] == [1] * 4 and trial.holds(0)


def test_a_follower_sits_out_an_outage(pulse, remote, trial, proxy, tmp_path):
    def status():
        return json.loads((tmp_path / "status").read_text())

    trial.publish(0)
    options = ("--follow", "--poll", 0.02, "--status-file", "status", "--json")
    follower = pulse.start(*trial.pulling, *options, **remote.proxied)
    follower.wait_for_version(0)
    proxy.inject("503")
    follower.wait_for(lambda: status()["state"] == "retrying")
    pulse(*trial.publishing(1), **remote.direct)
    assert "503" in status()["last_error"]["message"] and trial.holds(0)
    proxy.reset()
    follower.wait_for_version(1)
    assert trial.holds(1)


@only_s3
def test_a_follower_reads_new_credentials_when_its_token_expires(pulse, remote, trial, tmp_path):
    def issue(name):
        key = remote.proxy.keys[name] = servers.Key(name, f"secret-{name}", f"token-{name}")
        (tmp_path / "next").write_text(
            f"[default]\naws_access_key_id = {key.id}\n"
            f"aws_secret_access_key = {key.secret}\naws_session_token = {key.token}\n"
        )
        (tmp_path / "next").replace(tmp_path / "credentials")

    trial.publish(0)
    issue("old")
    settings = remote.settings(
        remote.proxy.url, servers.Key("", ""), AWS_SHARED_CREDENTIALS_FILE="credentials"
    )
    follower = pulse.start(*trial.pulling, "--follow", "--poll", 0.02, "--json", **settings)
    follower.wait_for_version(0)
    remote.proxy.keys["old"] = servers.Key("old", "secret-old", "token-old", expires=0)
    follower.wait_for(lambda: "ExpiredToken" in follower.stderr)
    issue("new")
    trial.publish(1)
    follower.wait_for_version(1)
    assert "secret-" not in follower.stderr and "token-" not in follower.stderr


def test_a_skewed_clock_is_named(pulse, remote, trial, proxy):
    proxy.inject("skewed_clock")
    for command in (trial.publishing(0), trial.pulling):
        assert "clock" in pulse.fails(*command, code="denied", **remote.proxied)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_a_stalled_transfer(pulse, remote, trial, proxy, how):
    settings = remote.settings(proxy.url, PULSE_STORE_STALL_TIMEOUT="3600")
    trial.publish(0)
    for method, command in [("PUT", trial.publishing(1)), ("GET", trial.pulling)]:
        fault = proxy.inject("stall", method, "data/")
        process = pulse.start(*command, **settings)
        process.wait_for(lambda fault=fault: fault.fired, "the stall")
        assert process.stop(how) == 1 and "interrupted" in process.stderr
    proxy.reset()
    trial.publish(2)
    trial.assert_history(0, 2)
