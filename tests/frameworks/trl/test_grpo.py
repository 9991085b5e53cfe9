"""Whole runs of TRL's GRPOTrainer against the real vLLM, with PULSE's plugin, on a CPU."""

import logging
from contextlib import ExitStack

import peft
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from trl import GRPOTrainer

import pulse_rl
from pulse_rl.integrations import Follower, wait_until_served
from pulse_rl.integrations.trl import with_pulse
from python.integrations.following import running
from python.integrations.policy import same_bits
from python.integrations.real_engines import RealVllm
from python.integrations.tiny_trainers import (
    Recorder,
    own_rollouts,
    pulled,
    served,
    server_mode_trainer,
    stored,
    tiny_model,
    tiny_tokenizer,
)

# How far the server's log-probabilities may be from the trainer's, which computes in F32.
ROUNDING = 0.02
DIFFERENCE = "sampling/sampling_logp_difference/max"


class TrlsVllm(RealVllm):
    package = "trl"  # That environment has a release of vLLM that TRL takes.


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    """It starts on weights unlike the trainer's, so a rollout from those would show."""
    folder = tmp_path_factory.mktemp("vllm")
    model = tiny_model()
    for parameter in model.parameters():
        parameter.data.normal_(std=0.1)
    for part in (model.bfloat16(), tiny_tokenizer()):
        part.save_pretrained(folder / "base")
    options = ["--weight-transfer-config", '{"backend": "pulse"}', "--no-skip-tokenizer-init"]
    options += ["--logprobs-mode", "processed_logprobs"]
    with TrlsVllm(folder, *options, checkpoint=folder / "base") as engine:
        yield engine


@pytest.fixture(scope="module")
def stream(tmp_path_factory):
    """One for all the runs, as a server's plugin follows one stream."""
    return tmp_path_factory.mktemp("runs") / "stream"


@pytest.fixture
def followers(engine, stream):
    with ExitStack() as stack:
        stack.enter_context(running(Follower(stream, engine.url, poll=0.1)))
        yield stack


@pytest.fixture
def trainer_for(engine, stream, followers, tmp_path):
    kind = with_pulse(GRPOTrainer, stream)
    return lambda **options: server_mode_trainer(kind, tmp_path, engine.url, **options)


def check_each_generation(trainer, engine, before=lambda: None):
    """Returns a list that gains, for each step, whether vLLM's checksums were the trainer's."""
    generate, matches = trainer.vllm_generation.generate, []

    def checked(**arguments):
        before()
        rollouts = generate(**arguments)
        matches.append(engine.holds(stored(served(trainer.model))))
        return rollouts

    trainer.vllm_generation.generate = checked
    return matches


def differences(trainer):
    return [log[DIFFERENCE] for log in trainer.state.log_history if DIFFERENCE in log]


def test_a_run_and_its_resume_train_on_the_rollouts_of_their_own_weights(
    trainer_for, engine, stream, tmp_path, monkeypatch
):
    monkeypatch.setenv("TENSORBOARD_LOGGING_DIR", str(tmp_path / "board"))
    trainer = trainer_for(save_strategy="steps", save_steps=1, report_to="tensorboard")
    trainer.add_callback(recorder := Recorder())
    matches = check_each_generation(trainer, engine)
    trainer.train()
    assert matches == [True] * 3 and max(differences(trainer)) < ROUNDING
    assert not engine.call_workers("pulse_status")[0]["last_load"]["reloaded"]
    versions = pulse_rl.log(stream, last=4)
    assert [info.step for info in versions] == [0, 1, 2, 3]
    assert all(0 < info.share_changed < 0.5 for info in versions[1:])
    assert same_bits(pulled(stream), recorder.steps[3])

    board = EventAccumulator(str(tmp_path / "board")).Reload()
    sizes = [event.value for event in board.Scalars("train/pulse/bytes")]
    assert sizes == [info.bytes for info in versions[:3]]
    for name in ("share_changed", "held_seconds", "lag_seconds", "lag_versions"):
        assert len(board.Scalars(f"train/pulse/{name}")) == 3

    resumed = trainer_for()
    matches = check_each_generation(resumed, engine)
    resumed.train(str(tmp_path / "checkpoint-1"))
    assert matches == [True] * 2 and max(differences(resumed)) < ROUNDING
    found = [(info.step, info.full) for info in pulse_rl.log(stream, last=3)]
    assert found == [(1, False), (2, False), (3, False)]


def test_lora_is_served_merged(trainer_for, engine, stream):
    config = peft.LoraConfig(target_modules=["v_proj", "down_proj"], init_lora_weights=False)
    trainer = trainer_for(peft_config=config, max_steps=2)
    trainer.train()
    assert max(differences(trainer)) < ROUNDING
    merged = served(trainer.model.merge_and_unload())
    pulse_rl.integrations.wait_until_served(engine.url, pulse_rl.log(stream)[-1].version)
    assert engine.holds(stored(merged)) and not same_bits(merged, served(tiny_model()))


def test_a_server_that_restarts_between_a_sync_and_its_rollouts_spoils_none(
    trainer_for, engine, stream, followers
):
    trainer, refusals = trainer_for(), []

    def restart_without_a_follower():
        if trainer.state.global_step == 1:
            followers.close()
            engine.__exit__()
            engine.__enter__()

    def follow_once_a_rollout_is_refused(record):
        if "asking again" in record.getMessage():
            refusals.append(record.getMessage())
            followers.enter_context(running(Follower(stream, engine.url, poll=0.1)))
        return True

    matches = check_each_generation(trainer, engine, restart_without_a_follower)
    logging.getLogger("pulse_rl").addFilter(follow_once_a_rollout_is_refused)
    try:
        trainer.train()
    finally:
        logging.getLogger("pulse_rl").removeFilter(follow_once_a_rollout_is_refused)
    assert len(refusals) == 1 and "'default'" in refusals[0]
    assert matches == [True] * 3 and max(differences(trainer)) < ROUNDING


def test_a_restart_during_a_rollout_func_spoils_none_of_its_own_requests(
    trainer_for, engine, stream, followers
):
    steps = []

    def rollout_func(prompts, trainer):
        steps.append(trainer.state.global_step)
        if steps != [0, 1]:
            return own_rollouts(engine.url, prompts, trainer)
        followers.close()
        engine.__exit__()
        engine.__enter__()
        stale = own_rollouts(engine.url, prompts, trainer)
        # By the time that the function returns, the label is right again.
        followers.enter_context(running(Follower(stream, engine.url, poll=0.1)))
        wait_until_served(engine.url, pulse_rl.log(stream)[-1].version)
        return stale

    trainer = trainer_for(rollout_func=rollout_func, max_steps=2)
    trainer.train()
    assert steps == [0, 1, 1] and max(differences(trainer)) < ROUNDING
