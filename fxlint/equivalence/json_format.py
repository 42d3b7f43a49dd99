"""The JSON format of a comparison. Add keys freely, and never rename one."""

from __future__ import annotations

import math
from dataclasses import asdict
from typing import Any

from fxlint.equivalence.data import Accuracy
from fxlint.equivalence.result import Comparison
from fxlint.report.json_format import SCHEMA
from fxlint.report.source import display_path, json_text


def format_comparison(targets: tuple[str, str], result: Comparison) -> str:
    return json_text(
        {
            "schema": SCHEMA,
            "status": "partial" if result.unchecked else "complete",
            "equivalent": result.equivalent,
            "targets": list(map(_target, targets, result.accuracy)),
            "differences": list(map(asdict, result.differences)),
            "warnings": list(map(asdict, result.warnings)),
            "rtol": result.rtol,
            "atol": result.atol,
            "assert_close": result.assert_close,
            "seeds": result.seeds,
            "margin": result.margin,
            "gap": result.gap,
            "reference_gap": _finite(result.reference_gap),
            "threshold": _finite(result.threshold),
            "gradients": result.gradients,
            "edge_inputs": result.edge_inputs,
            "notes": list(result.notes),
            "unchecked": [
                asdict(gap) | {"file": gap.file and display_path(gap.file)} for gap in result.unchecked
            ],
            "inferred": list(result.inferred),
        }
    )


def format_failure(targets: tuple[str, str], error: str) -> str:
    entries = [{"target": target} for target in targets]
    return json_text(
        {"schema": SCHEMA, "status": "failed", "equivalent": None, "targets": entries, "error": error}
    )


def _target(target: str, accuracy: Accuracy) -> dict[str, Any]:
    location = accuracy.location
    return {
        "target": target,
        "dtype": accuracy.dtype,
        "error": _finite(accuracy.error),
        "gradient_error": _finite(accuracy.gradient_error),
        "file": location and display_path(location.file),
        "line": location and location.line,
        "ops": list(accuracy.ops),
        "line_error": _finite(accuracy.line_error),
    }


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
