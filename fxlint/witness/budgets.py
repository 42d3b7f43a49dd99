"""How much a search may do: seconds for `--confirm`, and runs for the short search that is the default."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from fxlint.analysis.engine.paths import Exploration
from fxlint.analysis.result import Analysis
from fxlint.config import Options
from fxlint.witness.trial import Runner

_SHARE_FOR_A_NOTE = 0.2
_OPS_IN_ALL = 40_000
"""What the short search may spend, in small ops. Memory and multiplications are converted to those."""
_OPS_TO_START_A_RUN = 60
_BYTES_FOR_AN_OP = 1 << 12
_WORK_FOR_AN_OP = 1 << 16
_LARGEST_SIZE = 1 << 16
_FEWEST_RUNS = 100
"""With fewer than this, the short search would find too little to be worth its time."""


@dataclass(frozen=True)
class Budget:
    clock: Callable[[Runner], float]
    for_a_warning: float
    for_a_note: float
    in_all: float
    is_short: bool = False
    wants_sole_cause: bool = False
    """Whether an input counts only if nothing else goes wrong on it."""


def thorough_budget(options: Options) -> Budget:
    seconds = options.confirm_seconds
    return Budget(lambda _: time.process_time(), seconds, seconds * _SHARE_FOR_A_NOTE, float("inf"))


def short_budget(found: Exploration, notes: int) -> Budget | None:
    """It counts runs, so that every machine gives the same result. None if the program is too costly."""
    recording = found.paths[0].recording
    path = found.paths[0]
    tests = Counter(each.site.frames for each in recording.branches if not each.is_check)
    # On another input, a loop that tests a tensor might never end, and a number might ask for any memory.
    may_run_away = max(tests.values(), default=0) > 1 or _has_free_size(path)
    if not (notes and recording.is_real and recording.cost) or found.unchecked or may_run_away:
        return None
    cost = recording.cost.bytes // _BYTES_FOR_AN_OP + recording.cost.work // _WORK_FOR_AN_OP
    runs = _OPS_IN_ALL // (_OPS_TO_START_A_RUN + len(recording.graph.nodes) + cost)
    if runs < _FEWEST_RUNS:
        return None
    return Budget(lambda runner: runner.runs, 0, max(runs // notes, _FEWEST_RUNS), runs, is_short=True)


def _has_free_size(path: Analysis) -> bool:
    numbers = {each.info.symbol: each.fact.likely for each in path.values if each.info.symbol is not None}
    sizes = (
        {size for each in path.values for size in each.shape if not isinstance(size, int)} if numbers else ()
    )
    return any(
        numbers[each].max > _LARGEST_SIZE for size in sizes for each in size.free_symbols if each in numbers
    )
