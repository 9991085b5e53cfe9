"""The trainer with an adapter, with several ranks, and as one of several sites."""

import json
import multiprocessing
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch
import torch_processes  # noqa: F401 (it has the fork server import PyTorch)
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, MiniMaxM2Config

import pulse_rl
from pulse_rl import InvalidArgumentError

from ..tiny_policy import SHAPE, save_tiny_policy, tiny_config, with_parameters_made_in_fp32
from .cluster import Cluster, wait_until
from .test_processes import run_role

LORA = {"lora.rank": 4, "grpo.lr": 1e-2}
OTHERS = ("worker", "validator")


def log_of(cluster):
    file = cluster.folder / "state/trainer/log.jsonl"
    lines = file.read_text().split("\n")[1:-1] if file.exists() else []
    return list(map(json.loads, lines))


def logged(cluster, key):
    return {line["step"]: line[key] for line in log_of(cluster) if key in line}


def stop(trainer):
    trainer.stopping.set()
    trainer.run()


def check_on_policy(cluster):
    """With every ratio at 1, the advantages of a group cancel in the loss."""
    assert set(logged(cluster, "rejected_share").values()) == {0}
    assert max(map(abs, logged(cluster, "loss").values())) < 1e-5
    assert max(logged(cluster, "grad_norm").values()) > 0
    assert len(set(logged(cluster, "digest").values())) > 2


def test_an_adapter_is_served_merged_and_resumed(cluster):
    cluster.settings |= LORA | {"trainer.eval_every": 0, "windows.open": 1}
    cluster.start(*OTHERS, "trainer")
    cluster.run_windows(1)
    cluster.stop("trainer")  # As in a crash before the first checkpoint.
    trainer = cluster.start("trainer")
    assert trainer.step == 0
    cluster.run_windows(3)
    check_on_policy(cluster)
    stop(trainer)
    digest = cluster.newest_window().digest

    cluster.stop("trainer")
    assert cluster.start("trainer").step == 3 and cluster.newest_window().digest == digest
    cluster.stop("trainer")
    for folder in (cluster.folder / "state/trainer").glob("checkpoint-*"):
        shutil.rmtree(folder)
    with pytest.raises(InvalidArgumentError, match="no checkpoint has its adapter"):
        cluster.start("trainer")


def with_saved_buffers():
    sizes = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 16}
    counts = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 2}
    return MiniMaxM2Config(num_experts_per_tok=2, **sizes, **counts, **SHAPE)


@pytest.mark.parametrize("changes", [{}, LORA])
@pytest.mark.parametrize("kind", [with_saved_buffers, with_parameters_made_in_fp32])
def test_a_model_is_served_in_the_dtypes_that_a_worker_loads(cluster, kind, changes):
    model = save_tiny_policy(cluster.folder / "other", kind())
    cluster.settings |= changes | {"model.name": str(model), "trainer.eval_every": 0}
    cluster.start(*OTHERS, "trainer", changes={"worker.audit": True})
    assert [line["accepted"] for line in cluster.run_windows(2)] == [16, 16]


def run_rank(variables, arguments, log):
    os.environ.clear()  # The fork server's is that of whichever test started it.
    os.environ.update(variables)
    run_role(arguments, log)


class Ranks:
    """A trainer's processes, with the environment that torchrun would give them."""

    def __init__(self, cluster, count, stack, files=None):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        shared = {"WORLD_SIZE": count, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        files = files or [shutil.copy(cluster.config().file, cluster.folder / "ranks.toml")] * count
        self.cluster, self.processes = cluster, []
        self.logs = [cluster.folder / f"rank-{rank}.log" for rank in range(count)]
        for rank, (file, log) in enumerate(zip(files, self.logs, strict=True)):
            variables = (
                os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank, "GLOO_SOCKET_IFNAME": "lo"}
            )
            arguments = ["trainer", str(file), f"--key={cluster.key_file('trainer')}"]
            process = multiprocessing.get_context("forkserver").Process(
                target=run_rank, args=({k: str(v) for k, v in variables.items()}, arguments, log)
            )
            log.touch()
            process.start()
            stack.callback(process.kill)
            self.processes.append(process)

    def has_reached(self, step):
        assert all(p.is_alive() for p in self.processes), [log.read_text() for log in self.logs]
        return step in logged(self.cluster, "window")

    def run_to(self, step):
        self.cluster.run_until(lambda: self.has_reached(step), *OTHERS)

    def end(self, number=None):
        for process in self.processes if number else ():
            os.kill(process.pid, number)
        for process in self.processes:
            process.join(90)
        return [process.exitcode for process in self.processes]


@pytest.fixture
def stack():
    with ExitStack() as made:
        yield made


@pytest.mark.parametrize("changes", [{}, pytest.param(LORA, marks=pytest.mark.slow)])
def test_ranks_train_stop_and_hand_the_run_to_another_number(cluster, stack, changes):
    cluster.settings |= changes | {"trainer.save_every": 2, "task.validation_size": 7}
    cluster.start(*OTHERS)
    ranks = Ranks(cluster, 2, stack)
    ranks.run_to(3)
    assert ranks.end(signal.SIGTERM) == [0, 0] and ranks.logs[1].read_text() == ""
    check_on_policy(cluster)
    assert list(logged(cluster, "pass_at_1")) == [0]
    digest = cluster.newest_window().digest

    trainer = cluster.start("trainer")
    assert trainer.step == 3 and cluster.newest_window().digest == digest
    assert {float(state["step"]) for state in trainer.learner.optimizer.state.values()} == {3}


@pytest.mark.slow
def test_the_death_of_a_rank_ends_the_others_and_the_run_goes_on_with_three(cluster, stack):
    cluster.settings |= {"trainer.save_every": 2, "trainer.eval_every": 0}
    cluster.start(*OTHERS)
    ranks = Ranks(cluster, 2, stack)
    ranks.run_to(3)
    digest = logged(cluster, "digest")[2]
    ranks.processes[1].kill()
    cluster.run_until(lambda: not ranks.processes[0].is_alive(), *OTHERS)
    assert ranks.end() == [1, -signal.SIGKILL] and "error: lost rank 1" in ranks.logs[0].read_text()

    ranks = Ranks(cluster, 3, stack)
    ranks.run_to(5)
    assert "resuming from step 2" in ranks.logs[0].read_text()
    assert [v.digest for v in pulse_rl.log(cluster.config().stream) if v.step == 2] == [digest] * 2
    ranks.processes[0].kill()
    assert ranks.end() == [-signal.SIGKILL, 1, 1]


@pytest.mark.slow
def test_ranks_outlast_an_outage_and_save_during_one(cluster, faulty_s3, stack, monkeypatch):
    monkeypatch.setenv("PULSE_STORE_ATTEMPTS", "2")
    monkeypatch.setenv("PULSE_STORE_BACKOFF", "0.01")
    bucket, proxy = faulty_s3
    cluster.settings |= {"bucket": bucket, "poll": 0.1, "trainer.eval_every": 0}
    cluster.start(*OTHERS)
    stack.callback(cluster.stop, *OTHERS)
    ranks = Ranks(cluster, 2, stack)
    ranks.run_to(1)
    outage = proxy.inject("503", "PUT", "/run/weights/", times=8)
    ranks.run_to(3)
    assert outage.fired == 8
    check_on_policy(cluster)

    stall = proxy.inject("stall", "PUT", "/run/weights/data")
    cluster.run_until(lambda: stall.fired, *OTHERS)
    assert ranks.end(signal.SIGTERM) == [0, 0]
    assert (cluster.folder / "state/trainer/checkpoint-4").is_dir()


@pytest.mark.slow
def test_ranks_measure_what_one_does_and_resume_from_the_stream(cluster, stack):
    config = tiny_config()
    config.initializer_range = 0.3  # So that each prompt has a response of its own.
    model = save_tiny_policy(cluster.folder / "varied", config)
    rows = ({"prompt": f"{a}+{a % 7}"} for a in range(55))
    (cluster.folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (cluster.folder / "mine.py").write_text(
        "def f(prompts, completions):\n"
        "    if len(prompts) == 1:\n"
        "        print(repr((prompts, completions)), file=open('seen', 'a'))\n"
        "    return [text.count('1') for text in completions]\n"
    )
    cluster.settings |= {"model.name": str(model), "task.data": "rows.jsonl"}
    cluster.settings |= {"task.reward": "mine:f", "sampling.max_new_tokens": 4}
    cluster.settings |= {"sampling.sampling_batch": 4, "trainer.save_every": 0}
    # The trainer's masters are then the served weights, which are all that the stream holds.
    cluster.settings |= {"trainer.eval_every": 2, "model.weights": "bf16"}
    cluster.start(*OTHERS, "trainer")
    cluster.run_windows(2)
    digest = cluster.newest_window().digest
    cluster.stop("trainer")
    alone = (cluster.folder / "seen").read_text().splitlines()[-11:]
    assert len({line.partition("], ")[2] for line in alone}) > 3

    (cluster.folder / "seen").unlink()
    ranks = Ranks(cluster, 2, stack)
    wait_until(lambda: "step 2: held-out" in ranks.logs[0].read_text())
    assert ranks.end(signal.SIGTERM) == [0, 0]
    assert (cluster.folder / "seen").read_text().splitlines() == alone
    assert [v.digest for v in pulse_rl.log(cluster.config().stream) if v.step == 2] == [digest] * 2


@pytest.mark.slow
@pytest.mark.parametrize("mistake", ["other weights", "no model", "no key"])
def test_a_mistake_on_any_rank_is_reported_once(cluster, stack, mistake):
    other = save_tiny_policy(cluster.folder / "other", seed=1)
    first, second, message = {
        "other weights": ({}, {"model.name": str(other)}, "differ in the weights of model.name"),
        "no model": ({}, {"model.name": "workers"}, "rank 1 failed: .* model.name is wrong"),
        "no key": ({"keys.validators": "workers"}, {}, "keys.validators holds no key"),
    }[mistake]
    files = [
        shutil.copy(cluster.config(changes).file, cluster.folder / f"{rank}.toml")
        for rank, changes in enumerate((first, second))
    ]
    ranks = Ranks(cluster, 2, stack, files)
    assert ranks.end() == [2, 0]
    assert re.search(message, ranks.logs[0].read_text()) and ranks.logs[1].read_text() == ""


@pytest.mark.slow
def test_ctrl_c_ends_a_trainer_that_waits_for_a_rank_to_load(cluster, stack):
    (cluster.folder / "slow.py").write_text(
        "import os, pathlib, time\n"
        "from pulse_rl._rl.tasks.arithmetic import Arithmetic\n"
        "class Slow(Arithmetic):\n"
        "    def __init__(self, *_, **__):\n"
        "        super().__init__()\n"
        "        while os.environ['RANK'] == '1' and not (HERE / 'go').exists():\n"
        "            time.sleep(0.1)\n"
        "HERE = pathlib.Path(__file__).parent\n"
    )
    cluster.settings |= {"task.task": "slow:Slow"}
    ranks = Ranks(cluster, 2, stack)
    wait_until(lambda: "loading" in ranks.logs[0].read_text())
    time.sleep(5)  # Nothing shows that rank 0 has loaded, and it may be stopped earlier too.
    os.kill(ranks.processes[0].pid, signal.SIGINT)
    ranks.processes[0].join(20)
    exit_code = ranks.processes[0].exitcode
    (cluster.folder / "go").touch()
    assert (exit_code, ranks.end()) == (0, [0, 1]), [log.read_text() for log in ranks.logs]


@pytest.mark.slow
def test_torchrun_starts_it_and_ctrl_c_saves_it(cluster):
    cluster.start(*OTHERS)
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += ["-m", "pulse_rl", "trainer", cluster.config().file]
    command += ["--key", cluster.key_file("trainer")]
    with subprocess.Popen(command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}) as process:
        try:
            cluster.run_until(lambda: logged(cluster, "window"), *OTHERS)
            cluster.run_until(lambda: 2 in logged(cluster, "window"), *OTHERS)
        finally:
            process.send_signal(signal.SIGINT)
    folder = cluster.folder / "state/trainer/checkpoint-2"
    saved = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    assert pulse_rl.digest(saved) == logged(cluster, "digest")[2]


@pytest.fixture
def sites(tmp_path, model, stack):
    trust = tmp_path / "trust"
    trust.mkdir()
    made = []
    for name in "ab":
        (tmp_path / name).mkdir()
        site = stack.enter_context(Cluster(tmp_path / name, model))
        shutil.copy(f"{site.key_file('trainer')}.pub", trust / f"{name}.pub")
        site.settings |= {"loco.store": "../store", "loco.trust": "../trust", "loco.sync_every": 2}
        site.settings |= {"loco.quorum": 2, "loco.timeout": 60, "task.validation_size": 4}
        site.settings |= {"trainer.save_every": 1, "trainer.eval_every": 1}
        site.start(*OTHERS)
        made.append(site)
    return made


def load_models(site):
    """Two threads must not be in `from_pretrained` at once."""
    window = wait_until(site.newest_window)
    for name in OTHERS:
        site.nodes[name].member.feed.refresh()
        site.nodes[name].member.sampler(window)


def saved_weights(site, step):
    (file,) = (site.folder / f"state/trainer/checkpoint-{step}").glob("*.safetensors")
    return load_file(file)


@pytest.mark.parametrize("changes", [{}, pytest.param(LORA, marks=pytest.mark.slow)])
def test_two_sites_share_their_weights_at_each_round(sites, changes):
    def train(site):
        site.run_until(lambda: 3 in logged(site, "window"))
        stop(site.nodes["trainer"])

    for site in sites:
        site.settings |= changes
        site.start("trainer")
        load_models(site)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(train, sites))
    first, second = (logged(site, "digest") for site in sites)
    assert [first[step] == second[step] for step in range(4)] == [True, False, True, False]
    for site in sites:
        check_on_policy(site)
        assert logged(site, "loco_replicas") == {2: 2}
        assert list(logged(site, "pass_at_1")) == [0, 2]
        assert not (site.folder / "state/trainer/checkpoint-1").exists()
    last = saved_weights(sites[0], 3)
    torch.testing.assert_close(saved_weights(sites[1], 3), last, rtol=0, atol=0)

    # One that comes back with an older checkpoint takes the run's newest weights.
    for site in sites:
        site.stop("trainer")
    shutil.rmtree(sites[1].folder / "state/trainer/checkpoint-3")
    assert [site.start("trainer").step for site in sites] == [3, 2]
    assert len({site.newest_window().digest for site in sites} - {first[2], first[3]}) == 1


@pytest.mark.slow
@pytest.mark.parametrize(("changes", "counts"), [({}, (2, 2)), (LORA, (2, 1))])
def test_sites_may_be_sharded(sites, stack, changes, counts):
    for site in sites:
        site.settings |= changes
    jobs = [Ranks(site, count, stack) for site, count in zip(sites, counts, strict=True)]
    for site in sites:
        load_models(site)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda job: job.run_to(2), jobs))
        assert list(pool.map(lambda job: set(job.end(signal.SIGTERM)), jobs)) == [{0}, {0}]
    first, second = (logged(site, "digest") for site in sites)
    assert [first[step] == second[step] for step in range(3)] == [True, False, True]
    assert all(logged(site, "loco_replicas") == {2: 2} for site in sites)


@pytest.mark.slow
def test_a_site_whose_adapter_means_something_else_is_refused(sites):
    sites[0].start("trainer", changes=LORA)
    with pytest.raises(InvalidArgumentError, match="frozen weights"):
        sites[1].start("trainer", changes=LORA | {"lora.alpha": 8})
    assert sites[1].start("trainer", changes=LORA).step == 0
