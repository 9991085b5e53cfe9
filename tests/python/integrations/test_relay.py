"""The relay, between folders that are written and read as prime-rl does."""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import partial
from itertools import count

import pytest
from safetensors.torch import load_file, save_file

import pulse_rl
from harness import wait_until
from pulse_rl.__main__ import main
from pulse_rl.integrations._relay.folders import StepFolders
from pulse_rl.integrations._relay.receiving import FolderReceiver
from pulse_rl.integrations._relay.sending import FolderSender, UnloadableError

from .bases import base_options, holds_no_copy
from .policy import random_weights, same_bits

_clock = count(1)


def weights_at(step, run=0):
    weights = random_weights(seed=0)
    weights["model.norm.weight"][:2] = weights["model.norm.weight"].new_tensor([step, run])
    return weights


def write_shards(folder, weights):
    folder.mkdir(parents=True, exist_ok=True)
    files = {n: f"model-0000{1 + i % 2}-of-00002.safetensors" for i, n in enumerate(weights)}
    for file in set(files.values()):
        save_file({n: weights[n] for n in weights if files[n] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def mark(folder, marker="STABLE"):
    """With times that differ, however coarse the file system's clock is."""
    (folder / marker).touch()
    os.utime(folder / marker, ns=(now := time.time_ns() + next(_clock), now))


def read(folder):
    return {n: t for file in folder.glob("*.safetensors") for n, t in load_file(file).items()}


class Sites:
    def __init__(self, root, publisher, stream):
        self.here, self.there, self._stream = root / "here", root / "there", stream
        self._publisher, self.receiver = publisher, None
        self.restart_sender()
        self.restart_receiver()

    def restart_sender(self):
        folders = StepFolders(f"{self.here}/step_{{step}}", "STABLE")
        self.sender = FolderSender(folders, self._stream, self._publisher)

    def restart_receiver(self):
        if self.receiver:
            self.receiver.close()
        folders = StepFolders(f"{self.there}/step_{{step}}", "STABLE")
        self.receiver = FolderReceiver(folders, 3, partial(pulse_rl.Puller, self._stream))

    def broadcast(self, step, run=0):
        write_shards(self.here / f"step_{step}", weights_at(step, run))
        mark(self.here / f"step_{step}")

    def send(self):
        sent = self.sender.advance() or self.sender.advance()
        return sent and sent[0]

    def relay(self, step, run=0):
        self.broadcast(step, run)
        info = self.send()
        self.receiver.advance()
        assert self.receiver.advance() is None
        assert same_bits(read(self.there / f"step_{step}"), weights_at(step, run))
        return info

    def steps(self, pattern="step_*"):
        found = (path.relative_to(self.there).parts[0] for path in self.there.glob(pattern))
        return sorted(int(name.removeprefix("step_")) for name in found)


@pytest.fixture
def sites(tmp_path, stream, publisher_for):
    sites = Sites(tmp_path, publisher_for(), stream)
    yield sites
    sites.receiver.close()


def test_each_step_arrives_as_a_patch_and_byte_for_byte(sites):
    infos = [sites.relay(step) for step in range(5)]
    assert [(info.step, info.full) for info in infos] == [(s, s == 0) for s in range(5)]
    assert sites.steps() == [2, 3, 4]
    for step in (2, 3, 4):
        for file in (sites.here / f"step_{step}").glob("model*"):
            assert (sites.there / f"step_{step}" / file.name).read_bytes() == file.read_bytes()


def test_a_folder_without_its_marker_is_not_sent(sites):
    sites.relay(0)
    write_shards(sites.here / "step_1", weights_at(1))
    assert sites.send() is None
    mark(sites.here / "step_1")
    assert sites.send().step == 1


def test_a_relay_that_is_behind_goes_to_the_newest_step(sites):
    for step in (8, 9, 10):
        sites.broadcast(step)
    assert sites.send().step == 10
    assert sites.send() is None


def test_a_marker_outlasts_the_next_step_by_one_look(sites):
    sites.relay(0)
    sites.broadcast(1)
    sites.send()
    sites.receiver.advance()
    assert sites.steps("step_*/STABLE") == [0, 1]
    sites.receiver.advance()
    assert sites.steps("step_*/STABLE") == [1]


@pytest.mark.parametrize("trainer_cleans_up", [False, True])
def test_after_a_resume_no_step_of_the_abandoned_run_can_be_loaded(sites, trainer_cleans_up):
    for step in (5, 6, 7):
        sites.relay(step)
    assert sites.steps("step_*/STABLE") == [7]  # So a reader that resumes at 6 waits.
    if trainer_cleans_up:
        shutil.rmtree(sites.here / "step_7")
        assert sites.send() is None
    assert not sites.relay(6).full
    assert (sites.steps(), sites.steps("step_*/STABLE")) == ([5, 6], [6])
    sites.relay(7, run=1)


def test_a_step_that_a_dead_run_left_unpublished_is_not_sent_after_a_resume(sites):
    sites.relay(6)
    sites.broadcast(7)
    sites.restart_sender()
    with pytest.raises(pulse_rl.NotFoundError, match=r"abandoned; .* touch .*step_7/STABLE"):
        sites.send()
    sites.relay(6)
    assert sites.relay(7, run=1).version == 2


def test_a_step_from_before_the_start_is_sent_once_its_marker_is_touched(sites):
    sites.relay(6)
    sites.broadcast(7)
    sites.restart_sender()
    mark(sites.here / "step_7")
    assert sites.send().step == 7


def test_a_sender_may_start_after_a_new_or_a_resumed_trainer(sites):
    for step in (7, 6):
        sites.broadcast(step)
        sites.restart_sender()
        assert sites.send().step == step


def test_a_step_that_is_being_saved_again_is_not_sent_under_its_old_marker(sites):
    sites.relay(3)
    folder = sites.here / "step_3"
    shard = folder / "model-00001-of-00002.safetensors"
    save_file({name: tensor + 1 for name, tensor in load_file(shard).items()}, shard)
    os.utime(shard, ns=(later := (folder / "STABLE").stat().st_mtime_ns + 1, later))
    with pytest.raises(pulse_rl.NotFoundError, match="STABLE is older than the weights"):
        sites.send()
    assert sites.relay(3, run=1).version == 1


def test_a_receiver_that_stops_leaves_no_step_for_a_reader_to_resume_from(sites):
    sites.relay(6)
    sites.broadcast(7)
    sites.send()
    sites.receiver.advance()
    sites.receiver.close()
    assert (sites.steps(), sites.steps("step_*/STABLE")) == ([6, 7], [])


def test_a_step_that_repeats_with_other_weights_is_replaced(sites):
    sites.relay(3)
    sites.relay(3, run=1)


def test_a_restarted_receiver_leaves_the_folder_that_servers_read(sites):
    sites.relay(0)
    (sites.there / "step_0/NCCL_READY").touch()
    sites.restart_receiver()
    assert sites.receiver.advance().step == 0
    assert sites.steps("step_*/NCCL_READY") == sites.steps("step_*/STABLE") == [0]
    sites.relay(1)


def test_a_receiver_that_missed_a_step_does_not_offer_the_one_before(sites):
    """A reader that resumed from the old one would go on to that of the abandoned run."""
    sites.relay(3)
    sites.broadcast(4)
    sites.send()
    sites.restart_receiver()
    sites.receiver.advance()
    assert sites.steps("step_*/STABLE") == [4]


def test_an_adapter_travels_with_its_configuration(sites):
    folder = sites.here / "step_0"
    folder.mkdir(parents=True)
    adapter = {"q_proj.lora_A.weight": weights_at(0)["model.embed_tokens.weight"]}
    save_file(adapter, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text('{"r": 8}')
    mark(folder)
    sites.send()
    sites.receiver.advance()
    assert same_bits(load_file(sites.there / "step_0/adapter_model.safetensors"), adapter)
    assert (sites.there / "step_0/adapter_config.json").read_text() == '{"r": 8}'


def test_a_marked_folder_that_is_unfinished_is_sent_once_it_is_finished(sites):
    sites.broadcast(0)
    (sites.here / "step_0/tokenizer.json").write_text('{"cut": ')
    with pytest.raises(UnloadableError, match=r"tokenizer\.json"):
        sites.send()
    assert sites.send() is None
    (sites.here / "step_0/tokenizer.json").write_text('{"cut": false}')
    assert sites.send().version == 0


def test_a_folder_that_is_deleted_as_it_is_read_is_passed_over(sites, monkeypatch):
    publish = pulse_rl.Publisher.publish_checkpoint

    def delete_first(publisher, folder, **options):
        if folder.name == "step_1":
            shutil.rmtree(folder)
        return publish(publisher, folder, **options)

    monkeypatch.setattr(pulse_rl.Publisher, "publish_checkpoint", delete_first)
    sites.relay(0)
    sites.broadcast(1)
    assert sites.send() is None
    assert sites.relay(2).version == 1


def test_a_marker_that_never_comes_is_named(sites):
    for step in (0, 1):
        write_shards(sites.here / f"step_{step}", weights_at(step))
        mark(sites.here / f"step_{step}", ".finished")
    with pytest.raises(pulse_rl.NotFoundError, match="is --marker right"):
        sites.send()


def test_folders_that_a_relay_did_not_make_are_refused_and_kept(tmp_path, stream):
    write_shards(tmp_path / "step_9", weights_at(9))
    folders = StepFolders(f"{tmp_path}/step_{{step}}", None)
    with pytest.raises(pulse_rl.InvalidArgumentError, match="step_9 was not made by a relay"):
        FolderReceiver(folders, 1, partial(pulse_rl.Puller, stream))
    assert same_bits(read(tmp_path / "step_9"), weights_at(9))


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("global_step{step}_hf", ["global_step12_hf", "best_global_step3_hf", "global_step4"]),
        ("*globalstep{step}", ["epoch1epochstep2globalstep12", "recover_checkpoint"]),
    ],
    ids=["OpenRLHF", "AReaL"],
)
def test_patterns_find_the_steps_of_other_frameworks(tmp_path, pattern, names):
    for name in names:
        (tmp_path / name).mkdir()
    assert StepFolders(f"{tmp_path}/{pattern}", None).find() == {tmp_path / names[0]: 12}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("a b", "exactly one"),
        ("a{step} b", "give --marker"),
        ("a{step}/weights b --marker M", "in its last part"),
        ("a{step} b --marker x/M", "a file's name"),
        ("a{step} b --marker M --keep 2", "--keep is only for receiving"),
        ("a b{step} --key k", "--key is only for publishing"),
        ("a *b{step}", "has a *"),
        ("a b{step} --keep 0", "at least 1"),
    ],
)
def test_wrong_arguments_are_refused(words, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    assert main(["relay", *words.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("release", "file", "marker", "message"),
    [
        (None, None, None, "uv run pulse-rl relay"),
        ("0.9.0", "transports/weights", "STABLE", "prime-rl 0.8.0, and this is prime-rl 0.9.0"),
        ("0.8.0", "trainer/rl/broadcast", "STABLE", "at v0.8.1.dev67"),
        ("0.8.0", "transports/weights", ".finished", "at v0.8.1.dev67"),
        ("0.8.0", "transports/weights", "STABLE", None),
    ],
    ids=["absent", "another release", "the tag", "a later commit", "right"],
)
def test_the_release_of_prime_rl_is_checked_at_the_start(
    release, file, marker, message, tmp_path, stream, monkeypatch, capsys
):
    if release:
        (folder := tmp_path / "prime_rl" / file).mkdir(parents=True)
        (folder / "filesystem.py").write_text(f'marker = folder / "{marker}"')
        (about := tmp_path / "prime_rl.dist-info").mkdir()
        (about / "METADATA").write_text(f"Name: prime-rl\nVersion: {release}\n")
    monkeypatch.syspath_prepend(tmp_path)
    write_shards(tmp_path / "step_0", weights_at(0))
    mark(tmp_path / "step_0")
    status = relay_one_step(monkeypatch, tmp_path / "step_{step}", stream, "--framework=prime-rl")
    if message is None:
        assert (status, pulse_rl.log(stream)[0].step) == (0, 0)
    else:
        assert status == 1 and message in capsys.readouterr().err and not stream.exists()


def relay_one_step(monkeypatch, *words):
    def interrupt(*_arguments, **_figures):
        raise KeyboardInterrupt

    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("pulse_rl.integrations._relay.command._report", interrupt)
    return main(["relay", *map(str, words), "--poll", "0.01"])


def test_wandb_is_asked_for_at_the_start(monkeypatch, stream, capsys):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert relay_one_step(monkeypatch, "a{step}", stream, "--marker=M", "--wandb=math") == 1
    assert "pip install wandb" in capsys.readouterr().err


@contextmanager
def relay(*words):
    command = [sys.executable, "-m", "pulse_rl", "relay", *words, "--marker", "STABLE", "--json"]
    with subprocess.Popen([*command, "--poll", "0.02"], stdout=subprocess.PIPE) as process:
        try:
            yield lambda: json.loads(process.stdout.readline())
        finally:
            process.terminate()
    assert process.returncode == 0


def test_the_two_commands_start_before_the_trainer(tmp_path, stream):
    public = pulse_rl.keygen(tmp_path / "key")
    here, there = tmp_path / "here", tmp_path / "there"
    with (
        relay(stream, there / "step_{step}", "--trust", public) as received,
        relay(here / "step_{step}", stream, "--key", tmp_path / "key") as sent,
    ):
        for step in (0, 1):
            write_shards(here / f"step_{step}", weights_at(step))
            mark(here / f"step_{step}")
            wait_until((there / f"step_{step}/STABLE").exists)
            assert same_bits(read(there / f"step_{step}"), weights_at(step))
            lines = sent(), received()
    for line in lines:
        assert (line["step"], line["pulse/version"]) == (1, 1)
        assert 0 < line["pulse/share_changed"] < 1e-4
        assert 0 < line["pulse/bytes"] < 10_000
    assert lines[0]["pulse/held_seconds"] == 0 < lines[0]["pulse/publish_seconds"]
    assert lines[1]["pulse/downloaded_bytes"] > 0 and lines[1]["pulse/lag_seconds"] > 0


def test_a_base_is_not_uploaded(tmp_path, stream, monkeypatch):
    base = base_options(tmp_path, weights_at(0))["base"]
    write_shards(tmp_path / "step_1", {name: each.float() for name, each in weights_at(1).items()})
    mark(tmp_path / "step_1")
    words = tmp_path / "step_{step}", stream, "--marker=STABLE", "--base", base, "--dtype=bfloat16"
    assert relay_one_step(monkeypatch, *words) == 0 and holds_no_copy(stream, weights_at(1))
