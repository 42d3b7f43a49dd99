"""Check levels 1 to 3 of KernelBench (github.com/ScalingIntelligence/KernelBench), as `fxlint check` does.

python benchmarks/kernelbench.py CHECKOUT [PATTERN]
"""

import argparse
import resource
import sys
import time
from collections import Counter
from pathlib import Path

from fxlint.config import Options
from fxlint.errors import FxlintError
from fxlint.linter import lint
from fxlint.report.result import Report
from fxlint.targets.address import locate
from fxlint.targets.loader import open_target
from fxlint.targets.request import Dialect, make_request


def check(file):
    """Anything but a failure of the target itself is a crash, and ends the run."""
    options = Options()
    request = make_request((), options, Dialect.COMMAND_LINE)
    try:
        with open_target(locate(f"{file}:Model"), request) as program:
            return lint(program, options)
    except FxlintError as error:
        return Report(error=str(error))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("pattern", nargs="?", default="level[123]/*.py", help="which files (%(default)s)")
    arguments = parser.parse_args()
    root = arguments.checkout / "KernelBench"
    files = sorted(root.glob(arguments.pattern))
    if not files:
        sys.exit(f"nothing in {root} matches {arguments.pattern}")
    statuses, seconds, warnings = Counter(), [], 0
    for file in files:
        start = time.process_time()
        report = check(file)
        seconds.append(time.process_time() - start)
        statuses[report.status] += 1
        warnings += len(report.shown)
        print(
            f"{file.relative_to(root)}: {report.status}, {seconds[-1]:.1f} s {report.error or ''}", flush=True
        )
        for finding in report.shown:
            print(f"    line {finding.line}: {finding.severity}[{finding.rule}] {finding.message}")
        for gap in report.unchecked:
            print(f"    unchecked: {gap.detail}")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"\n{len(files)} files: {', '.join(f'{count} {status}' for status, count in statuses.items())}")
    print(f"{warnings} warnings and errors")
    print(f"{sum(seconds):.0f} s of CPU time, at most {max(seconds):.1f} s a file; {peak:.2f} GB at the peak")


if __name__ == "__main__":
    main()
