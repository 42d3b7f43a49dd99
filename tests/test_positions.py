"""The columns of an instruction, which Python 3.10 does not record."""

import runpy
import sys

from fxlint.source.frames import location_of

SOURCE = """
from __future__ import annotations

def run(x):
    y = x / (x + 1) / x.log()
    y *= (lambda: x[0])() + (lambda: -x)()
    return (
        y.log()
        .log()
    )
"""


def test_each_operation_has_its_own_span(tmp_path):
    seen = []

    def note(self, *args):
        place = location_of(sys._getframe(1))
        seen.append(SOURCE.splitlines()[place.line - 1][place.column - 1 : place.end_column - 1])
        return self

    names = ("__add__", "__truediv__", "__imul__", "__getitem__", "__neg__", "log")
    (tmp_path / "m.py").write_text(SOURCE)
    runpy.run_path(str(tmp_path / "m.py"))["run"](type("Noting", (), dict.fromkeys(names, note))())
    assert seen == [
        "x + 1",
        "x / (x + 1)",
        "x.log()",
        "x / (x + 1) / x.log()",
        "x[0]",
        "-x",
        "(lambda: x[0])() + (lambda: -x)()",
        "y *= (lambda: x[0])() + (lambda: -x)()",
        "y.log()",
        "log()",
    ]
