"""The analysis asks for traits. A list of op names anywhere else goes stale when an op is added."""

import ast
from collections import Counter

from fxlint.ops.table import has_model
from tests.files import ROOT

KNOW_SPELLINGS = ("ops/", "analysis/relations/", "analysis/canonical.py", "analysis/match.py")
ALLOWED = {
    # A formula or a phrase for each op.
    "analysis/refine/inverse.py": 1, "rules/_words.py": 1, "rules/domain.py": 1,
    # They watch real calls, or read dynamo's graphs, whose names are not those of the table.
    "equivalence/shadow_execution.py": 2, "runtime/calls.py": 3, "witness/descent.py": 1,
    "witness/observer.py": 1,
    # They read the names by which the source calls things.
    "repairs/empty.py": 2, "repairs/guards.py": 3, "repairs/stable_forms.py": 1, "repairs/widening.py": 1,
    # These layers lie below the table.
    "capture/live/replay.py": 1, "capture/live/rounding.py": 1,
    "capture/core/memory.py": 3, "capture/core/recorder.py": 1, "capture/core/symbols.py": 1,
    "capture/dynamo/replay.py": 1, "capture/eager/construction.py": 1, "capture/eager/draws.py": 2,
    "capture/live/recorder.py": 1, "capture/live/session.py": 1, "capture/live/sizes.py": 1,
    "capture/live/step.py": 2, "sandbox/weightless/costs.py": 4, "sandbox/weightless/mode.py": 1,
    "sandbox/weightless/samples.py": 11, "sandbox/weightless/selections.py": 1,
    "targets/inference/demands.py": 2, "targets/inference/probe.py": 3, "torch_compat/dispatch.py": 1,
    "torch_compat/symbolic.py": 1,
}  # fmt: skip


def lists_in(file):
    """The sets, tuples, lists and dicts that name three ops or more."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        items = node.keys if isinstance(node, ast.Dict) else getattr(node, "elts", ())
        words = [each.value for each in items if isinstance(each, ast.Constant) and type(each.value) is str]
        if sum(has_model(word, "default") for word in words) >= 3:
            yield node


def test_no_new_list_of_op_names():
    files = {file.relative_to(ROOT / "fxlint").as_posix(): file for file in ROOT.glob("fxlint/**/*.py")}
    found = Counter(
        name for name in files if not name.startswith(KNOW_SPELLINGS) for _ in lists_in(files[name])
    )
    assert dict(found) == ALLOWED, (
        "give the ops a trait in fxlint/ops/traits.py, or update ALLOWED if one went"
    )
