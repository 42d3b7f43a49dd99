"""A numerical-safety linter for PyTorch."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from fxlint._version import __version__
from fxlint.errors import FxlintError, NumericalError
from fxlint.finding import Bounds, Finding, HazardWarning

if TYPE_CHECKING:
    from fxlint.api import check
    from fxlint.backend import guard
    from fxlint.capture.core.assumption import assume
    from fxlint.equivalence.call import compare
    from fxlint.equivalence.result import Comparison
    from fxlint.ops.custom import register_op
    from fxlint.precision.planning import plan_precision
    from fxlint.report.result import Report
    from fxlint.runtime.transfers import verify_transfers
    from fxlint.watching import watch

__all__ = [
    "Bounds",
    "Comparison",
    "Finding",
    "FxlintError",
    "HazardWarning",
    "NumericalError",
    "Report",
    "__version__",
    "assume",
    "check",
    "compare",
    "guard",
    "plan_precision",
    "register_op",
    "verify_transfers",
    "watch",
]

# Imported on first use, so that `import fxlint` and `fxlint --help` do not wait for torch.
_LAZY = {
    "Comparison": "fxlint.equivalence.result",
    "Report": "fxlint.report.result",
    "assume": "fxlint.capture.core.assumption",
    "check": "fxlint.api",
    "compare": "fxlint.equivalence.call",
    "guard": "fxlint.backend",
    "plan_precision": "fxlint.precision.planning",
    "register_op": "fxlint.ops.custom",
    "verify_transfers": "fxlint.runtime.transfers",
    "watch": "fxlint.watching",
}

if not TYPE_CHECKING:  # A visible __getattr__ would hide misspelt names from type checkers.

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module 'fxlint' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(_LAZY[name]), name)
        return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
