import copy
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, GPT2Config, MambaConfig

from pulse_rl._errors import InvalidArgumentError
from pulse_rl._rl.proof import (
    PROOF_BYTES_PER_TOKEN,
    Claim,
    Errors,
    Tolerances,
    check_group,
    check_text,
    find_rejections,
    make_proof,
)
from pulse_rl._rl.replay import replay
from pulse_rl._rl.rollouts import Sampler
from pulse_rl._rl.settings import SamplingSettings
from pulse_rl._rl.tasks import Problem
from pulse_rl._rl.tasks.arithmetic import Arithmetic
from reference import proofs

from .tiny_policy import SHAPE, TOKENS, tiny_config, tiny_tokenizer

PROBLEM = Problem("12+34=")
LONGEST = 12
END, SEVEN = TOKENS.index("<end>"), TOKENS.index("7")


def new_model(config=None, seed=0):
    config = config or tiny_config()
    config.initializer_range = 0.1  # The default gives every token nearly the same probability.
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).float().eval()


def sampler_of(model, **settings):
    settings = SamplingSettings(rollouts=16, max_new_tokens=LONGEST, **settings)
    return Sampler(model, tiny_tokenizer(), Arithmetic(), settings)


def claims_of(sampler, seed=b"seed"):
    [group] = sampler.sample([PROBLEM], [seed], keep_hidden=True)
    return [
        Claim(one.tokens, one.logprobs, make_proof(one.hidden, one.tokens, key), key, seed, index)
        for index, one in enumerate(group.rollouts)
        for key in [b"key %d" % index]
    ]


def rescored(sampler, claims):
    """The same text, with the proofs and log-probabilities that the sampler's model gives it."""
    texts = [claim.tokens for claim in claims]
    replays = replay(sampler.model, sampler.prompt_tokens(PROBLEM), texts, 1)
    return [
        replace(claim, logprobs=one.logprobs, proof=make_proof(one.hidden, claim.tokens, claim.key))
        for claim, one in zip(claims, replays, strict=True)
    ]


def failed(sampler, claims, tolerances=None):
    findings = check_group(sampler, sampler.prompt_tokens(PROBLEM), claims, tolerances)
    return [getattr(finding, "check", None) for finding in findings]


@pytest.fixture(scope="module")
def validator():
    return sampler_of(new_model())


@pytest.fixture(scope="module")
def claims(validator):
    claims = claims_of(validator)
    assert len({len(claim.tokens) for claim in claims}) > 3
    return claims


@pytest.fixture(scope="module")
def full(claims):
    """Those that reached the longest length."""
    full = [claim for claim in claims if len(claim.tokens) == LONGEST]
    assert len(full) > 2
    return full


def test_a_proof_takes_eight_bytes_a_token(claims):
    assert PROOF_BYTES_PER_TOKEN == 8
    assert all(len(claim.proof) == 8 * len(claim.tokens) for claim in claims)


@pytest.mark.parametrize(
    ("dtype", "attention", "settings"),
    [
        (torch.float32, "sdpa", {"sampling_batch": 3}),
        (torch.bfloat16, "sdpa", {}),
        (torch.bfloat16, "eager", {"temperature": 0.3}),
        (torch.float32, "eager", {"temperature": 2}),
    ],
)
def test_honest_rollouts_pass_under_other_arithmetic(validator, dtype, attention, settings):
    model = copy.deepcopy(validator.model).to(dtype)
    model.set_attn_implementation(attention)
    claims = claims_of(sampler_of(model, **settings))
    assert failed(sampler_of(validator.model, **settings), claims) == [None] * 16


@pytest.mark.parametrize(
    "config",
    [
        GPT2Config(n_embd=32, n_layer=1, n_head=2, n_positions=32, **SHAPE),
        MambaConfig(hidden_size=32, num_hidden_layers=1, state_size=4, **SHAPE),
    ],
    ids=["absolute positions", "recurrent"],
)
def test_other_architectures_are_checked(config):
    sampler = sampler_of(new_model(config))
    assert failed(sampler, claims_of(sampler)) == [None] * 16
    assert failed(sampler_of(new_model(config, seed=1)), claims_of(sampler)) == ["proof"] * 16


def test_tolerances_are_obeyed(validator):
    claims = claims_of(sampler_of(copy.deepcopy(validator.model).bfloat16()))
    assert set(failed(validator, claims, Tolerances(logprobs_drift=0, logprobs_burst=0))) == {
        "logprobs"
    }


@pytest.mark.parametrize("fill", [bytes, lambda n: b"\xff" * n, np.random.default_rng(0).bytes])
def test_a_guessed_proof_fails(validator, claims, fill):
    guesses = [replace(claim, proof=fill(len(claim.proof))) for claim in claims]
    assert failed(validator, guesses) == ["proof"] * 16


def test_a_copied_rollout_fails_under_the_copiers_key(validator, claims):
    assert failed(validator, [replace(c, key=b"copier") for c in claims]) == ["proof"] * 16


def test_a_rollout_for_another_prompt_fails(validator, claims):
    rejections = check_group(validator, validator.prompt_tokens(Problem("9*9+1=")), claims)
    assert [rejection.check for rejection in rejections] == ["proof"] * 16


@pytest.mark.parametrize("position", range(LONGEST))
def test_an_edited_token_fails(validator, full, position):
    tokens = list(full[0].tokens)
    tokens[position] = SEVEN + (tokens[position] == SEVEN)
    assert failed(validator, [replace(full[0], tokens=tokens)]) == ["proof"]


def test_another_model_fails_and_scoring_its_text_again_does_not_help(validator):
    claims = claims_of(sampler_of(new_model(seed=1)))
    assert failed(validator, claims) == ["proof"] * 16
    long = [claim for claim in claims if len(claim.tokens) == LONGEST]
    assert set(failed(validator, rescored(validator, long))) == {"draws"}


def test_the_right_models_text_from_other_draws_fails(validator, full):
    assert set(failed(validator, [replace(claim, seed=b"other") for claim in full])) == {"draws"}
    assert set(failed(validator, [replace(claim, index=99) for claim in full])) == {"draws"}


def test_one_false_log_probability_fails_only_its_rollout_and_is_named(validator, claims, full):
    logprobs = list(full[0].logprobs)
    logprobs[5] -= 3
    mixed = [*claims[:3], replace(full[0], logprobs=logprobs), replace(claims[3], proof=b"")]
    assert failed(validator, mixed) == [None, None, None, "logprobs", "form"]
    rejection = check_group(validator, validator.prompt_tokens(PROBLEM), mixed)[3]
    assert "at token 5: off by 3 a token" in rejection.reason


def test_a_long_response_cannot_hide_a_forged_passage():
    quiet = np.zeros(8000)
    forged = quiet.copy()
    forged[4000:4004] = 4
    assert not list(find_rejections(Errors(quiet, quiet, quiet), Tolerances(), 1))
    [rejection] = find_rejections(Errors(forged, quiet, quiet), Tolerances(), 1)
    assert "tokens 4000 to 4003" in rejection.reason


@pytest.mark.parametrize("count", [1, 100])
def test_the_limit_is_the_documented_one(count):
    limits = Tolerances(draws_drift=0.5, draws_burst=2)
    quiet, limit = np.zeros(count), np.full(count, 0.5 + 2 * (1 + math.log(count)) / count)
    assert not list(find_rejections(Errors(quiet, quiet, 0.999 * limit), limits, 1))
    assert [
        one.check for one in find_rejections(Errors(quiet, quiet, 1.001 * limit), limits, 1)
    ] == ["draws"]


def test_a_validator_whose_model_gives_nan_accepts_nothing(validator, claims):
    broken = copy.deepcopy(validator.model)
    broken.lm_head.weight = torch.nn.Parameter(torch.full_like(broken.lm_head.weight, math.nan))
    assert failed(sampler_of(broken), claims) == ["logprobs"] * 16


@pytest.mark.parametrize(
    ("tokens", "change", "check", "reason"),
    [
        ([], {}, "form", "has 0 tokens"),
        ([SEVEN] * LONGEST + [END], {}, "form", "has 13 tokens"),
        ([len(TOKENS), END], {}, "form", "token 0 is not one of"),
        ([SEVEN, -1], {}, "form", "token 1 is not one of"),
        ([2**70], {}, "form", "token 0 is not one of"),
        ([END], {"logprobs": []}, "form", "0 log-probabilities for 1"),
        ([END], {"logprobs": [math.nan]}, "form", "not a finite number"),
        ([END], {"logprobs": [-math.inf]}, "form", "not a finite number"),
        ([END], {"logprobs": [0.5]}, "form", "at most 0"),
        ([END], {"proof": bytes(9)}, "form", "has 9 bytes"),
        ([SEVEN, END, END], {}, "ending", "goes on after token 1"),
        ([SEVEN, SEVEN], {}, "ending", "stops after 2 of 12"),
    ],
)
def test_a_malformed_claim_never_reaches_the_model(validator, tokens, change, check, reason):
    claim = Claim(tokens, [-1.0] * len(tokens), bytes(8 * len(tokens)), b"key", b"seed", 0)
    claim = replace(claim, **change)
    assert reason in check_text(validator, claim).reason
    with validator.model.register_forward_pre_hook(lambda *_: pytest.fail("the model ran")):
        assert failed(validator, [claim]) == [check]


def shapes_read(model, run):
    shapes = []
    embedding = model.get_input_embeddings()
    with embedding.register_forward_pre_hook(lambda _, ids: shapes.append(tuple(ids[0].shape))):
        return run(), shapes


def test_checking_reads_the_prompt_and_each_distinct_response_once(validator, full):
    verdicts, shapes = shapes_read(validator.model, lambda: failed(validator, full + full))
    assert not any(verdicts)
    assert shapes == [(1, len(PROBLEM.prompt)), (len(full), LONGEST - 1)]


@pytest.mark.parametrize("batch_tokens", [1, 5, 30])
def test_a_small_budget_splits_the_pass_and_changes_nothing(validator, claims, batch_tokens):
    prompt, texts = [SEVEN], [claim.tokens for claim in claims]
    whole = replay(validator.model, prompt, texts, 1)
    pieces, shapes = shapes_read(
        validator.model, lambda: list(replay(validator.model, prompt, texts, 1, batch_tokens))
    )
    assert max(map(math.prod, shapes)) <= batch_tokens
    for one, other in zip(whole, pieces, strict=True):
        for ours, theirs in zip(one, other, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-4)


@pytest.mark.parametrize("shape", [(3, 8), (16,), (2, 1, 8), (2, 3)])
def test_make_proof_refuses_states_of_another_shape(shape):
    with pytest.raises(InvalidArgumentError, match="hidden"):
        make_proof(torch.ones(shape), [1, 2], b"key")


def test_a_proof_depends_on_the_values_and_not_their_dtype_or_layout():
    hidden = torch.randn(64, 2).bfloat16().T.requires_grad_()
    assert make_proof(hidden, [1, 2], b"") == make_proof(hidden.double().contiguous(), (1, 2), b"")


@pytest.mark.parametrize("width", [4, 7, 64, 577])
def test_the_format_is_the_documented_one(width):
    hidden = torch.randn(4, width, generator=torch.Generator().manual_seed(width))
    hidden[1] = hidden[1].bfloat16()
    hidden[2] = hidden[2].round()  # Ties at the floor.
    hidden[3, 1:] = 0
    tokens = [5, 0, 70000, 2**32 - 1]
    assert make_proof(hidden, tokens, b"key") == proofs.make_proof(hidden.tolist(), tokens, b"key")
