"""A complete report without findings is true: no real run gives a NaN or an inf."""

import os

from tests.soundness.silent_programs import Tally, grow

SEEDS = int(os.environ.get("SOUNDNESS_CHAINS", "200")) // 4


def test_no_silent_program_fails_and_no_failing_example_passes(monkeypatch):
    monkeypatch.setenv("FXLINT_DEBUG", "1")
    tally = Tally()
    for seed in range(SEEDS):
        grow(seed, tally)
    assert not tally.problems, "\n\n".join(tally.problems)
    assert tally.silent > SEEDS
    assert tally.failing > SEEDS / 2
