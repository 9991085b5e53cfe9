"""A follower in a fleet: replicas, channels, reports and metrics."""

import shutil

import torch

import pulse_rl
from harness import wait_until
from harness.metrics import samples_in
from pulse_rl.integrations import Follower

from .following import running
from .mock_engines import MockVllm
from .test_in_place import ToyPolicy
from .toy_engine import ToyServer


def test_it_follows_a_channel_through_replicas_and_reports(policy, stream, tmp_path):
    replica, reports, metrics = (tmp_path / name for name in ("replica", "reports", "pulse.prom"))
    for _ in range(3):
        policy.step()
    pulse_rl.pin(stream, 2, "prod")
    pulse_rl.copy(stream, replica)
    shutil.rmtree(next(replica.glob("data/000000000001-*")))

    def reported():
        followers = pulse_rl.status(stream, reports=reports).followers
        return [(each.name, each.state, each.channel, each.version) for each in followers]

    options = {"folder": tmp_path / "pulled", "report_to": reports, "metrics": metrics}
    with MockVllm() as engine:
        follower = Follower([replica, stream], engine.url, name="vllm-0", poll=0.01, **options)
        with running(follower, pin="prod"):
            wait_until(lambda: reported() == [("vllm-0", "following", "prod", 2)])
            pulse_rl.pin(stream, 1, "prod", move=True)
            pulse_rl.copy(stream, replica)
            wait_until(lambda: follower.version == 1)
    assert reported() == [("vllm-0", "stopped", "prod", 1)]
    values = samples_in(metrics.read_text(), follower="vllm-0")
    assert values["pulse_follower_update_duration_seconds_count"] == 2


def test_it_passes_over_nan(policy, stream, tmp_path):
    policy.step()
    next(iter(policy.weights.values())).view(-1)[0] = torch.nan
    policy.publish()
    with MockVllm() as engine:
        options = {"folder": tmp_path / "pulled", "skip_non_finite": True}
        with Follower(stream, engine.url, **options) as follower:
            assert follower.sync().version == 0


def test_ranks_read_a_list_of_replicas(stream, tmp_path):
    with ToyPolicy(stream) as policy, ToyServer(stream) as server:
        server.source["stream"] = [str(tmp_path / "lost"), str(stream)]
        for _ in range(2):
            server.update(policy.step())
        assert server.holds(policy.weights)
