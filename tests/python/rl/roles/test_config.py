"""The TOML file, through the program."""

import re
from dataclasses import fields, is_dataclass
from pathlib import Path

import pytest

import pulse_rl
from pulse_rl.__main__ import main
from pulse_rl._errors import InvalidArgumentError
from pulse_rl._rl.roles.config import load_config
from pulse_rl._rl.roles.settings import RunSettings

DOCS = Path(__file__).parents[4] / "docs/research"
MANUAL = (DOCS / "roles.md").read_text()
EXAMPLE = re.search(r"```toml\n(.*?)```", MANUAL, re.DOTALL)[1]
LEAST = 'bucket = "b"\nkeys.trainer = "trainer.key.pub"\n'


def load(folder, content):
    file = folder / "run.toml"
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_config(file)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('keys.trainer = "k"', "bucket is missing"),
        ('bucket = "b"', "keys is missing"),
        ('bucket = "b"\n[keys]', "keys.trainer is missing"),
        ('bucket = "https://b"\nkeys.trainer = "k"', "bucket must be a folder or s3://"),
        (LEAST + "[window]", "window is not a known key; did you mean windows?"),
        (LEAST + "[buffer]\ndecai = 0.5", "buffer.decai is not a known key; did you mean decay?"),
        (LEAST + "[sampling]\nlr = 1e-6", "sampling.lr is not a known key; did you mean grpo.lr?"),
        (LEAST + "[grpo]\npoll = 2", "grpo.poll is not a known key; it belongs above every table"),
        (LEAST + "[grpo]\nzzz = 1", "grpo.zzz is not a known key; the keys here are lr, betas"),
        (LEAST + 'model = "m"', "model must be a table, not 'm'"),
        (LEAST + '[grpo]\nlr = "3e-6"', "grpo.lr is wrong: expected `float`, got `str`"),
        (LEAST + "[grpo]\nlr = nan", "grpo.lr must be a finite number"),
        (LEAST + "[grpo]\nbetas = [0.9]", "grpo.betas is wrong: expected `array` of length 2"),
        (LEAST + "[grpo]\nbetas = [0.9, 1]", "grpo.betas must be below 1"),
        (LEAST + "keys.workers = [1]", "keys.workers[0] is wrong: expected `str`"),
        (LEAST + "[sampling]\nprompts = true", "sampling.prompts is wrong: expected `int`"),
        (LEAST + "[sampling]\nprompts = 2.5", "sampling.prompts is wrong: expected `int`"),
        (LEAST + "[sampling]\nprompts = 2000", "buffer.groups must be at least sampling.prompts"),
        (LEAST + '[task]\ntask = "chess"', "task.task must be one of arithmetic, math, code"),
        (LEAST + "[windows]\nopen = 20", "windows.keep must be at least twice open"),
        (LEAST + "[windows]\ngroups = 0", "windows.groups must be at least 1"),
        (LEAST + "[validator]\nsample = 25", "validator.sample must be deleted"),
        (LEAST + "[suspension]\nfailures = 17", "suspension.failures must be at most uploads"),
        pytest.param(LEAST + "#" * 2**20, "is over 1 MiB", id="huge"),
        (LEAST + f"[windows]\nsteps = {2**63}", "windows.steps does not fit in 64 bits"),
        pytest.param(LEAST + "poll = " + "[" * 5000 + "]" * 5000, "too deep", id="deep"),
        pytest.param(LEAST + "poll = " + "1" * 5000, "too long", id="long"),
        (LEAST + "[lora]\nalpha = 8", "lora.rank is needed with the other settings"),
        (LEAST + "[loco]\nquorum = 2", "loco.store is missing"),
        (LEAST + '[loco]\nstore = "s"', "loco.trust is missing"),
        (LEAST + "poll = 0", "poll must be above 0"),
        (LEAST + "[model]\nname = Qwen", "line 4, column 8): 'name = Qwen'"),
        (LEAST + 'bucket = "c"\n', "'bucket = \"c\"'"),
    ],
)
def test_a_mistake_is_reported_with_its_key(tmp_path, capsys, text, message):
    file = tmp_path / "run.toml"
    file.write_text(text)
    assert main(["worker", str(file), "--key", "absent"]) == 2
    out, error = capsys.readouterr()
    assert out == "" and error.startswith(f"error: {file}") and message in error


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"keys.workers": "absent"}, "keys.workers names .*absent, which does not exist"),
        ({"keys.workers": []}, "keys.workers is missing"),
        ({"keys.validators": "workers"}, "keys.validators holds no key"),
        ({"keys.validators": "run.toml"}, "keys.validators has a bad file"),
        ({"validator.agreement": 2}, "validator.agreement is 2, but keys.validators has only 1"),
        ({"model.name": "workers"}, "model.name is wrong: cannot load"),
        ({"model.device": "abacus"}, "model.device 'abacus' cannot be used"),
        ({"lora.rank": 2, "lora.targets": ["lm_head"]}, "lora.targets names 'lm_head', but the"),
        ({"task.validation_size": 10**6}, "task.validation_size is 1000000"),
    ],
)
def test_a_mistake_that_shows_only_in_use_has_its_key_too(cluster, changes, message):
    with pytest.raises(InvalidArgumentError, match=f"run.toml: {message}"):
        cluster.start("trainer", changes=changes)
    assert not (cluster.folder / "bucket").exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_the_manuals_example_reads_the_same_however_it_is_saved(tmp_path, encoding, newline):
    clean = load(tmp_path, EXAMPLE).settings
    saved = f"# Größe\n{EXAMPLE}\n \n".replace("\n", newline).encode(encoding)
    assert load(tmp_path, saved).settings == clean


def test_paths_start_at_the_files_folder(tmp_path):
    pulse_rl.keygen(tmp_path / "trainer.key")
    config = load(tmp_path, LEAST)
    assert config.bucket == str(tmp_path / "b") and len(config.public_keys("trainer")) == 1


def test_the_manual_names_every_key_of_the_roles_own():
    pages = MANUAL + (DOCS / "large-runs.md").read_text()
    for table in fields(RunSettings):
        own = is_dataclass(table.type) and "roles" in table.type.__module__
        if own and table.name not in ("model", "grpo"):
            for key in fields(table.type):
                assert f"`{table.name}.{key.name}`" in pages
        else:
            assert f"`{table.name}`" in MANUAL or f"`[{table.name}]`" in MANUAL
