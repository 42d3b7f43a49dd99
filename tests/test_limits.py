"""Specs, options and files of an absurd size are refused at once, in a few lines."""

import functools
import itertools
import json

import pytest
import torch

import fxlint
from tests.projects import scratch_project  # noqa: F401

LONG, DIGITS = "w" * 5000, "9" * 5000
SIZES = [f"S{number}" for number in range(20)]


def nested(depth):
    return "[" * depth + "]" * depth


def bounded_by(expression):
    return ["--input", f"x=float32[N] in 0..{expression}", "--dim", "N=1..9"]


def assert_refused(result, reason):
    status, out, err = result
    message = " ".join((out + err).split())
    assert status == 2
    assert reason in message
    assert "internal error" not in message
    assert len(message) < 800


FLAGS = {
    "nested powers": (bounded_by("(" * 9 + "N+1" + ")**8+1" * 9), "degree is over 16"),
    "one power": (bounded_by("(2*N)**10**300"), "degree is over 16"),
    "terms": (bounded_by(f"({'+'.join(SIZES)})**8"), "over 256 terms"),
    "operators": (bounded_by("N" + "+1" * 65), "over 64 operators"),
    "signs": (bounded_by("-" * 9000 + "1"), "is not a number"),
    "brackets": (bounded_by("(" * 4000 + "1" + ")" * 4000), "is not a number"),
    "a product": (bounded_by("10**300*10**300"), "308 digits"),
    "a size that cancels": (bounded_by("9**(N-N+9**9)"), "308 digits"),
    "a size as exponent": (["--input", "x=int64[2] in 0..2**N", "--dim", "N=1..1e18"], "308 digits"),
    "an example as exponent": (["--input", "x=float32[9**(N**16)]"], "308 digits"),
    "digits of a bound": (bounded_by(DIGITS[:400]), "308 digits"),
    "digits of a value": (["--input", f"x={DIGITS}"], "308 digits"),
    "elements": (["--input", "x=float32[1000000,1000000,1000000]"], "too large to build"),
    "an empty tensor": (["--input", "x=float32[0,10**30]"], "too large to build"),
    "axes": (["--input", "x=float32[" + "1," * 33 + "]"], "at most 32 axes"),
    "length": (["--input", "x=" + "w" * 100_000], "over 10,000 characters"),
    "a name": (["--input", f"{LONG}=1"], "over 200 characters"),
    "a size's name": (["--input", f"x=float32[{LONG}]"], "over 200 characters"),
    "a path": (["--input", "x" + "[0]" * 33 + "=1"], "over 32 deep"),
    "a dtype": (["--input", f"x={LONG}[2]"], "unknown dtype"),
    "specs": ([f"--input=x[{number}]=1" for number in range(1001)], "over 1,000 inputs"),
    "init depth": (["--init", f"a={nested(40)}"], "over 32 deep"),
    "init past the parser": (["--init", f"a={nested(4000)}"], "not a Python literal"),
    "init fields": (["--init", "a" + ".a" * 40 + "=1"], "over 32 deep"),
    "init digits": (["--init", f"a=0x{DIGITS}"], "308 digits"),
    "dim": (["--dim", "N=1..2**63"], "over 2**63 - 1"),
    "dim digits": (["--dim", f"N=1..{DIGITS[:4000]}**99"], "over 2**63 - 1"),
    "dim text": (["--dim", f"N={LONG}"], "cannot read the size"),
    "paths": (["--max-paths", DIGITS], "--max-paths"),
    "jobs": (["--jobs", DIGITS[:400]], "308 digits"),
    "scale": (["--scale", DIGITS], "finite number"),
    "timeout": (["--timeout", LONG], "--timeout"),
    "a rule": (["--select", LONG], "unknown rule"),
    "a flag": ([f"--{LONG}"], "unknown option"),
    "settings file": (["--config", LONG], "cannot read"),
    "baseline file": (["--baseline", LONG], "cannot read"),
}


@pytest.mark.parametrize("name", FLAGS)
def test_flags(project, name):
    flags, reason = FLAGS[name]
    assert_refused(project.check("m.py:safe", *flags), reason)


@pytest.mark.parametrize(
    "flags",
    [
        ["--input", "x=int64[E] in 0..N-1", "--dim", f"N=1..{2**63 - 1}", "--dim", f"E=1..{2**63 - 1}"],
        ["--input", "x=float32[" + "1," * 32 + "]"],
        ["--input", "x=float32[2**20,2**20]"],
        ["--input", "x=float32[2**N] in -1.7e308..10**307", "--dim", "N=1..62"],
        ["--input", "x=int64[2] in -1e308..1e308"],
        ["--input", "x=int64[2] in 0..(N+1)**16", "--dim", "N=1..1e18"],
        bounded_by("(" * 32 + "N" + "+3)//2" * 32),
        ["--scale", "1.7e308", "--timeout", "1e308", "--max-paths", DIGITS[:308], "--jobs", DIGITS[:308]],
    ],
    ids=["dims", "axes", "elements", "floats", "integers", "degree", "operators", "numbers"],
)
def test_what_is_just_within_the_limits_is_checked(project, flags):
    status, out, err = project.check("m.py:safe", *flags)
    assert status in (0, 1), out + err


TARGET = '[[tool.fxlint.targets]]\ntarget = "m.py:safe"\n'
SETTINGS = {
    "arrays past the parser": (f"ignore = {nested(5000)}", "over 32 deep"),
    "arrays": (f"{TARGET}init.a = {nested(40)}", "over 32 deep"),
    "tables": ("dims = " + "{a=" * 2000 + "1" + "}" * 2000, "over 32 deep"),
    "dotted keys": ("a" + ".a" * 100_000 + " = 1", "over 32 deep"),
    "digits": (f"timeout = {DIGITS[:400]}", "308 digits"),
    "digits past the parser": (f"scale = {DIGITS}", "308 digits"),
    "a long line that is not TOML": (f"strict = {LONG}", "not valid TOML"),
    "a key": (f"{LONG} = 1", "unknown key"),
    "a value": (f'strict = "{LONG}"', "true or false"),
    "a string": (f'baseline = "{LONG * 3}"', "over 10,000 characters"),
    "values": (f"{TARGET}init.a = [{'0,' * 100_001}]", "over 100,000 values"),
    "targets": (TARGET * 1001, "over 1,000 targets"),
    "a spec": (f'{TARGET}inputs = "x=float32[{"1," * 3000}]"', "at most 32 axes"),
    "a literal": (f'{TARGET}init.a = "({nested(40)},)"', "over 32 deep"),
    "the file": ("#" * (1 << 20), "larger than 1 MB"),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_settings(project, name):
    text, reason = SETTINGS[name]
    project.configure(text)
    assert_refused(project.check("m.py:safe"), reason)


@pytest.mark.parametrize("text", [f"a = {nested(5000)}", "[" * (2 << 20)], ids=["deep", "large"])
def test_the_file_of_another_tool_is_passed_over(project, text):
    project.write("pyproject.toml", text)
    assert project.check("m.py:safe")[0] == 0


BASELINES = {
    "depth": (nested(100_000), "over 32 deep"),
    "digits": (f'{{"fxlint_baseline": {DIGITS}}}', "308 digits"),
    "a version": (json.dumps({"fxlint_baseline": LONG}), "reads version 1"),
    "a target": (json.dumps({"fxlint_baseline": 1, "targets": {LONG: [1]}}), "no valid `file`"),
    "a key": (f'{{"{LONG}": 1, "{LONG}": 1}}', "given twice"),
}


@pytest.mark.parametrize("name", BASELINES)
def test_baselines(project, name):
    text, reason = BASELINES[name]
    project.write("baseline.json", text)
    assert_refused(project.check("m.py:safe", "--baseline", "baseline.json"), reason)


def test_a_baseline_that_is_too_large(project):
    with open("baseline.json", "wb") as file:
        file.truncate(65 << 20)
    assert_refused(project.check("m.py:safe", "--baseline", "baseline.json"), "larger than 64 MB")


DEEP = functools.reduce(lambda inner, _: [inner], range(5000), [])
KEYWORDS = {
    "endless specs": {"inputs": itertools.repeat("input=float32[2]")},
    "endless rules": {"select": itertools.repeat("domain")},
    "elements": {"inputs": "input=float32[2**31]"},
    "a long spec": {"inputs": "input=" + LONG * 1000},
    "sizes": {"dims": {f"N{number}": 1 for number in range(1001)}},
    "a size": {"dims": {"N": (1, 2**63)}},
    "digits of a size": {"dims": {"N": (10**5000, 1)}},
    "digits": {"scale": 10**400},
    "depth": {"ignore": DEEP},
    "a long value": {"dims": list(range(10_000))},
}


@pytest.mark.parametrize("name", KEYWORDS)
def test_python(name):
    with pytest.raises(fxlint.FxlintError) as raised:
        fxlint.check(torch.nn.Tanh(), **KEYWORDS[name])
    assert len(str(raised.value)) < 400
