"""Lint the field trial's targets in one process, and try to trigger each warning on real tensors.

Usage: python benchmarks/field/run.py [NAME]... [--verbose]
"""

import argparse
import inspect
import os
import random
import time
import warnings
from collections import Counter

import architectures
import components
import numpy as np
import torch
import transformers
from faults import find_faults
from triggers import TRIGGERS

import fxlint

TOTALS = ("targets", "analysed", "partial", "failed", "warnings", "triggered", "not triggered")


def find_targets(patterns):
    return {
        name: factory
        for module in (components, architectures)
        for name, factory in vars(module).items()
        if inspect.isfunction(factory) and not name.startswith("_")
        if not patterns or any(pattern in name for pattern in patterns)
    }


def build(factory):
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    return factory()


def reproduce(name, factory, finding):
    """The fault that the finding's trigger causes on the flagged line, or None."""
    place = finding.location
    file, function = (os.path.basename(place.file), place.function) if place else (None, None)
    make_inputs = TRIGGERS.get((name, finding.rule, file, function))
    if make_inputs is None:
        return None
    model, example = build(factory)
    for fault in find_faults(model, make_inputs(model, example)):
        if (fault.phase, fault.file, fault.line) == (finding.phase, finding.file, finding.line):
            return fault
    return None


def try_target(name, factory, verbose):
    """Print the results for one target, and return its share of the totals."""
    model, inputs = build(factory)
    start = time.perf_counter()
    try:
        report = fxlint.check(model, inputs)
    except Exception as error:  # A crash is a result of the trial, and must not end it.
        print(f"{name}: failed: {type(error).__name__}: {error}")
        return Counter(targets=1, failed=1)
    print(f"{name}: {report.status}, {time.perf_counter() - start:.1f} s")
    counts = Counter(
        targets=1, analysed=1, partial=int(report.status == "partial"), warnings=len(report.shown)
    )
    for entry in report.unchecked:
        print(f"  unchecked[{entry.kind}] {where(entry)}: {entry.detail}")
    for finding in report.shown:
        print(f"  {finding.severity}[{finding.rule}] {where(finding)}: {finding.message}")
        fault = reproduce(name, factory, finding)
        print(f"    triggered: {fault}" if fault else "    NOT TRIGGERED")
        counts["triggered" if fault else "not triggered"] += 1
    if verbose and report.shown:
        print(f"\n{report}\n")
    return counts


def where(entry):
    return f"{os.path.basename(entry.file)}:{entry.line}" if entry.file else "inside torch"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help="only targets whose name contains this")
    parser.add_argument("--verbose", action="store_true", help="also print fxlint's own reports")
    arguments = parser.parse_args()
    targets = find_targets(arguments.names)
    if not targets:
        parser.error("no target has such a name")
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    totals = Counter()
    for name, factory in targets.items():
        totals += try_target(name, factory, arguments.verbose)
    print("\n" + ", ".join(f"{label}: {totals[label]}" for label in TOTALS))


if __name__ == "__main__":
    main()
