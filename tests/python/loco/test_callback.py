"""transformers' and TRL's real trainers, as sites."""

import json
import shutil
from pathlib import Path

import pytest
from torch_processes import run_scripts
from transformers import AutoModelForCausalLM

import pulse_rl

from . import callback_site
from .callback_site import new_trainer, outcome
from .sites import make_keys, on_threads

MODEL = Path(__file__).parents[2] / "golden/v1-rl/model"


@pytest.fixture
def folder(tmp_path):
    make_keys(tmp_path, 2)
    shutil.copytree(MODEL, tmp_path / "model")
    return tmp_path


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["trainer", "grpo"])
def test_a_site_under_ddp_and_one_of_a_single_rank_end_the_same(folder, kind):
    def site(number):
        run_scripts(*[[Path(callback_site.__file__), folder, number, kind]] * (2 - number))

    on_threads(2, site)
    first, *others = (json.loads((folder / f"{n}.json").read_text()) for n in ("0-0", "0-1", "1-0"))
    assert others == [first, first]
    assert list(first["evaluated"]) == ["4", "8", "10"]
    assert len(set(first["evaluated"].values())) == 3


@pytest.mark.slow
def test_two_sites_under_fsdp2_end_the_same(folder):
    on_threads(2, lambda n: run_scripts(*[[Path(callback_site.__file__), folder, n, "fsdp2"]] * 2))
    first, *others = (json.loads(file.read_text()) for file in folder.glob("?-?.json"))
    assert others == [first] * 3
    assert first["sharded"]
    assert list(first["evaluated"]) == ["4", "8", "10"]
    assert len(set(first["evaluated"].values())) == 3
    assert len(list(folder.glob("out-?/checkpoint-10/optimizer-loco-?.pt"))) == 4


def test_checkpoints_and_versions_are_of_the_shared_weights(folder):
    trainer = new_trainer(folder, 0, publishes=4)
    trainer.train()
    found = outcome(trainer)
    assert {path.name for path in (folder / "out-0").glob("checkpoint-*")} == {
        f"checkpoint-{step}" for step in (4, 8, 10)
    }
    saved = AutoModelForCausalLM.from_pretrained(folder / "out-0/checkpoint-10")
    assert callback_site.digest_of(saved) == found["end"] == found["evaluated"][10]
    versions = pulse_rl.log(folder / "stream")
    assert [version.step for version in versions] == [0, 4, 8, 10]
    assert versions[-1].digest == pulse_rl.digest(saved.bfloat16())

    resumed = new_trainer(folder, 0, steps=13)
    shutil.rmtree(folder / "store/shard-0/anchors")  # So that it needs its own state.
    resumed.train(resume_from_checkpoint=True)
    assert list(outcome(resumed)["evaluated"]) == [12, 13]


def test_a_publisher_of_unshared_weights_is_refused(folder):
    with pytest.raises(pulse_rl.InvalidArgumentError, match="every=4"):
        new_trainer(folder, 0, publishes=3).train()
