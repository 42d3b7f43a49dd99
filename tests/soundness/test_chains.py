"""Random programs: every real result and gradient lies inside what the whole pipeline proves."""

import os
import random

import pytest
import torch
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from tests.soundness.chains import Chain, build_chain

EXAMPLES = int(os.environ.get("SOUNDNESS_CHAINS", "200"))
thorough = settings(
    max_examples=EXAMPLES,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)


@pytest.fixture(autouse=True, scope="module")
def _failing_models_raise():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FXLINT_DEBUG", "1")
        yield


@thorough
@given(seed=st.integers(0, 2**32), steps=st.lists(st.integers(0, 99), min_size=1, max_size=7, unique=True))
def test_real_runs_stay_inside_the_proof(seed, steps):
    chain = build_chain(seed, steps)
    assert chain.violation(chain.proof(), random.Random(seed)) is None


# Each is increasing, so the ends of the input give the ends of the result.
_INCREASING = [
    "x + 3", "x - 0.25", "x * 1.5", "x / 4", "x.relu()", "x.clamp(-2, 50)", "x.tanh()", "x.sigmoid()",
    "x.t()", "x.flip(0).reshape(3, 3)", "x.sum(0, True).expand(3, 3)", "x.amax(1, True) + x", "x.cumsum(0)",
    "x.mean(1, True) + x", "torch.where(x > 1, x, 1)", "x.masked_fill(x < -1, -1)", "x.double().float()",
]  # fmt: skip


@settings(thorough, max_examples=EXAMPLES // 4)
@given(
    steps=st.lists(st.sampled_from(_INCREASING), max_size=6), low=st.integers(-8, 8), width=st.integers(0, 8)
)
@example(steps=_INCREASING[:6], low=-1, width=2)
def test_the_proof_of_an_increasing_chain_is_tight(steps, low, width):
    source = "def f(x, y, i, j):\n" + "".join(f"    x = {step}\n" for step in steps) + "    return x\n"
    chain = Chain(source, torch.float32, [(low, low + width)] * 2, None)
    chain.example = chain.inputs(random.Random(0))
    proof = chain.proof()
    least, greatest = (
        proof.program.function(torch.full((3, 3), float(end)), None, None, None) for end in chain.limits[0]
    )
    (bounds,) = proof.outputs
    assert not bounds.nan
    assert not bounds.inf
    assert (bounds.min, bounds.max) == pytest.approx(
        (least.min().item(), greatest.max().item()), rel=1e-3, abs=1e-3
    )


def test_the_generator_builds_long_general_programs():
    chains = [build_chain(seed, range(5)) for seed in range(30)]
    assert sum(chain.source.count("\n") - 3 for chain in chains) > 4 * len(chains)
    assert sum(chain.proof().is_general for chain in chains) > 0.7 * len(chains)
