import os
import shutil
import signal

import pytest

import pulse_rl
from pulse_rl.__main__ import main
from pulse_rl.rl.learner import Learner
from pulse_rl.rl.tasks.arithmetic import Arithmetic

from .runs import arguments, checkpoints, logged, train, weights


class Crash(BaseException):
    pass


def before_step(monkeypatch, step, action):
    """Counts the steps that this process takes from now."""
    real, taken = Learner.step, []

    def wrapped(*args):
        taken.append(None)
        if len(taken) == step:
            action()
        return real(*args)

    monkeypatch.setattr(Learner, "step", wrapped)


def crash():
    raise Crash


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("precision", ["bf16", "master"])
def test_a_crashed_run_resumes_bit_for_bit(model, tmp_path, monkeypatch, precision):
    flags = ["--steps=10", "--save-every=4", "--reuse=3", "--kl=0.1", f"--weights={precision}"]
    flags += ["--sample-from-stream"]
    unbroken = train(model, tmp_path / "unbroken", *flags, f"--publish={tmp_path}/first")
    out = tmp_path / "out"
    before_step(monkeypatch, 7, crash)
    with pytest.raises(Crash):
        train(model, out, *flags, f"--publish={tmp_path}/second")
    assert (checkpoints(out), logged(out)[-1]["step"]) == ([4], 6)
    with (out / "log.jsonl").open("a") as log:
        log.write('{"step": 7, "rew')

    assert main(["train", f"--out={out}"]) == 0

    assert logged(out) == unbroken
    assert weights(out, 10) == weights(tmp_path / "unbroken", 10)
    assert pulse_rl.log(tmp_path / "second")[-1].digest == unbroken[-1]["digest"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_the_step_under_way(model, tmp_path, monkeypatch, number):
    unbroken = train(model, tmp_path / "unbroken", "--steps=5")
    before_step(monkeypatch, 3, lambda: os.kill(os.getpid(), number))
    assert main(arguments(model, tmp_path / "out", "--steps=5")) == 1
    assert checkpoints(tmp_path / "out") == [3]
    assert train(model, tmp_path / "out", "--steps=5") == unbroken


@pytest.fixture(scope="module")
def finished_once(model, tmp_path_factory):
    out = tmp_path_factory.mktemp("finished")
    train(model, out, "--steps=2", "--save-every=1")
    return out


@pytest.fixture
def finished(finished_once, tmp_path):
    return shutil.copytree(finished_once, tmp_path / "out")


def test_a_finished_run_is_left_alone_until_it_is_given_more_steps(model, finished, caplog):
    before = contents(finished)
    train(model, finished, "--steps=2")
    assert "already at step 2" in caplog.text
    assert contents(finished) == before
    assert [line["step"] for line in train(model, finished, "--steps=3")] == [0, 1, 2, 3]


def test_another_runs_settings_are_refused(model, finished, capsys):
    before = contents(finished)
    assert main(arguments(model, finished, "--steps=3", "--lr=2e-3")) == 2
    assert f"--lr is 0.002, but the run in {finished} has 0.001" in capsys.readouterr().err
    assert contents(finished) == before


def test_other_problems_are_refused(model, finished, monkeypatch, capsys):
    monkeypatch.setattr("pulse_rl.rl.train.command.load_task", lambda _: Arithmetic(11))
    assert main(arguments(model, finished, "--steps=3")) == 2
    assert "the problems are not those" in capsys.readouterr().err


def test_another_trainers_checkpoints_are_left_alone(model, finished, capsys):
    (finished / "log.jsonl").unlink()
    assert main(arguments(model, finished, "--steps=3")) == 2
    assert "holds checkpoints but no log.jsonl" in capsys.readouterr().err
    (finished / "log.jsonl").write_text('{"loss": 1}\n')
    assert main(arguments(model, finished, "--steps=3")) == 2
    assert "is not a log of `pulse-rl train`" in capsys.readouterr().err
    assert checkpoints(finished) == [1, 2]


@pytest.mark.parametrize("file", ["optimizer.pt", "model.safetensors"])
def test_a_damaged_checkpoint_is_named(model, finished, capsys, file):
    os.truncate(finished / "checkpoint-2" / file, 5000)
    assert main(arguments(model, finished, "--steps=3")) == 1
    assert f"move {finished / 'checkpoint-2'} away" in capsys.readouterr().err
    shutil.rmtree(finished / "checkpoint-2")
    assert train(model, finished, "--steps=3")[-1]["step"] == 3


def test_a_log_that_an_editor_saved_still_resumes(model, finished):
    before, log = logged(finished), finished / "log.jsonl"
    log.write_bytes(b"\xef\xbb\xbf" + log.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    assert train(model, finished, "--steps=3")[:3] == before


def test_two_processes_cannot_share_a_folder(model, finished, monkeypatch, capsys):
    codes = []
    before_step(monkeypatch, 1, lambda: codes.append(main(arguments(model, finished))))
    train(model, finished, "--steps=3")
    assert codes == [1]
    assert "another process is training" in capsys.readouterr().err
