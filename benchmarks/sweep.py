"""How much of a public package `fxlint check .` analyses with no flag and no settings, and how fast.

    pip install -c constraints.txt -r benchmarks/field/requirements.txt
    python benchmarks/sweep.py [--reports DIR] [PACKAGE...]

Each installed package is copied to a scratch repository. Of the large ones only some directories are checked.
"""

import argparse
import ast
import importlib.util
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# The paths to check, and a file to edit. The last two were not looked at before their first run.
PACKAGES = {
    "pytorch_metric_learning": ([""], "losses/ntxent_loss.py"),
    "kornia": (["losses", "color", "morphology"], "losses/dice.py"),
    "monai": (["losses", "networks/blocks"], "losses/tversky.py"),
    "torchmetrics": (["regression", "functional/regression"], "functional/regression/mae.py"),
    "pytorchcv": (["models/[a-d]*.py"], "models/alexnet.py"),
    "nflows": ([""], "transforms/lu.py"),
    "vector_quantize_pytorch": ([""], "sim_vq.py"),
    "auraloss": ([""], "time.py"),
    "x_transformers": ([""], "dpo.py"),
    "normflows": ([""], "flows/planar.py"),
}
# The command, with a note of the CPU time that each target takes once its worker has been forked.
TIMED = """
import os, sys, time
from fxlint.cli.fixing import fixer
from fxlint.cli.job import Job
from fxlint.cli.main import main
log, run = os.open(sys.argv[1], os.O_WRONLY | os.O_CREAT | os.O_APPEND), Job.run
def timed(job, on_loaded):
    start = time.process_time()
    outcome = run(job, on_loaded)
    os.write(log, f"{time.process_time() - start}\\n".encode())
    return outcome
Job.run, fixer.FORMATS_WITH_FIXES = timed, ()  # The text report tries no repairs either.
main(sys.argv[2:])
sys.exit("torch" in sys.modules)
"""


def check(repository, paths):
    """The report, each target's CPU time, the wall time, and whether torch was imported."""
    log, start = repository / ".times", time.monotonic()
    log.write_text("")
    command = [sys.executable, "-c", TIMED, log, "check", *paths, "--format", "json"]
    run = subprocess.run(command, cwd=repository, capture_output=True, text=True)
    if not run.stdout:
        sys.exit(run.stderr)
    times = [float(line) for line in log.read_text().split()]
    return json.loads(run.stdout), times, time.monotonic() - start, bool(run.returncode)


def is_class(repository, target):
    file, _, name = target.rpartition(":")
    nodes = ast.walk(ast.parse((repository / file).read_bytes())) if file else ()
    return any(isinstance(node, ast.ClassDef) and node.name == name for node in nodes)


def measure(package, repository, reports):
    directories, edited = PACKAGES[package]
    (source,) = importlib.util.find_spec(package).submodule_search_locations
    shutil.copytree(source, repository / package, ignore=shutil.ignore_patterns("__pycache__"))
    paths = [f"{package}/{each}" if each else "." for each in directories]
    report, times, first, _ = check(repository, paths)
    _, _, second, has_torch = check(repository, paths)
    with (repository / package / edited).open("a") as file:
        file.write("\n# edited\n")
    again = len(check(repository, paths)[1])
    if reports:
        (reports / f"{package}.json").write_text(json.dumps(report))
    analysed, skipped = report["coverage"]["analysed"], report["coverage"]["skipped"]
    classes = [
        sum(is_class(repository, each) for each in names)
        for names in (analysed, [each["target"] for each in skipped])
    ]
    findings = (each for target in report["targets"] for each in target["findings"])
    warnings = {(each["rule"], each["file"], each["line"]) for each in findings if each["severity"] != "note"}
    deaths = [
        each for each in skipped if each["reason"].startswith(("timed out", "internal error", "the target"))
    ]
    print(
        f"{package}: classes {classes[0]}/{sum(classes)}, "
        f"functions {len(analysed) - classes[0]}/{len(analysed) + len(skipped) - sum(classes)}, "
        f"{len(warnings)} warnings, {len(deaths)} timed out or crashed; "
        f"{sum(times) / len(times):.2f} s for each of {len(times)} targets "
        f"(median {statistics.median(times):.2f}); "
        f"first run {first:.0f} s, second {second / first:.3f} of that{' with torch' * has_torch}; "
        f"{again} targets again after an edit",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("packages", nargs="*", default=list(PACKAGES), metavar="PACKAGE")
    parser.add_argument("--reports", type=Path, metavar="DIR", help="keep each JSON report there")
    options = parser.parse_args()
    for package in options.packages:
        with tempfile.TemporaryDirectory() as scratch:
            measure(package, Path(scratch).resolve(), options.reports)


if __name__ == "__main__":
    main()
