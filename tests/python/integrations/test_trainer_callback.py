import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import peft
import pytest
from torch_processes import run_ranks
from transformers import AutoTokenizer, TrainerCallback

import pulse_rl
import servers
from pulse_rl.integrations.transformers import PulseCallback

from .bases import base_options, holds_no_copy
from .policy import same_bits
from .tiny_trainers import Recorder, Reporter, pulled, served, tiny_model, tiny_trainer


def steps_of(stream):
    return [info.step for info in pulse_rl.log(stream)]


@pytest.mark.slow
def test_a_pretrained_model_trained_by_trl_gives_the_same_logits_through_s3(s3_server):
    stream = f"s3://{s3_server.create_bucket()}/run"
    command = [sys.executable, Path(__file__).with_name("main_job.py"), stream, "--steps", "3"]
    environment = servers.aws_environment(s3_server.url) | {"OMP_NUM_THREADS": "2"}
    del environment["HF_HUB_OFFLINE"]  # It downloads its model.
    output = subprocess.check_output(command, env=environment, text=True, timeout=900)
    assert output.count("same logits") == 4


@pytest.mark.parametrize(("every", "steps"), [(1, [0, 1, 2, 3]), (2, [0, 2, 3])])
def test_the_start_each_due_step_and_the_end_are_published(stream, tmp_path, every, steps):
    recorder = Recorder()
    callbacks = [PulseCallback(stream, every=every), recorder]
    tiny_trainer(tmp_path, callbacks, gradient_accumulation_steps=2).train()
    assert steps_of(stream) == steps
    assert not same_bits(recorder.steps[2], recorder.steps[3])
    for step in steps:
        assert same_bits(pulled(stream, step=step), recorder.steps[step])


def test_the_trainers_loggers_get_the_figures_of_each_step(stream, tmp_path):
    trainer = tiny_trainer(tmp_path, [PulseCallback(stream)], logging_steps=1)
    reporter = Reporter(trainer)
    trainer.train()
    versions = pulse_rl.log(stream)[1:]
    for logs in (reporter.logs, trainer.state.log_history[:3]):
        assert [log["pulse/share_changed"] for log in logs] == [v.share_changed for v in versions]
        for log, info in zip(logs, versions, strict=True):
            assert info.bytes / 2 < log["pulse/bytes"] <= info.bytes
            assert log["pulse/held_seconds"] > 0 and "pulse/lag_versions" in log


def test_the_tokenizer_and_the_users_files_travel_too(stream, tmp_path):
    callback = PulseCallback(stream, side_files={"chat_template.jinja": b"ours"})
    tiny_trainer(tmp_path, [callback], max_steps=1).train()
    pulse_rl.pull(stream, tmp_path / "pulled")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "pulled")
    assert (tokenizer("w7 w9").input_ids, tokenizer.chat_template) == ([7, 9], "ours")


def test_a_resumed_run_goes_on_in_the_same_stream(stream, tmp_path):
    callback, recorder = PulseCallback(stream), Recorder()
    tiny_trainer(tmp_path, [callback], save_strategy="steps", save_steps=2).train()
    tiny_trainer(tmp_path, [callback, recorder]).train(str(tmp_path / "checkpoint-2"))
    assert steps_of(stream) == [0, 1, 2, 3, 2, 3]
    assert not any(info.full for info in pulse_rl.log(stream)[1:])
    assert same_bits(pulled(stream, version=4), recorder.steps[2])


def test_the_best_model_is_published_last_if_the_trainer_goes_back_to_it(stream, tmp_path):
    each_step = {
        "save_strategy": "steps",
        "save_steps": 1,
        "eval_strategy": "steps",
        "eval_steps": 1,
    }
    # The highest loss counts as the best, which makes that the first step's.
    best = {
        "load_best_model_at_end": True,
        "metric_for_best_model": "loss",
        "greater_is_better": True,
    }
    trainer = tiny_trainer(tmp_path, [PulseCallback(stream)], **each_step, **best)
    trainer.train()
    assert steps_of(stream) == [0, 1, 2, 3, 1]
    assert same_bits(pulled(stream), served(trainer.model))


def test_a_peft_model_is_published_as_its_adapter(stream, tmp_path):
    model = peft.get_peft_model(tiny_model(), peft.LoraConfig(target_modules=["q_proj"]))
    tiny_trainer(tmp_path, [PulseCallback(stream)], model, learning_rate=1e-2).train()
    pulse_rl.pull(stream, tmp_path / "pulled")
    loaded = peft.PeftModel.from_pretrained(tiny_model(), tmp_path / "pulled")
    assert same_bits(loaded.state_dict(), model.state_dict())


def test_steps_before_a_crash_are_kept(stream, tmp_path):
    class Crash(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            raise MemoryError

    callback = PulseCallback(stream)
    with pytest.raises(MemoryError):
        tiny_trainer(tmp_path, [callback, Crash()]).train()
    tiny_trainer(tmp_path, [PulseCallback(stream)], max_steps=1).train()
    assert steps_of(stream) == [0, 1, 0, 1]


def test_a_run_on_another_thread_cannot_take_the_stream(stream, tmp_path):
    class StartsAnother(TrainerCallback):
        def on_train_begin(self, args, state, control, **_):
            with ThreadPoolExecutor() as pool, pytest.raises(pulse_rl.FencedError):
                pool.submit(tiny_trainer(tmp_path, [PulseCallback(stream)]).train).result()

    tiny_trainer(tmp_path, [PulseCallback(stream), StartsAnother()]).train()
    assert steps_of(stream) == [0, 1, 2, 3]


class Outage(TrainerCallback):
    def __init__(self, proxy, callback, ends_at):
        self.proxy, self.callback, self.ends_at = proxy, callback, ends_at

    def on_step_begin(self, args, state, control, **_):
        if state.global_step == 1:
            self.callback.receipt.wait()
            self.proxy.inject("503")

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.ends_at:
            self.proxy.reset()


def test_training_goes_on_through_an_outage_and_its_result_is_published(
    faulty_s3, tmp_path, monkeypatch
):
    stream, proxy = faulty_s3
    monkeypatch.setenv("PULSE_STORE_BACKOFF", "0.001")
    callback, recorder = PulseCallback(stream), Recorder()
    callbacks = [callback, recorder, Outage(proxy, callback, ends_at=8)]
    tiny_trainer(tmp_path, callbacks, max_steps=8).train()
    assert steps_of(stream) == [0, 1, 2, 3, 8]
    assert not any(info.full for info in pulse_rl.log(stream)[1:])
    assert same_bits(pulled(stream), recorder.steps[8])


def test_an_outage_that_outlasts_the_run_costs_only_the_exit_status(
    faulty_s3, tmp_path, monkeypatch
):
    stream, proxy = faulty_s3
    monkeypatch.setenv("PULSE_STORE_BACKOFF", "0.001")
    monkeypatch.setenv("PULSE_STORE_PATIENCE", "0.1")
    marks = []
    monkeypatch.setattr(pulse_rl._core, "fail_at_exit", lambda: marks.append("failed"))
    callback = PulseCallback(stream)
    trainer = tiny_trainer(tmp_path, [callback, Outage(proxy, callback, None)], max_steps=6)
    assert trainer.train().global_step == 6
    assert marks == ["failed"]


def test_a_callback_can_be_pickled_for_a_worker_process(stream, tmp_path):
    callback = pickle.loads(pickle.dumps(PulseCallback(stream)))
    trainer = tiny_trainer(tmp_path, [callback], logging_strategy="steps", logging_steps=1)
    reporter = Reporter(trainer)
    trainer.train()
    assert reporter.logs[0]["pulse/version"] == 1


def test_a_wrong_set_up_stops_the_training(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(pulse_rl.PulseError):
        tiny_trainer(tmp_path, [PulseCallback(tmp_path / "file" / "stream")]).train()


@pytest.mark.parametrize("options", [{"every": 0}, {"anchors_every": 5}])
def test_bad_options_are_refused_before_the_model_is_loaded(stream, options):
    with pytest.raises(pulse_rl.InvalidArgumentError, match=next(iter(options))):
        PulseCallback(stream, **options)


def train_as_one_rank(rank, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
    stream, recorder = Path(folder, "stream"), Recorder()
    trainer = tiny_trainer(folder, [PulseCallback(stream), recorder], ddp_backend="gloo")
    trainer.train()
    assert trainer.args.world_size == 2
    assert same_bits(pulled(stream), recorder.steps[3])


def test_the_ranks_of_a_distributed_trainer_publish_each_step_once(stream, tmp_path):
    run_ranks(2, train_as_one_rank, tmp_path)
    assert steps_of(stream) == [0, 1, 2, 3]


def test_a_base_is_not_uploaded(stream, tmp_path):
    weights = served(tiny_model())
    del weights["lm_head.weight"]
    callback = PulseCallback(stream, base=base_options(tmp_path, weights)["base"])
    tiny_trainer(tmp_path, [callback], max_steps=1, learning_rate=0.0).train()
    assert holds_no_copy(stream, weights)
