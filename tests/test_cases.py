"""Faults from public bug reports, each beside its repair. The `# hazard:` markers are model-labelled."""

import re
import runpy
from pathlib import Path

import pytest
import torch

from fxlint.capture.core.program import Program
from fxlint.capture.eager.construction import watch_allocations
from fxlint.config import Options
from fxlint.linter import lint
from tests.checking import CLAMP_STOPS_GRADIENT_AT_BOUND

CASES = sorted(Path(__file__).with_name("cases").glob("*.py"))
MENDED_BY_TORCH = {"gaze_angle_clamped_to_closed_interval"} if CLAMP_STOPS_GRADIENT_AT_BOUND else set()
MORE = sorted(CASES[0].with_name("more").glob("*.py"))
"""Further kinds of fault. To save time, they have no snapshots and are not respelled."""
each_case = pytest.mark.parametrize("case", CASES + MORE, ids=lambda path: path.stem)


def check(case, name, adapt=lambda cls: cls, **options):
    torch.manual_seed(0)
    module = runpy.run_path(str(case))
    with watch_allocations() as allocations:
        model = adapt(module[name])(*module.get("get_init_inputs", list)())
    return lint(
        Program(model, tuple(module["get_inputs"]()), unwritten=allocations.unwritten(model)),
        Options(**options),
    )


def markers(case):
    found = (
        (number, re.search(r"# hazard: (.*)$", line))
        for number, line in enumerate(case.read_text().splitlines(), 1)
    )
    return {number: set(match[1].split(", ")) for number, match in found if match}


@each_case
def test_the_fault_is_reported_at_a_marked_line_and_nothing_else_is(case):
    marked = markers(case)
    shown = check(case, "Model").shown
    assert bool(shown) == (case.stem not in MENDED_BY_TORCH)
    for finding in shown:
        assert finding.line in marked
        assert finding.rule in set().union(*marked.values())


@each_case
def test_the_repair_is_analysed_in_full_and_quiet(case):
    report = check(case, "Fixed")
    assert (report.status, report.shown) == ("complete", ())


@each_case
def test_real_torch_shows_the_fault_and_not_after_the_repair(case):
    module = runpy.run_path(str(case))
    torch.manual_seed(0)
    assert bool(module["goes_wrong"](module["Model"])) == (case.stem not in MENDED_BY_TORCH)
    assert not module["goes_wrong"](module["Fixed"])


@pytest.mark.parametrize(
    "probe", sorted(Path(__file__).with_name("probes").glob("*.py")), ids=lambda path: path.stem
)
def test_a_probe_warns_only_if_its_name_says_so(probe):
    report = check(probe, "Model")
    assert all(gap.kind != "op" for gap in report.unchecked)
    assert bool(report.shown) == probe.name.startswith("warn_")


def shown_in(stem):
    return check(CASES[0].with_name(f"{stem}.py"), "Model").shown


def test_a_scatter_mean_names_the_scatter_that_counts():
    (finding,) = shown_in("core_scatter_mean_any_index")
    assert finding.message == "`hits` is 0 for a slot that no index points to, and 0/0 is NaN"
    assert [(step.role, step.location.line) for step in finding.steps] == [("cause", 14)]
    assert finding.help == "clamp the count (an empty mean becomes 0): `return total / hits.clamp(min=1)`"


def test_a_half_cast_before_attention_is_a_fault_of_the_backward_pass():
    (finding,) = shown_in("core_patch_attention_fp16")
    assert (finding.rule, finding.phase) == ("fp16-attention", "backward")
    assert "the backward pass can overflow while the forward pass stays finite" in finding.message


def test_nonzero_gives_both_the_lost_gradient_and_the_empty_mean():
    rules = [each.rule for each in shown_in("core_iou_loss_nonzero")]
    # The log of an overlap of 0 is a third fault, with a cause of its own.
    assert rules == ["nonzero-in-grad-path", "empty-reduction", "domain"]


def test_a_nan_index_leads_from_the_division_through_the_cast_to_the_indexing():
    (finding,) = shown_in("core_search_nan_to_index")
    cast, indexing = (step.message for step in finding.steps if step.role == "effect")
    assert finding.rule == "div-by-zero"
    assert "-9223372036854775808" in cast
    assert "indexing" in indexing


@pytest.mark.parametrize(
    ("stem", "cause"),
    [
        ("domain_alignment_self_distance", "each element minus itself is exactly 0"),
        ("alignment_recursion_unreachable_states", "this puts -inf there for every input"),
        ("additive_finfo_min_left_padding", "this product spans [-65,504, 0]"),
        ("grid_cell_of_border_box", "spans [0, 13]"),
    ],
)
def test_a_finding_names_where_its_value_comes_from(stem, cause):
    (finding,) = shown_in(stem)
    assert any(cause in step.message for step in finding.steps if step.role == "cause")


def test_a_gate_of_one_expert_blames_the_softmax():
    (finding,) = shown_in("top1_gate_softmax_of_one")
    assert finding.message.startswith("a softmax over one element")
