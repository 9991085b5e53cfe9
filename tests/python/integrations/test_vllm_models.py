"""After many updates, a real vLLM server is the same as one that started on the pulled folder."""

import pytest

import pulse_rl
from pulse_rl.integrations import Follower

from .policy import Policy, other_checkpoint
from .real_engines import PROMPT, RealVllm

pytestmark = pytest.mark.vllm

UPDATES = 20
REPACKING = ("--worker-cls", "vllm_cpu_worker.RepackingWorker")
# The kind of model, the server's options, and how many slices are rewritten at each update.
CASES = {
    "moe, tensor parallel": ("moe", ("-tp", "2"), 0),
    "moe, expert parallel": ("moe", ("-tp", "2", "--enable-expert-parallel"), 0),
    "moe, data and expert parallel": ("moe", ("-dp", "2", "--enable-expert-parallel"), 0),
    "dense, pipeline parallel": ("dense", ("-pp", "2"), 0),
    "block fp8": ("fp8", ("-tp", "2"), 0),
    "block fp8 moe": ("fp8 moe", ("-tp", "2", "--enable-expert-parallel"), 0),
    "nvfp4": ("nvfp4", ("-tp", "2"), 56),  # The layers' own scales, which vLLM inverts.
    "mxfp4": ("mxfp4", ("-tp", "2", "--worker-cls", "vllm_cpu_worker.Mxfp4Worker"), 0),
    "a kernel that repacks": ("dense", ("-tp", "2", *REPACKING), 4),
}


def parameters_and_logprobs(engine):
    reply = engine.post("/v1/completions", prompt=PROMPT, max_tokens=1, prompt_logprobs=1)
    checksums = engine.post("/weight_checker", action="checksum")["checksums"]
    return checksums, reply["choices"][0]["prompt_logprobs"]


@pytest.mark.parametrize(("kind", "options", "rewritten"), CASES.values(), ids=CASES)
def test_it_equals_a_server_on_the_pulled_folder(tmp_path, kind, options, rewritten):
    plugin = ("--weight-transfer-config", '{"backend": "pulse"}')
    found = []
    with RealVllm(
        tmp_path, *options, *plugin, checkpoint=other_checkpoint(tmp_path, kind)
    ) as engine:
        start = parameters_and_logprobs(engine)
        for codec in ("context", "values"):
            with (
                Policy(tmp_path / codec, kind=kind, codec=codec) as policy,
                Follower(policy.stream, engine.url) as follower,
            ):
                for _ in range(1 + UPDATES):
                    policy.step()
                    follower.sync()
                load = follower.last_load
            assert (load["reloaded"], load["whole_tensors"]) == (False, 0)
            # A new scale changes its whole block, and the tensor may then go whole.
            assert load["rewritten_slices"] == rewritten or "fp8" in kind
            assert load["sparse_slices"] > (28 if kind == "nvfp4" else load["rewritten_slices"])
            found.append(parameters_and_logprobs(engine))
    pulse_rl.pull(policy.stream, tmp_path / "pulled")
    with RealVllm(tmp_path, *options, checkpoint=tmp_path / "pulled") as fresh:
        expected = parameters_and_logprobs(fresh)
    assert start[0] != expected[0] and start[1] != expected[1]
    assert found == [expected] * 2
