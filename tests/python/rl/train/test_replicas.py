"""`pulse-rl train` with LoCo, in real processes."""

import os
import shutil
from pathlib import Path

import pytest
import torch.distributed as dist
from loco.sites import make_keys, on_threads
from test_connecting import machines, move_to  # noqa: F401 (a fixture)
from torch_processes import run_ranks, run_scripts
from transformers import AutoModelForCausalLM

import pulse_rl
from pulse_rl.__main__ import main

from .runs import arguments, checkpoints, logged, weights

PROGRAM = Path(__file__).with_name("replica.py")
FLAGS = [
    "--steps=8",
    "--sync-every=4",
    "--save-every=3",
    "--keep-checkpoints=0",
    "--lr=1e-5",
    "--eval-every=3",
]


def train_two(model, out, *flags):
    command = [PROGRAM, *arguments(model, out, *FLAGS, "--threads=1", *flags)]
    return run_scripts(command, command)


@pytest.fixture(scope="module")
def unbroken(model, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    printed = train_two(model, out, f"--publish={out}/stream")
    assert [text.count("step ") for text in printed] == [9, 0]
    return out


def test_replicas_train_apart_and_end_each_round_equal(unbroken):
    first, second = unbroken / "rank-0", unbroken / "rank-1"
    assert logged(first)[1] != logged(second)[1]
    assert checkpoints(first) == [4, 8]
    assert [line["step"] for line in logged(first) if "pass_at_1" in line] == [0, 4, 8]
    assert weights(first, 4) == weights(second, 4)
    assert weights(first, 8) == weights(second, 8)
    rounds = [line for line in logged(second) if "loco_round" in line]
    assert [(line["step"], line["loco_round"]) for line in rounds] == [(4, 1), (8, 2)]
    assert 0 < rounds[-1]["loco_share_sent"] < 1


def test_rank_0_publishes_each_round(unbroken):
    versions = pulse_rl.log(unbroken / "stream")
    assert [version.step for version in versions] == [0, 4, 8]
    other = AutoModelForCausalLM.from_pretrained(unbroken / "rank-1" / "checkpoint-8")
    assert versions[-1].digest == pulse_rl.digest(other.bfloat16())


def test_replicas_resume_bit_for_bit_from_the_last_step_that_all_saved(model, unbroken, tmp_path):
    out = shutil.copytree(unbroken, tmp_path / "out")
    shutil.rmtree(out / "rank-1" / "checkpoint-8")

    printed = train_two(model, out, f"--publish={out}/stream")

    assert printed[0].startswith("step 5 ")
    for rank in ("rank-0", "rank-1"):
        assert (out / rank / "set-aside-8").exists() == (rank == "rank-0")
        assert checkpoints(out / rank) == [4, 8]
        assert weights(out / rank, 8) == weights(unbroken / rank, 8)
        assert logged(out / rank) == logged(unbroken / rank)


def test_a_replica_that_lost_its_folder_starts_from_the_others(model, unbroken, tmp_path):
    out = shutil.copytree(unbroken, tmp_path / "out")
    shutil.rmtree(out / "rank-0")
    train_two(model, out, "--steps=10", f"--publish={out}/stream")
    assert checkpoints(out / "rank-0") == [8, 10]
    assert weights(out / "rank-0", 8) == weights(unbroken / "rank-0", 8)
    assert weights(out / "rank-0", 10) == weights(out / "rank-1", 10) != weights(out / "rank-1", 8)


def test_sites_meet_in_a_store_and_one_returns_with_an_empty_disk(model, tmp_path):
    def command(number, *flags):
        own = [f"--store={tmp_path}/store", f"--key={keys[number]}", f"--trust={tmp_path}"]
        return arguments(model, tmp_path / f"site-{number}", *FLAGS, *own, *flags)

    keys = make_keys(tmp_path, 2)
    # In processes, since transformers cannot load two models at once in one.
    together = ["--quorum=2", "--save-every=0", "--threads=1"]
    on_threads(2, lambda number: run_scripts([PROGRAM, *command(number, *together)]))
    first, second = (logged(tmp_path / f"site-{number}") for number in range(2))
    assert [line["loco_replicas"] for line in first if "loco_round" in line] == [2, 2]
    assert first[1] != second[1]
    assert first[-1]["pass_at_1"] == second[-1]["pass_at_1"]

    shutil.rmtree(tmp_path / "site-1")
    assert main(command(1, "--steps=4")) == 0
    assert main(command(1, "--steps=6")) == 0
    rounds = [line["loco_round"] for line in logged(tmp_path / "site-1") if "loco_round" in line]
    assert rounds == [4, 6]  # Rounds 3 and 5 are flushes.


def test_one_process_cannot_resume_the_run_of_two(model, unbroken, capsys):
    assert main(arguments(model, unbroken)) == 2
    assert "start it by torchrun" in capsys.readouterr().err


def train_on_own_machine(rank, namespaces, model, out):
    dist.destroy_process_group()
    move_to(namespaces[rank])
    del os.environ["GLOO_SOCKET_IFNAME"]
    # The port is free in a new namespace.
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="10.0.0.1", MASTER_PORT="29500")
    return main(arguments(model, out, "--steps=1", "--sync-every=1", "--loco-timeout=60"))


def test_replicas_connect_where_host_names_resolve_to_loopback(machines, model, tmp_path):  # noqa: F811
    assert run_ranks(2, train_on_own_machine, machines, model, tmp_path) == [0, 0]
    assert weights(tmp_path / "rank-0", 1) == weights(tmp_path / "rank-1", 1)
