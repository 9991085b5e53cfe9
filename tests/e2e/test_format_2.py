"""The program and the plain reader of format.md read the golden streams with bases, and today's."""

import json
from pathlib import Path

import pytest

from golden.make_golden_bases import VERSIONS, make_golden_bases
from harness import files_of, find_program
from reference.patches import Checkpoint
from reference.streams import Stream

NO_HUB = {"HF_HUB_OFFLINE": "1"}


@pytest.fixture(scope="module", params=["v2", pytest.param("today", marks=pytest.mark.slow)])
def stored(request, tmp_path_factory):
    if request.param != "today":
        return Path(__file__).parents[1] / "golden" / request.param
    folder = tmp_path_factory.mktemp("today")
    make_golden_bases(find_program(), folder)
    return folder


def checkpoint_at(stored, step):
    folder = stored / f"checkpoints/{step}"
    return Checkpoint.from_files({path: (folder / path).read_bytes() for path in files_of(folder)})


@pytest.mark.parametrize("name", VERSIONS)
def test_every_version_is_restored(pulse, tmp_path, stored, name):
    needs_seed = name.startswith("on-")
    options = ["--trust", stored / "key.pub", *["--seed", stored / "checkpoints/0"] * needs_seed]
    seed = checkpoint_at(stored, 0) if needs_seed else None
    reference = Stream(stored / name, stored / "key.pub", seed)
    for version, step in enumerate(VERSIONS[name]):
        pulse("pull", stored / name, version, "--version", version, *options, env=NO_HUB)
        assert files_of(tmp_path / f"{version}") == files_of(stored / f"checkpoints/{step}")
        assert reference.restore(version).files() == checkpoint_at(stored, step).files()
    assert reference.manifest(0)["data"]["on_base"]
    assert pulse.json("verify", stored / name, *options)["restored"] == len(VERSIONS[name])


def test_two_ranks_built_on_the_base(pulse, stored):
    reference = Stream(stored / "sharded", stored / "key.pub", checkpoint_at(stored, 0))
    assert reference.record("anchors/000000000001.json", "anchor")["data"]["on_base"]
    for version in (0, 1):
        assert reference.restore(version).digest() == checkpoint_at(stored, version + 1).digest()
    assert pulse.json("verify", stored / "sharded", "--seed", stored / "checkpoints/0")["ok"]


def test_the_optional_fields(pulse, stored):
    *_, bad, reverted = pulse.lines("log", stored / "on-checkpoint")
    assert (
        bad["non_finite"]["turned"] >= 1
        and reverted["non_finite"]["held"] < bad["non_finite"]["held"]
    )
    assert (reverted["reverts_to"], reverted["step"]) == (1, 2)
    model = json.loads((stored / "on-hub/versions/000000000000.json").read_text())["base_model"]
    assert pulse.json("log", stored / "on-hub")["base"] == f"hf://org/model@{model['revision']}"
