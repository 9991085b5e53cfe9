"""Replicas, channels, status and metrics, from Python."""

import logging
import os
import queue
import re
from concurrent.futures import ThreadPoolExecutor
from urllib.error import URLError

import numpy as np
import pytest

import pulse_rl
from harness import wait_until
from harness.metrics import samples_in, scrape


def weights(version):
    return {"w": np.array([version, *range(63)], np.float32)}


@pytest.fixture
def publish(publisher_for):
    publisher = publisher_for()
    return lambda *versions: [publisher.publish(weights(each)).wait() for each in versions]


def test_a_subscriber_follows_a_channel_through_a_replica(stream, publish, tmp_path):
    replica, changes = tmp_path / "replica", queue.Queue()
    publish(0, 1, 2)
    assert pulse_rl.copy(stream, replica).newest == pulse_rl.log(stream)[-1]
    model = weights(9)
    with (
        ThreadPoolExecutor(1) as pool,
        pulse_rl.Copier(stream, replica) as copier,
        pulse_rl.Subscriber([replica, stream], channel="prod", poll=0.01) as subscriber,
    ):
        running = pool.submit(copier.run, poll=0.01, on_change=changes.put)
        for version in (2, 1):
            pulse_rl.pin(stream, version, "prod", move=True)
            subscriber.stage(timeout=120).apply_to(model)
            np.testing.assert_array_equal(model["w"], weights(version)["w"])
        with pytest.raises(pulse_rl.TimedOutError):
            subscriber.stage(timeout=0)
        status = pulse_rl.status(replica)
    assert running.result() is None
    assert "prod" in [name for change in changes.queue for name in change.pins]
    assert (status.writer, status.source_version, status.pins) == ("copier", 2, {"prod": 1})


def test_a_copiers_callback_raises_through_run(stream, publish, tmp_path):
    publish(0)
    with pulse_rl.Copier(stream, tmp_path / "replica") as copier, pytest.raises(ZeroDivisionError):
        copier.run(on_change=lambda report: 1 / report.newest.version)


def test_a_puller_passes_over_nan(stream, publish, tmp_path):
    publish(0, 1, np.nan)
    assert pulse_rl.pull(stream, tmp_path / "out", skip_non_finite=True).version == 1
    assert pulse_rl.pull(stream, tmp_path / "out").version == 2


def test_status_shows_the_trainer_and_what_a_subscriber_has_committed(stream, publisher_for):
    publisher = publisher_for()
    publisher.publish(weights(0)).wait()
    with pulse_rl.Subscriber(stream, report_to=stream) as subscriber:
        subscriber.stage().commit()
        publisher.publish(weights(1)).wait()
        subscriber.stage()
        assert pulse_rl.status(stream).writer == "trainer"
    publisher.close()
    status = pulse_rl.status(stream)
    (follower,) = status.followers
    assert (status.writer, status.newest.version) == ("none", 1)
    assert (follower.state, follower.version, follower.lag_versions) == ("stopped", 0, 1)
    assert str(os.getpid()) in follower.name


def test_the_objects_of_a_process_share_an_address_until_the_last_closes(stream, tmp_path, caplog):
    caplog.set_level(logging.INFO, "pulse_rl")
    address = "127.0.0.1:0"
    with (
        pulse_rl.Publisher(stream, metrics=address) as publisher,
        pulse_rl.Subscriber(stream, metrics=address, name="a") as subscriber,
        pulse_rl.Puller(stream, tmp_path / "out", metrics=address, name="b") as puller,
    ):
        (url,) = set(re.findall(r"http://\S+", caplog.text))
        publisher.publish(weights(0)).wait()
        puller.pull()
        publisher.publish(weights(np.inf), anchor=True)
        publisher.flush()
        update = subscriber.stage()
        assert samples_in(scrape(url), follower="a")["pulse_follower_ready"] == 0
        update.commit()
        text = scrape(url)
        with pytest.raises(pulse_rl.InvalidArgumentError, match="already exports"):
            pulse_rl.Subscriber(stream, metrics=address, name="a")
    assert samples_in(text, follower="a")["pulse_follower_version"] == 1
    assert samples_in(text, follower="b")["pulse_follower_version"] == 0
    sent = samples_in(re.sub(r".*pulse_follower_.*\n", "", text))
    assert sent["pulse_publisher_versions_total"] == 2
    assert sent["pulse_publisher_anchor_version"] == sent["pulse_publisher_non_finite_weights"] == 1
    with pytest.raises(URLError):
        scrape(url)


def test_a_forked_child_leaves_the_reports_and_metrics_alone(stream, publish, tmp_path):
    publish(0)
    file = tmp_path / "pulse.prom"
    subscriber = pulse_rl.Subscriber(stream, report_to=stream, metrics=file)
    subscriber.stage().commit()
    if (child := os.fork()) == 0:
        del subscriber
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    (follower,) = wait_until(lambda: pulse_rl.status(stream).followers)
    assert follower.state != "stopped"
    subscriber.close()
    assert samples_in(file.read_text())["pulse_follower_version"] == 0


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"metrics": 9400}, "metrics is text"),
        ({"report_to": ""}, "report_to is text"),
        ({"channel": "a/b"}, "cannot name a pin"),
    ],
)
def test_bad_options_are_refused(stream, options, cause):
    with pytest.raises(pulse_rl.InvalidArgumentError, match=cause):
        pulse_rl.Subscriber(stream, **options)
    with pytest.raises(pulse_rl.InvalidArgumentError, match="places is empty"):
        pulse_rl.Subscriber([])
