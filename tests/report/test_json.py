import json
import math
from dataclasses import replace

import numpy as np

from fxlint.finding import Bounds, Finding, Location, Step, Unchecked
from fxlint.report.json_format import format_json
from fxlint.report.result import Report


def test_every_field(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file = str(tmp_path / "model.py")
    finding = Finding(
        "div-by-zero",
        "note",
        "message",
        "help",
        Location(file, 25, 16),
        stack=(Location("/elsewhere/train.py", 40),),
        steps=(Step("cause", "a count", Location(file, 14, 5)), Step("effect", "NaN", None)),
        notes=("a note",),
        module="pool",
        dtype="float32",
    )
    gap = Unchecked("op", "mylib.fused", file, 9)
    report = Report("model.py:Model", (finding,), (gap,), (Bounds(0.0, None, nan=True),), ("B = 5",))
    report = replace(report, proven_safe=2, inferred=("x=float32[2]",), suppressed=3, baselined=4)
    assert json.loads(format_json([report])) == {
        "schema": 1,
        "coverage": {"analysed": [], "skipped": []},
        "targets": [
            {
                "target": "model.py:Model",
                "status": "partial",
                "unchecked": [{"kind": "op", "detail": "mylib.fused", "file": "model.py", "line": 9}],
                "outputs": [{"min": 0.0, "max": None, "nan": True, "inf": False}],
                "assumptions": ["B = 5"],
                "proven_safe": 2,
                "inferred": ["x=float32[2]"],
                "inferred_init": [],
                "suppressed": 3,
                "baselined": 4,
                "findings": [
                    {
                        "rule": "div-by-zero",
                        "severity": "note",
                        "phase": "forward",
                        "message": "message",
                        "help": "help",
                        "file": "model.py",
                        "line": 25,
                        "column": 16,
                        "stack": [{"file": "/elsewhere/train.py", "line": 40}],
                        "confirmed": False,
                        "failure": None,
                        "trigger": None,
                        "condition": None,
                        "advisory": False,
                        "steps": [
                            {
                                "role": "cause",
                                "message": "a count",
                                "file": "model.py",
                                "line": 14,
                                "column": 5,
                            },
                            {"role": "effect", "message": "NaN", "file": None, "line": None, "column": None},
                        ],
                        "notes": ["a note"],
                        "module": "pool",
                        "dtype": "float32",
                        "fix": None,
                    }
                ],
            }
        ],
    }


def test_failed_target_has_its_error_and_empty_lists():
    (entry,) = json.loads(format_json([Report("a.py:A", error="no", error_location=Location("a.py", 3))]))[
        "targets"
    ]
    assert (entry["status"], entry["error"], entry["error_location"]["line"]) == ("failed", "no", 3)
    assert entry["findings"] == entry["unchecked"] == entry["outputs"] == []


def test_bounds_are_strict_json_and_integers_stay_exact():
    outputs = (Bounds(-math.inf, math.nan), Bounds(np.float32(0.5), np.int64(2**63 - 1), nan=np.True_))
    assert json.loads(format_json([Report(outputs=outputs)]))["targets"][0]["outputs"] == [
        {"min": None, "max": None, "nan": False, "inf": False},
        {"min": 0.5, "max": 2**63 - 1, "nan": True, "inf": False},
    ]
