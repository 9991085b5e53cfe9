"""The program and the plain reader of docs/format.md read the golden files, and today's."""

import re
import shutil
from pathlib import Path

import pytest

from golden.make_golden import CODECS, STEPS, make_golden
from harness import files_of, find_program, write_safetensors
from reference.patches import Checkpoint, apply_patch
from reference.streams import Stream

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module", params=["v1", "today"])
def stored(request, tmp_path_factory):
    if request.param != "today":
        return ROOT / "tests/golden" / request.param
    folder = tmp_path_factory.mktemp("today")
    make_golden(find_program(), folder)
    return folder


def read_files(folder):
    return {path: (folder / path).read_bytes() for path in files_of(folder)}


@pytest.mark.parametrize("codec", CODECS)
def test_patches(pulse, tmp_path, stored, codec):
    patches = [stored / f"patches/{codec}-{step}.patch" for step in (1, 2)]
    pulse("apply", stored / "checkpoints/0", *patches, "-o", "out")
    assert files_of(tmp_path / "out") == files_of(stored / "checkpoints/2")

    checkpoint = Checkpoint.from_files(read_files(stored / "checkpoints/0"))
    for patch in patches:
        checkpoint = apply_patch(checkpoint, patch.read_bytes())
    assert checkpoint.files() == read_files(stored / "checkpoints/2")


def test_stream(pulse, tmp_path, stored):
    trust = "--trust", stored / "key.pub"
    reference = Stream(stored / "stream", stored / "key.pub")
    for version in range(STEPS):
        pulse("pull", stored / "stream", f"{version}", "--step", 10 * version, *trust)
        assert read_files(tmp_path / f"{version}") == read_files(stored / f"checkpoints/{version}")
        assert reference.restore(version).files() == read_files(tmp_path / f"{version}")
    assert pulse.json("pull", stored / "stream", "best", "--pin", "best", *trust)["version"] == 2
    assert reference.record("pins/best", "pin")["manifest"] == reference.manifest(2)["hash"]
    pulse("verify", stored / "stream", *trust)


def test_a_publisher_goes_on_from_its_state(pulse, tmp_path, stored):
    for name in ("stream", "state"):
        shutil.copytree(stored / name, tmp_path / name)
    shutil.rmtree(tmp_path / "stream/data")  # So that only the mirror can be the base.
    sent = pulse.json("publish", stored / "checkpoints/0", "stream", "--state", "state")
    assert (sent["version"], sent["full"]) == (STEPS, False)
    assert sent["writer"] == Stream(stored / "stream", stored / "key.pub").manifest(0)["writer"]


def test_worked_example(pulse, tmp_path):
    section = (ROOT / "docs/format.md").read_text().split("### Worked example")[1].split("##")[0]
    patch = bytes.fromhex("".join(re.findall(r"^    ((?:[0-9A-F]{2} ?)+)", section, re.MULTILINE)))
    (tmp_path / "patch").write_bytes(patch)
    for name, weights in (
        ("old", "803F 103C 813F 20BC 303C 82BF 403C 833F"),
        ("new", "803F 103C 813F 21BC 353C 82BF 403C 833F"),
    ):
        write_safetensors(
            tmp_path / name / "model.safetensors", {"w": ("BF16", [8], bytes.fromhex(weights))}
        )
    pulse("apply", "old", "patch", "-o", "out")
    assert files_of(tmp_path / "out") == files_of(tmp_path / "new")
    old = Checkpoint.from_files(read_files(tmp_path / "old"))
    assert apply_patch(old, patch).files() == read_files(tmp_path / "new")
