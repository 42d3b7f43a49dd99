"""Run each program in tests/cases under the guard, on the input with which its oracle makes it fail.

Usage: python benchmarks/guard_cases.py [NAME]... [--no-inductor] [--checks unproven] [--verbose]
"""

import argparse
import importlib
import logging
import sys
import warnings
from collections import Counter
from pathlib import Path

import torch

import fxlint

CASES = sorted((Path(__file__).parents[1] / "tests" / "cases").glob("*.py"))
OTHER_FAILURES = {
    "attention_pool_minus_1e9_under_amp": "torch rejects the constant",
    "batch_hard_triplet_one_identity": "torch rejects the max of nothing",
    "centroid_loss_from_where_indices": "a gradient is lost",
    "edge_agreement_after_argmax": "a gradient is lost",
    "line_vote_loss_from_argwhere": "a gradient is lost",
    "quality_index_negative_variance_beats_epsilon": "a finite result is wrong",
    "rotary_table_follows_cast_buffer": "a finite result is wrong",
    "row_ids_packed_with_floats": "a finite result is wrong",
    "teacher_average_in_bf16": "an average stalls",
    "top1_gate_softmax_of_one": "a gradient is lost",
}
"""The programs that fail by no NaN, inf, wrap or bad index."""


def error_of(case, name, **options):
    """What the guard raises when the oracle runs this class, or None."""
    program = vars(importlib.import_module(case.stem))
    errors = []

    def stop(error):
        errors.append(error)  # An oracle may catch it.
        raise error

    torch.compiler.reset()
    torch.manual_seed(0)
    try:
        program["goes_wrong"](lambda *args: fxlint.guard(program[name](*args), on_fault=stop, **options))
    except fxlint.NumericalError:
        assert errors
    return errors[0] if errors else None


def goes_wrong_unguarded(case, name, inductor):
    program = vars(importlib.import_module(case.stem))
    backend = "inductor" if inductor else "eager"
    torch.compiler.reset()
    torch.manual_seed(0)
    return program["goes_wrong"](lambda *args: torch.compile(program[name](*args), backend=backend))


def outcome_of(case, name, options):
    """A verdict, and the guard's error. What also happens without the guard has a verdict of its own."""
    try:
        error = error_of(case, name, **options)
    except Exception as crash:
        try:
            goes_wrong_unguarded(case, name, options["inductor"])
        except type(crash):
            return "torch.compile fails, unguarded too", None
        return f"FAILS ONLY UNDER THE GUARD: {str(crash).splitlines()[0]}", None
    if name == "Fixed":
        return "FALSE ALARM" if error else "quiet", error
    if error:
        return "caught" if is_marked(case, error.finding) else "ELSEWHERE", error
    # Inductor rounds in other places than eager code does.
    goes_wrong = goes_wrong_unguarded(case, name, options["inductor"])
    return "NOT RAISED" if goes_wrong else "does not go wrong once compiled", None


def is_marked(case, finding):
    return finding.file == str(case) and "# hazard:" in case.read_text().splitlines()[finding.line - 1]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help="only programs whose name contains this")
    parser.add_argument("--no-inductor", action="store_true")
    parser.add_argument("--checks", default="flagged")
    parser.add_argument("--verbose", action="store_true", help="print each error in full")
    arguments = parser.parse_args()
    options = {"inductor": not arguments.no_inductor, "checks": arguments.checks}
    warnings.simplefilter("ignore", fxlint.HazardWarning)
    logging.disable(logging.NOTSET if arguments.verbose else logging.WARNING)
    sys.path.append(str(CASES[0].parent))
    totals = {"Model": Counter(), "Fixed": Counter()}
    for case in CASES:
        if arguments.names and not any(name in case.stem for name in arguments.names):
            continue
        for name, counts in totals.items():
            if name == "Model" and case.stem in OTHER_FAILURES:
                print(f"{case.stem}:{name}: {OTHER_FAILURES[case.stem]}")
                continue
            verdict, error = outcome_of(case, name, options)
            counts[verdict] += 1
            detail = f": {error if arguments.verbose else str(error).splitlines()[0]}" if error else ""
            print(f"{case.stem}:{name}: {verdict}{detail}", flush=True)
    for name, counts in totals.items():
        print(f"\n{name}, of {counts.total()}:")
        for verdict, count in counts.most_common():
            print(f"{count:4} {verdict}")


if __name__ == "__main__":
    main()
