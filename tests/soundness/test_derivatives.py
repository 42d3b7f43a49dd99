"""A seeded slice of the sweep of derivatives. `make soundness` runs all of it."""

import random
from collections import Counter

import pytest
import torch
import torch.nn.functional as F

from fxlint.analysis.engine import bounding
from fxlint.capture.core.program import Declaration, Program
from tests.soundness.derivatives import ENTRIES, check_entry, check_function
from tests.soundness.proofs import Proof

SLICE = random.Random(0).sample(sorted(ENTRIES), 12)
# Each of these fails at an edge, and the last two once did so with a false proof.
FAILING = ["nn.functional.mish", "nn.functional.normalize", "linalg.pinv.hermitian", "lu"]
SLOTS = torch.tensor([[0], [0], [2]]).expand(3, 4)
BOUNDED_BY_A_RELATION = {
    "norm": lambda x: x.norm(dim=1),
    "norm in float64": lambda x: x.norm(dtype=torch.float64),
    "dist": lambda x: torch.dist(x[0], x[1:]),
    "largest magnitude": lambda x: x.norm(p=torch.inf, dim=0),
    "least magnitude": lambda x: x.norm(p=-torch.inf),
    "amin": lambda x: x.amin(1),
    "median": lambda x: x.median(),
    "segment max": lambda x: x.flip(0).scatter_reduce(0, SLOTS, x, "amax", include_self=False),
    "logsumexp": lambda x: x.logsumexp(1),
    "cdist": lambda x: torch.cdist(x, x.flip(1), compute_mode="use_mm_for_euclid_dist"),
}


@pytest.fixture(autouse=True)
def _failing_models_raise(monkeypatch):
    monkeypatch.setenv("FXLINT_DEBUG", "1")


def test_a_slice_has_no_violations():
    outcomes = [check_entry(name, dtype, samples=1) for name in SLICE for dtype in ("float32", "float16")]
    assert [violation for outcome in outcomes for violation in outcome.violations] == []
    assert sum(outcome.counts["runs"] for outcome in outcomes) > 1000


@pytest.mark.parametrize("name", FAILING)
def test_an_entry_that_fails_at_an_edge_is_not_silent(name):
    outcome = check_entry(name, "float32", samples=2)
    assert outcome.counts["checks"]
    assert outcome.violations == []


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.logit(1e-12),
        lambda x: F.batch_norm(x.tanh().half(), None, None, training=True, eps=1e-12),
    ],
)
def test_a_gradient_is_not_proven_finite_by_an_epsilon_that_is_too_small(function):
    counts = Counter()
    assert check_function(function, [torch.rand(4, 3)], random.Random(0), counts) is None
    assert counts["checks"]


def test_a_false_proof_is_noticed(monkeypatch):
    def problem():
        return check_function(lambda x: x.std(), [torch.randn(16)], random.Random(0), Counter())

    assert problem() is None
    monkeypatch.setattr(
        bounding, "bound_of", lambda value, _: (-1.0, 1.0) if value.info.is_derivative else None
    )
    assert "proven finite" in problem()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", BOUNDED_BY_A_RELATION)
def test_a_relation_in_a_formula_holds_where_squares_underflow(name, dtype):
    function, rng, info = BOUNDED_BY_A_RELATION[name], random.Random(0), torch.finfo(dtype)
    program = Program(function, (torch.rand(3, 4, dtype=dtype),), declared={"x": Declaration(None, -9, 9)})
    proof = Proof(program, small_seeds=True)
    for size in (0, 1, info.tiny * info.eps, info.tiny, 2.6e-23, 4.4e-23, 6e-23):
        for pattern in (torch.eye(3, 4), torch.ones(3, 4), torch.randn(3, 4).clamp(-2, 2)):
            assert proof.violation([(pattern * size).to(dtype)], rng) is None
    assert proof.results_checked
