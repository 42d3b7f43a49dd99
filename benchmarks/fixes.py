"""How many of the faulty programs `--fix --unsafe-fixes` cures, and whether it harms anything.

python benchmarks/fixes.py
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves

ROOT = Path(__file__).parents[1]


def loaded(source):
    exec(source, namespace := {"__name__": "case"})
    return namespace


def ordinary_result(case, name):
    torch.manual_seed(0)
    inputs = case["get_inputs"]()
    outputs = case[name](*case.get("get_init_inputs", list)())(*inputs)
    return torch.cat(
        [each.detach().double().flatten() for each in tree_leaves(outputs) if torch.is_tensor(each)]
    )


def is_cured(before, after):
    """Its failure is gone, and its ordinary result is within 1% of the faulty or the repaired program's."""
    torch.manual_seed(0)
    if after["goes_wrong"](after["Model"]):
        return False
    result = ordinary_result(after, "Model")
    pairs = (
        (result[w.isfinite()], w[w.isfinite()])
        for w in (ordinary_result(before, n) for n in ("Model", "Fixed"))
    )
    return any((given - wanted).norm() <= 0.01 * wanted.norm() for given, wanted in pairs)


def fix(folder, targets):
    """The files that it changed."""
    before = {file: file.read_text() for file in folder.glob("*.py")}
    command = [sys.executable, "-m", "fxlint", "check", *targets, "--fix", "--unsafe-fixes"]
    subprocess.run(command, cwd=folder, capture_output=True)
    return [file for file, text in before.items() if file.read_text() != text]


def main():
    with tempfile.TemporaryDirectory() as scratch:
        folder, cases = Path(scratch), {}
        for case in sorted((ROOT / "tests" / "cases").glob("*.py")):
            source, _, oracle = case.read_text().partition("\n# oracle\n")
            cases[case.name] = source, oracle
            (folder / case.name).write_text(re.sub(r" *# hazard: .*", "", source))
        (folder / "zoo.py").write_text(zoo := (ROOT / "benchmarks" / "zoo.py").read_text())
        healthy = [f"zoo.py:{name}" for name in re.findall(r"(?m)^def ([a-z]\w*)\(\)", zoo)]
        print(f"healthy files touched: {len(fix(folder, [*healthy, *(f'{name}:Fixed' for name in cases)]))}")
        faulty = [f"{name}:Model" for name in cases]
        verdicts = {
            file.stem: is_cured(
                loaded("\n".join(cases[file.name])), loaded(file.read_text() + cases[file.name][1])
            )
            for file in fix(folder, faulty)
        }
        print(f"cured {sum(verdicts.values())} of {len(cases)}")
        print(f"bad edits: {[name for name, is_good in verdicts.items() if not is_good]}")
        print(f"files that a second run changes: {len(fix(folder, faulty))}")


if __name__ == "__main__":
    main()
