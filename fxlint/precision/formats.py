"""A plan as JSON, and as the HTML report with its chart of ranges."""

from __future__ import annotations

import math
from pathlib import Path

from fxlint.finding import Bounds, Finding, LayerRange
from fxlint.precision.plan import Layer, PlanData
from fxlint.precision.text import source_of
from fxlint.report.formats import render
from fxlint.report.json_format import SCHEMA
from fxlint.report.result import Report
from fxlint.report.source import display_path, json_text


def format_json(plan: PlanData) -> str:
    layers = [
        {
            "module": each.module,
            "verdict": each.verdict,
            "bound": each.bound,
            "peak": each.peak,
            "margin": _finite(each.margin),
            "kind": each.kind,
            "op": each.op,
            "file": display_path(each.location.file) if each.location else None,
            "line": each.location.line if each.location else None,
            "overflow_starts": each.is_start,
            "underflow": each.underflow,
        }
        for each in plan.layers
    ]
    figures = {name: _finite(getattr(plan, name)) for name in ("error", "relative_error", "kept_share")}
    sizes = {name: getattr(plan, name) for name in ("bytes_before", "bytes_after", "batches")}
    head = {"schema": SCHEMA, "target": plan.target, "dtype": plan.dtype, "layers": layers, "keep": plan.keep}
    return json_text(
        head | figures | sizes | {"source": source_of(plan), "assumptions": list(plan.assumptions)}
    )


def format_html(plan: PlanData, root: Path) -> str:
    def both_ways(size: float | None) -> Bounds:
        return Bounds(inf=True) if size is None else Bounds(-size, size)

    report = Report(
        plan.target,
        tuple(_finding(each, plan) for each in plan.layers if each.is_start),
        assumptions=(
            *plan.assumptions,
            "the likely range is the peak on the batches, and holds for those only",
        ),
        proven_safe=sum(each.verdict == "proven" for each in plan.layers),
        layers=tuple(
            LayerRange(each.module, each.location, plan.dtype, both_ways(each.bound), both_ways(each.peak))
            for each in plan.layers
        ),
    )
    return render("html", [report], root)


def _finding(layer: Layer, plan: PlanData) -> Finding:
    return Finding(
        "half-overflow",
        "error",
        f"an overflow starts here: this {layer.op} reaches {layer.peak:,.0f}, past the end of {plan.dtype}",
        f"apply the plan:\n{source_of(plan)}",
        layer.location,
        module=layer.module,
        dtype=plan.dtype,
        trigger="example",
    )


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
