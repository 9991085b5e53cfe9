"""A worker of the roles, sampling on the real vLLM."""

import os

import pytest
from rl.roles.cluster import Cluster
from rl.tiny_policy import save_tiny_policy, tiny_config

from pulse_rl import InvalidArgumentError
from pulse_rl.__main__ import main
from pulse_rl._rl.roles import vllm_sampler
from pulse_rl._rl.roles.config import load_config
from pulse_rl.integrations import EngineError
from pulse_rl.integrations.vllm import DRAWS_ARGUMENT

from .real_engines import RealVllm

pytestmark = pytest.mark.skipif(
    os.environ.get("VLLM", "").startswith(("0.34", "0.35")),
    reason="the logits processor is written for vLLM 0.36",
)
# Prompts are read in several pieces, and more responses wait than the server runs at once.
OPTIONS = ("--max-num-batched-tokens", "8", "--weight-transfer-config", '{"backend": "pulse"}')


@pytest.fixture(scope="module")
def real_vllm_with_draws(tmp_path_factory):
    folder, config = tmp_path_factory.mktemp("draws"), tiny_config()
    # Large weights make the logits, and not only the seeds, decide the tokens.
    config.head_dim, config.initializer_range = 32, 0.1
    model = save_tiny_policy(folder / "model", config)
    processor = ("--logits-processors", vllm_sampler.PROCESSOR)
    with RealVllm(folder, *OPTIONS, *processor, checkpoint=model) as engine:
        yield engine


@pytest.fixture
def cluster(tmp_path, real_vllm_with_draws):
    with Cluster(tmp_path, real_vllm_with_draws.checkpoint) as made:
        made.settings |= {"sampling.prompts": 2, "windows.groups": 2, "trainer.eval_every": 0}
        made.settings |= {"sampling.max_new_tokens": 6, "sampling.temperature": 0.7}
        yield made


def test_calibration_measures_the_servers_drift(cluster, real_vllm_with_draws, capsys, monkeypatch):
    for module in ("pooling", "calibration", "roles.honest_sample"):
        monkeypatch.setattr(f"pulse_rl._rl.{module}.BLOCK_TOKENS", 4)
    file = cluster.config({"sampling.rollouts": 2, "sampling.sampling_batch": 4}).file
    assert main(["calibrate", str(file), "--blocks=8", "--vllm", real_vllm_with_draws.url]) == 0
    table = capsys.readouterr().out
    assert table.startswith("# For workers in float32 on cpu with vLLM, and validators in float32")
    file.write_text(file.read_text() + table)
    assert load_config(file).settings.tolerances.draws_pooled > 0


def test_its_rollouts_pass_at_each_version(cluster, real_vllm_with_draws, caplog, monkeypatch):
    server = real_vllm_with_draws
    worker = cluster.start("worker", vllm=server.url)
    cluster.start("trainer", "validator")
    lines = cluster.run_windows(3)
    assert [(line["version"], line["accepted"]) for line in lines] == [(0, 8), (1, 8), (2, 8)]
    assert len({line["digest"] for line in lines}) == 3
    assert "not the assigned draws" not in caplog.text

    window = cluster.newest_window()
    sampled = [one.tokens for group in worker.generate(window) for one in group]
    load = worker._follower.last_load
    assert server.label == "3" and load["checked"] and not load["reloaded"]
    own = cluster.start("worker plain").member
    own.feed.refresh()
    sampler, assignments = own.sampler(window), window.assignments(worker.member.name)
    expected = [r.tokens for g in vllm_sampler.sample_with_proofs(sampler, assignments) for r in g]
    assert sum(a == b for a, b in zip(sampled, expected, strict=True)) >= 7 <= len(set(expected))

    with pytest.raises(EngineError, match="sampled with version 3, and not 2"):
        worker._vllm.sample(sampler, assignments, version=2)
    # As on a server that was started without the processor.
    monkeypatch.setattr(vllm_sampler, "DRAWS_ARGUMENT", "unknown")
    with pytest.raises(InvalidArgumentError, match="Start it with --logits-processors"):
        worker.generate(window)


@pytest.mark.parametrize("draws", ["ab", ["xy", 1, 1.0], ["ab", 1, 0], ["ab", 1.5, 1.0], ["ab"]])
def test_bad_draws_fail_only_their_request(real_vllm_with_draws, draws):
    request = {"prompt": [3], "max_tokens": 1, "vllm_xargs": {DRAWS_ARGUMENT: draws}}
    assert real_vllm_with_draws.client.post("/v1/completions", request).status == 400
    assert len(real_vllm_with_draws.sample(2, [3, 4]).tokens) == 2
