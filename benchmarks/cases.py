"""Lint each program in tests/cases and its repair, by each route.

Usage: python benchmarks/cases.py [--folder DIR] [check|dynamo|watch|confirm]...
"""

import argparse
import importlib
import statistics
import sys
import time
import warnings
from collections import Counter
from pathlib import Path

import torch

import fxlint
from fxlint.capture.core.program import Program
from fxlint.capture.eager.construction import watch_allocations
from fxlint.config import Options
from fxlint.linter import lint
from fxlint.sandbox.structure import tensors_in

FOLDER = Path(__file__).parents[1] / "tests" / "cases"
OPTIONS = {"check": Options(), "dynamo": Options(capture="dynamo"), "confirm": Options(confirm=True)}
ROUTES = [*OPTIONS, "watch"]


def report_on(case, name, route):
    """The report, and the CPU time that it took."""
    torch.manual_seed(0)
    module = vars(importlib.import_module(case.stem))
    with watch_allocations() as allocations:
        model = module[name](*module.get("get_init_inputs", list)())
    inputs = tuple(module["get_inputs"]())
    start = time.process_time()
    if route == "watch":
        with fxlint.watch() as report:
            losses = [each.float().sum() for _, each in tensors_in(model(*inputs)) if each.requires_grad]
            if losses:
                sum(losses).backward()
    else:
        report = lint(Program(model, inputs, unwritten=allocations.unwritten(model)), OPTIONS[route])
    return report, time.process_time() - start


def is_marked(case, finding):
    if finding.file != str(case):
        return False
    return finding.rule in case.read_text().splitlines()[finding.line - 1].partition("# hazard:")[2]


def measure(route, cases):
    totals, searches = Counter(), []
    for case in cases:
        faulty, seconds = report_on(case, "Model", route)
        repaired, _ = report_on(case, "Fixed", route)
        right = [each for each in faulty.shown if is_marked(case, each)]
        is_found = any(each.confirmed or route != "confirm" for each in right)
        totals.update(
            found=int(is_found), quiet=int(not repaired.shown), stray=len(faulty.shown) - len(right)
        )
        if route == "confirm":
            searches.append(seconds - report_on(case, "Model", "check")[1])
        if not is_found:
            print(f"  missed: {case.stem}")
        if repaired.shown:
            print(f"  false alarm: {case.stem}")
    print(
        "{}: of {}, {found} found, {quiet} repairs quiet, {stray} stray".format(route, len(cases), **totals)
    )
    if searches:
        print(f"  the median search adds {statistics.median(searches):.2f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("routes", nargs="*", metavar="ROUTE", help=f"some of {', '.join(ROUTES)}")
    parser.add_argument("--folder", type=Path, default=FOLDER, help="where the cases are")
    arguments = parser.parse_args()
    routes, cases = arguments.routes or ROUTES, sorted(arguments.folder.resolve().glob("*.py"))
    if not cases:
        parser.error(f"there are no cases in {arguments.folder}")
    if not set(routes) <= set(ROUTES):
        parser.error(f"the routes are {', '.join(ROUTES)}")
    warnings.simplefilter("ignore")
    sys.path.append(str(cases[0].parent))
    for route in routes:
        measure(route, cases)


if __name__ == "__main__":
    main()
