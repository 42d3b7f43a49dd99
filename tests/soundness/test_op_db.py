"""A seeded slice of torch's OpInfo database. `make soundness` runs all of it."""

import random

import pytest
import torch

from fxlint.capture.core.program import Declaration, Program
from fxlint.ops.table import has_model
from fxlint.ops.tensors import range_of
from fxlint.torch_compat.dispatch import decomposition_of, describe
from tests.ops.harness import CheckEachOp
from tests.soundness.op_db import DTYPES, ENTRIES, check_entry
from tests.soundness.proofs import Proof

SLICE = random.Random(0).sample(sorted(ENTRIES), 70)
# Each of these once had a false proof.
REGRESSIONS = [("logit", "float32"), ("logit", "float16"), ("unique_consecutive", "int64")]


@pytest.fixture(autouse=True)
def _failing_models_raise(monkeypatch):
    monkeypatch.setenv("FXLINT_DEBUG", "1")


def test_a_slice_has_no_violations_and_few_unmodelled_ops():
    rng = random.Random(0)
    outcomes = [
        [check_entry(name, dtype, samples=1) for dtype in ("float32", rng.choice(DTYPES[1:]))]
        for name in SLICE
    ]
    assert [violation for pair in outcomes for outcome in pair for violation in outcome.violations] == []
    modelled = sum(single.counts["results"] > 0 and not single.unmodelled for single, _ in outcomes)
    assert modelled >= 0.95 * len(SLICE)


@pytest.mark.parametrize(("name", "dtype"), REGRESSIONS)
def test_an_entry_that_failed_before(name, dtype):
    outcome = check_entry(name, dtype, samples=8)
    assert outcome.counts["results"]
    assert outcome.violations == []


def test_a_result_outside_the_proof_is_noticed():
    declared = {"x": Declaration(None, 0, 1)}
    proof = Proof(Program(lambda x: x * x, (torch.rand(3),), declared=declared), small_seeds=True)
    assert proof.violation([torch.rand(3)], random.Random(0)) is None
    assert "output 0" in proof.violation([torch.full((3,), 1.5)], random.Random(0))


def test_every_core_op_has_a_model_or_a_decomposition():
    # Capture turns a copy into a cast, and reads a tensor's one element itself.
    handled_by_capture = {"copy", "_local_scalar_dense", "resize"}
    names = {name.removeprefix("aten::").partition(".")[0] for name in torch._C._dispatch_get_all_op_names()}
    packets = [getattr(torch.ops.aten, name) for name in names if hasattr(torch.ops.aten, name)]
    ops = [getattr(packet, overload) for packet in packets for overload in packet.overloads()]
    core = {op: describe(op) for op in ops if torch.Tag.core in op.tags}
    assert len(core) > 150
    missing = [
        str(op)
        for op, info in core.items()
        if not (
            has_model(info.name, info.overload) or decomposition_of(op) or info.name in handled_by_capture
        )
    ]
    assert missing == []


@pytest.mark.parametrize("by_position", [True, False])
def test_the_range_of_a_conjugated_view_inside_a_dispatch_mode(by_position):
    class Looking(CheckEachOp):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.extend(range_of(view, by_position=by_position) for view in views)
            return func(*args, **(kwargs or {}))

    numbers = torch.tensor([1 + 2j, 3 + 4j])
    seen, views = [], [numbers.conj(), numbers.conj().imag]
    with Looking():
        torch.ones(1)
    assert [(each.min, each.max) for each in seen] == [(-4, 3), (-4, -2)]
