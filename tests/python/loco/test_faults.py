import logging
import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch_processes import run_ranks, run_scripts

from pulse_rl._ranks.link import Link

from .training import Replica, failure_of, new_model

EXAMPLE = Path(__file__).parents[3] / "examples/loco_trainer.py"
CULPRIT = 1


class FaultyLink(Link):
    """The transport of every LoCo in these tests. Each case sets what goes wrong in it."""

    fault = None

    def exchange(self, parts, ranks):
        is_round = parts[0][:7].tobytes() == b"PULSELO"
        if self.fault == "short timeout":
            self.timeout = 0.3
        if is_round and self.fault == "no memory":
            raise MemoryError
        arrived = super().exchange(parts, ranks)
        if is_round and self.fault == "damage":
            arrived[2][0][-20] ^= 1
        return arrived


def failed_round(rank, spoil):
    """The error of the second round, and whether it left everything as it was."""
    replica = Replica(rank)
    with replica.unflushed(), pytest.MonkeyPatch.context() as patch:
        replica.train(range(5))
        if rank == CULPRIT:
            spoil(replica, patch)
        before = replica.digests()
        return failure_of(replica.loco.sync), replica.digests() == before


def diverged_round(rank, value):
    """What the second round said and merged, and the weights after it and after one more."""
    replica = Replica(rank, mode="dense")
    with replica.loco, mock.patch.object(logging.getLogger("pulse_rl"), "warning") as warning:
        replica.train(range(5))
        if rank == CULPRIT:
            replica.model[1].bias.detach()[7] = value
            replica.optimizer.state[replica.model[1].bias]["exp_avg"].fill_(value)
        replica.loco.sync()
        said, done = str(warning.call_args), replica.loco.last_round
        replica.train(range(5, 8))
    largest = replica.model[1].bias.abs().max().item()
    return said, done.replicas, replica.loco.last_round.replicas, largest


def all_diverged(rank):
    replica = Replica(rank)
    with replica.loco:
        replica.train(range(2))
        before = replica.digests()["theta"]
        replica.model[1].bias.detach()[7] = torch.nan
        return failure_of(replica.loco.sync), replica.digests()["theta"] == before


def lost_disk(rank):
    saved = Replica(rank).run(range(6)).save()
    replica = Replica(rank) if rank == CULPRIT else Replica(rank).load(saved)
    start = replica.run([]).digests()
    return start["theta"], start["momentum"], replica.run(range(6, 9)).digests()["weights"]


def damage_what_arrives(_, patch):
    patch.setattr(FaultyLink, "fault", "damage")


def damage_theta(replica, _):
    replica.loco.state_dict()["theta"]["1.bias"][0] += 1e-6


def retried_round(rank):
    replica = Replica(rank)
    with replica.unflushed():
        replica.train(range(2))
        with pytest.MonkeyPatch.context() as patch:
            if rank == CULPRIT:
                damage_what_arrives(replica, patch)
            failure = failure_of(lambda: replica.train([2]))
        replica.loco.sync()
    return "checksum" in failure and replica.digests() == Replica(rank).run(range(3)).digests()


def damaged_momentum(rank):
    replica = Replica(rank)
    with replica.unflushed():
        if rank == CULPRIT:
            replica.loco.state_dict()["momentum"]["1.bias"][0] = 1
        return failure_of(lambda: replica.train(range(3))), failure_of(replica.loco.state_dict)


def failed_start(rank, change=None, **options):
    model = new_model()
    if rank == CULPRIT and change:
        change(model)
    return failure_of(lambda: Replica(rank, model, **(options if rank == CULPRIT else {})).run([]))


def mixed_checkpoints(rank):
    saved = [Replica(rank).run(range(steps)).save() for steps in (3, 6)]
    return failure_of(lambda: Replica(rank).load(saved[rank == CULPRIT]).run([]))


def state_of_rank_0(rank):
    saved = [Replica(rank).run(range(3)).save()]
    dist.broadcast_object_list(saved)
    return failure_of(lambda: Replica(rank).load(saved[0]))


def skipped_step(rank, steps):
    """As GradScaler skips one. The run is also saved and resumed while the counts differ."""
    first = Replica(rank, mode="paper").run(range(rank == CULPRIT, 2))
    replica = Replica(rank, mode="paper").load(first.save())
    with replica.unflushed():
        replica.train(range(2, steps))
        replica.loco.sync()
    return replica.loco.rounds, replica.loco.local_steps, replica.digests()["weights"]


def no_room_to_receive(rank):
    replica = Replica(rank, mode="dense")
    try:
        with (
            replica.unflushed(),
            mock.patch.object(FaultyLink, "fault", rank == CULPRIT and "no memory"),
        ):
            return failure_of(lambda: replica.train(range(3)))
    except MemoryError:
        return "MemoryError"


def under_ddp(rank):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    return failure_of(lambda: Replica(rank, model))


def silent_rank(rank):
    replica = Replica(rank)
    # The timeout is short only inside the block, as a slow machine may take longer to connect.
    with replica.unflushed(), mock.patch.object(FaultyLink, "fault", "short timeout"):
        failure = "" if rank == CULPRIT else failure_of(lambda: replica.train(range(3)))
        dist.barrier()
    return failure


def absent_rank(rank):
    """The questions that this leaves in the store are stale for every later case."""
    failure = "" if rank == CULPRIT else failure_of(lambda: Replica(rank, timeout=0.3))
    dist.barrier()
    return failure


def dead_rank(rank):
    """The timeout is longer than the tests wait for a process."""
    replica = Replica(rank, timeout=3600)
    with replica.unflushed():
        replica.train(range(4))
        before = replica.digests()["theta"]
        dist.barrier()
        if rank == CULPRIT:
            time.sleep(0.2)
            os._exit(0)
        return failure_of(replica.loco.sync), replica.digests()["theta"] == before


def run_faults(rank, results):
    torch.set_num_threads(1)
    mock.patch("pulse_rl._loco.peers.Link", FaultyLink).start()
    found = {
        "absent": absent_rank(rank),
        "nan": diverged_round(rank, torch.nan),
        "infinity": diverged_round(rank, -torch.inf),
        "huge": diverged_round(rank, 5e5),
        "all nan": all_diverged(rank),
        "lost disk": lost_disk(rank),
        "message": failed_round(rank, damage_what_arrives),
        "theta": failed_round(rank, damage_theta),
        "retried": retried_round(rank),
        "momentum": damaged_momentum(rank),
        "mode": failed_start(rank, mode="paper"),
        "period": failed_start(rank, sync_every=4),
        "bad option": failed_start(rank, gain=-1),
        "shape": failed_start(rank, lambda model: model.append(torch.nn.Linear(101, 2))),
        "dtype": failed_start(rank, lambda model: model.bfloat16()),
        "values": failed_start(rank, lambda model: model[1].bias.detach().add_(1e-7)),
        "frozen values": failed_start(rank, lambda model: model[2].bias.add_(1e-7)),
        "checkpoints": mixed_checkpoints(rank),
        "state": state_of_rank_0(rank),
        "early end": failure_of(lambda: Replica(rank).run(range(2 if rank == CULPRIT else 3))),
        "skipped": [skipped_step(rank, steps) for steps in (3, 4)],
        "same steps": failure_of(lambda: Replica(0).run(range(3))),
        "ddp": under_ddp(rank),
        "memory": no_room_to_receive(rank),
        "silent": silent_rank(rank),
    }
    torch.save(found, results / str(rank))
    return dead_rank(rank)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    results = tmp_path_factory.mktemp("faults")
    deaths = run_ranks(3, run_faults, results)
    return [{**torch.load(results / str(rank)), "dead": deaths[rank]} for rank in range(3)]


@pytest.mark.parametrize(
    ("case", "pattern"),
    [
        ("all nan", "InvalidArgumentError.*1.bias. holds a NaN.*no replica is healthy"),
        ("message", "CorruptError.*message of replica 2.*checksum"),
        ("theta", "WrongBaseError.*started round 2 from different weights"),
    ],
)
def test_a_bad_round_fails_on_every_rank_and_changes_nothing(ranks, case, pattern):
    for found in ranks:
        failure, unchanged = found[case]
        assert re.match(pattern, failure)
        assert unchanged


@pytest.mark.parametrize(
    ("case", "words"), [("nan", "holds a NaN"), ("infinity", "an infinity"), ("huge", "5e+05")]
)
def test_a_replica_that_diverges_is_named_and_starts_again(ranks, case, words):
    for found in ranks:
        said, merged, merged_next, largest = found[case]
        assert f"'round 2', {CULPRIT}" in said
        assert words in said
        assert (merged, merged_next) == (2, 3)
        assert largest < 1


def test_a_replica_with_no_state_starts_from_the_others(ranks):
    assert len({found["lost disk"] for found in ranks}) == 1


def test_a_round_with_a_damaged_message_can_be_run_again(ranks):
    assert all(found["retried"] for found in ranks)


def test_the_digest_catches_replicas_that_end_apart(ranks):
    for found in ranks:
        failure, saving = found["momentum"]
        assert "ended the round with different weights" in failure
        assert "restore the model" in saving


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("mode", "ranks 0 and 1 differ in their settings: mode is tuned on one and paper"),
        ("period", "sync_every is 3 on one and 4 on the other"),
        ("bad option", "gain must be above 0"),
        ("shape", "3.weight is absent on one and float32[2, 101] on the other"),
        ("dtype", "0.weight is float32[101, 90] on one and bfloat16[101, 90]"),
        ("values", "ranks 0 and 1 start from different values of '1.bias'"),
        ("frozen values", "different values of '2.bias'"),
        ("ddp", "wrapped in DistributedDataParallel"),
        ("same steps", "took identical steps"),
        ("checkpoints", "rank 0 is at round 1, and rank 1 at round 2"),
    ],
)
def test_replicas_that_differ_are_refused_on_every_rank(ranks, case, words):
    for found in ranks:
        assert words in found[case]


def test_ranks_that_took_unequal_steps_resume_and_end_identical(ranks):
    assert [run[:2] for run in ranks[0]["skipped"]] == [(1, 0), (2, 0)]
    assert all(found["skipped"] == ranks[0]["skipped"] for found in ranks)


def test_a_rank_with_no_memory_for_the_messages_says_so(ranks):
    assert ranks[CULPRIT]["memory"] == "MemoryError"


def test_the_state_of_another_rank_is_refused(ranks):
    assert "saved by replica 0 of 3, and this is replica 2 of 3" in ranks[2]["state"]


@pytest.mark.parametrize(
    ("case", "pattern"),
    [
        ("absent", r"rank \d did not join within 0.3 s"),
        ("early end", r"rank 0 came to round 1 and rank 1 came to close"),
        ("memory", r"lost rank"),
        ("silent", r"lost rank \d.*silent for 0.3 s"),
    ],
)
def test_a_missing_rank_is_an_error_on_the_others(ranks, case, pattern):
    for found in ranks[::2]:
        assert re.match("UnavailableError: " + pattern, found[case])


def test_a_dead_rank_is_noticed_long_before_the_timeout(ranks):
    for found in ranks[::2]:
        failure, unchanged = found["dead"]
        assert failure.startswith("UnavailableError: lost rank")
        assert unchanged


KILL_ONCE = f"""
import itertools, os, runpy, sys
from torch.optim.optimizer import register_optimizer_step_pre_hook

steps = itertools.count(1)
if (os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]) == ("1", "0"):
    register_optimizer_step_pre_hook(
        lambda *_: os.kill(os.getpid(), {signal.SIGKILL:d}) if next(steps) == 35 else None
    )
runpy.run_path({str(EXAMPLE)!r}, run_name="__main__")
"""


@pytest.mark.slow
def test_torchrun_restarts_from_the_last_checkpoint_after_kill_9(tmp_path):
    (tmp_path / "kill_once.py").write_text(KILL_ONCE)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    # The workers are forked from torchrun, so that PyTorch is imported once and not five times.
    launch = "import torch._dynamo, torch.distributed.run as run; run.main()"
    torchrun = [sys.executable, "-c", launch, "--run-path", "--start-method=fork"]
    torchrun += ["--nproc-per-node=2", "--max-restarts=1"]
    loopback = [
        "--rdzv-backend=c10d",
        f"--rdzv-endpoint=127.0.0.1:{port}",
        "--local-addr=127.0.0.1",
    ]
    settings = {"GLOO_SOCKET_IFNAME": "lo", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    broken = subprocess.run(
        [
            *torchrun,
            *loopback,
            "--rdzv-conf=is_host=1",
            tmp_path / "kill_once.py",
            tmp_path / "broken",
        ],
        env=os.environ | settings,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert broken.returncode == 0, broken.stderr
    assert "rank 1 resumes from step 20" in broken.stdout

    unbroken, _ = run_scripts(*[[EXAMPLE, tmp_path / "unbroken"]] * 2)
    expected = re.findall(r"digest (\w+)", unbroken)
    assert len(set(expected)) == 10
    # The rounds at steps 24 and 32 run twice.
    assert re.findall(r"digest (\w+)", broken.stdout) == expected[:4] + expected[2:]
