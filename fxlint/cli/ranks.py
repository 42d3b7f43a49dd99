"""`torchrun -m fxlint run`: each rank checks its own process, and rank 0 reports for those of its machine."""

from __future__ import annotations

import os
import pickle
import time
from dataclasses import replace
from pathlib import Path

from fxlint.finding import Unchecked
from fxlint.policy import merged
from fxlint.report.result import Report

PEER_ENDED = "the rest of this iteration, as another rank had ended"
_PATIENCE = 120.0
"""How long rank 0 waits for another's report. They all analyse at the same time."""


def rank() -> int:
    return (
        int(os.environ["RANK"]) if os.environ.get("RANK", "").isdigit() and "WORLD_SIZE" in os.environ else 0
    )


def hand_in(report: Report) -> None:
    if (folder := _folder()) is not None:
        draft = folder / f"fxlint-{rank()}.tmp"
        draft.write_bytes(pickle.dumps(report))
        draft.replace(draft.with_suffix(".report"))


def with_other_ranks(report: Report) -> Report:
    """Each rank has batches of its own, so a fault may show on one alone."""
    folder, others = _folder(), []
    if folder is None or report.error is not None:
        return report
    deadline = time.monotonic() + _PATIENCE
    for other in range(1, int(os.environ.get("LOCAL_WORLD_SIZE", 1))):
        while not (file := folder / f"fxlint-{other}.report").exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        others.append(pickle.loads(file.read_bytes()) if file.exists() else _missing(other))
    findings = merged(each for one in (report, *others) for each in one.findings)
    gaps = dict.fromkeys(
        gap for one in (report, *others) for gap in one.unchecked if gap.detail != PEER_ENDED
    )
    return replace(report, findings=tuple(findings), unchecked=tuple(gaps))


def _missing(other: int) -> Report:
    return Report(unchecked=(Unchecked("branch", f"rank {other}, which gave no report"),))


def _folder() -> Path | None:
    """The directory that torchrun makes for this attempt, which its workers share."""
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE")
    folder = Path(error_file).parent.parent if error_file else None
    return folder if folder and folder.is_dir() else None
