import pickle
from dataclasses import replace

import pytest
from expecttest import assert_expected_inline

from fxlint.finding import Bounds, Finding, Location, Step, TensorRange, Unchecked
from fxlint.report.ranges import format_bounds, render_ranges
from fxlint.report.result import Report
from fxlint.report.text import format_finding, render_reports

MODEL = """\
def mean(values, slot):
    hits = count(slot)
    out = total / hits
    return table[out.long()]
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(source, name="model.py"):
        (tmp_path / name).write_bytes(source.encode())
        return str(tmp_path / name)

    return write


def warning(location=None, **fields):
    return replace(Finding("div-by-zero", "warning", "`hits` can be 0", "clamp it", location), **fields)


def test_finding_tells_its_story_across_files(write):
    model = write(MODEL)
    helper = write("\n" * 119 + "hits.scatter_add_(0, slot, ones)\n", "util.py")
    finding = warning(
        Location(model, 3, 11, 3, 23, "mean"),
        dtype="float32",
        module="encoder.pool",
        stack=(Location(model, 40, function="Model.forward"),),
        notes=("0/0 is NaN\nand NaN spreads",),
        steps=(
            Step("cause", "a count in [0, N]", Location(helper, 120, 1, 120, 5, "count")),
            Step("effect", "cast to int64", Location(model, 4, 18, 4, 28)),
            Step("effect", "used as an index", Location(model, 4, 12, 4, 29)),
            Step("effect", "the loss is NaN", None),
        ),
    )
    assert_expected_inline(
        format_finding(finding),
        """\
warning[div-by-zero]: `hits` can be 0
   --> model.py:3:11 in mean (float32, forward pass)
    |
   ::: util.py:120:1 in count
    |
120 | hits.scatter_add_(0, slot, ones)
    | ---- a count in [0, N]
    |
   ::: model.py:3:11 in mean
    |
  3 |     out = total / hits
    |           ^^^^^^^^^^^^
  4 |     return table[out.long()]
    |                  ---------- cast to int64
    |            ----------------- used as an index
    = effect: the loss is NaN
    = called from: model.py:40 in Model.forward
    = in module: encoder.pool
    = note: 0/0 is NaN
            and NaN spreads
    = help: clamp it""",
    )


def test_long_span_shows_its_first_three_lines(write):
    model = write("x = f(\n" + "".join(f"    a{n},\n" for n in range(6)) + ") + 1\n")
    assert_expected_inline(
        format_finding(warning(Location(model, 1, 5, 8, 2))),
        """\
warning[div-by-zero]: `hits` can be 0
  --> model.py:1:5 (forward pass)
   |
 1 | x = f(
   |     ^^
 2 |     a0,
   |     ^^^
 3 |     a1,
   |     ^^^
   = help: clamp it""",
    )


def test_long_cause_or_effect_shows_its_first_line(write):
    model = write("n = count(\n    slot,\n)\ny = cast(x / f(\n    n))\n")
    steps = (
        Step("cause", "a count", Location(model, 1, 5, 3, 2)),
        Step("effect", "cast to int64", Location(model, 4, 5, 5, 8)),
    )
    assert_expected_inline(
        format_finding(warning(Location(model, 4, 10, 5, 7), steps=steps)),
        """\
warning[div-by-zero]: `hits` can be 0
  --> model.py:4:10 (forward pass)
   |
 1 | n = count(
   |     ------ a count
 4 | y = cast(x / f(
   |          ^^^^^^
   |     ----------- cast to int64
 5 |     n))
   |     ^^
   = help: clamp it""",
    )


@pytest.mark.parametrize(
    ("line", "column", "indent"),
    [("\t\ty = a / b", 7, 12), ("重み = a / b", 6, 7), ("é = a / b", 5, 4), ("\ufeffy = a / b\r", 5, 4)],
)
def test_carets_stay_under_their_code(write, line, column, indent):
    text = format_finding(warning(Location(write(line + "\n"), 1, column, 1, column + 5)))
    assert f"   | {' ' * indent}^^^^^\n" in text


def test_location_without_columns_underlines_the_line(write):
    assert "   |     ^^^^^^^^^^^^^^^^^^\n" in format_finding(warning(Location(write(MODEL), 3)))


def test_missing_source_keeps_the_story(write):
    cause = Step("cause", "a count", Location("gone.py", 2))
    assert_expected_inline(
        format_finding(warning(Location(write(MODEL), 99, 1), steps=(cause,))),
        """\
warning[div-by-zero]: `hits` can be 0
  --> model.py:99:1 (forward pass)
   = cause: a count (gone.py:2)
   = help: clamp it""",
    )
    assert "--> no source line (forward pass)" in format_finding(warning())


def test_source_is_never_markup_or_a_terminal_command(write):
    model = write("y = x[bold] / z[/red]  # :smile: \x1b[2J\n")
    text = format_finding(warning(Location(model, 1), message="[red]x[/red]\x07"))
    assert "y = x[bold] / z[/red]  # :smile: \ufffd[2J" in text
    assert "[red]x[/red]\ufffd" in text


def test_deep_stack_keeps_the_outermost_caller():
    text = format_finding(warning(stack=tuple(Location("lib.py", n) for n in range(1, 10))))
    assert [line.split()[-1] for line in text.splitlines()[2:6]] == [
        "lib.py:1",
        "lib.py:2",
        "more",
        "lib.py:9",
    ]


def test_notes_are_counted_unless_strict():
    report = Report("m.py:M", (warning(severity="note"),), proven_safe=3)
    assert str(report) == "m.py:M: no warnings, 1 note (shown with --strict), 3 risky operations proven safe"
    assert str(replace(report, strict=True)).startswith("note[div-by-zero]")


def test_partial_result_does_not_read_as_clean():
    report = Report("m.py:M", unchecked=(Unchecked("op", "mylib.fused", "m.py", 9),))
    assert report.status == "partial"
    assert_expected_inline(
        str(report),
        """\
unchecked[op]: mylib.fused
  --> m.py:9

m.py:M: partial (1 place unchecked), no warnings in what was checked""",
    )


def test_summary_of_many_targets():
    reports = [
        Report("a.py:A", (warning(), warning(severity="error")), assumptions=("inputs are finite", "B = 5")),
        Report("b.py:B", assumptions=("inputs are finite",), proven_safe=1),
        Report("c.py:C", error="there is no file `c.py`\nhelp: look again"),
    ]
    assert_expected_inline(
        render_reports(reports).plain,
        """\
== a.py:A

warning[div-by-zero]: `hits` can be 0
  --> no source line (forward pass)
   = help: clamp it

error[div-by-zero]: `hits` can be 0
  --> no source line (forward pass)
   = help: clamp it

== c.py:C

error: there is no file `c.py`
  help: look again

assumed: inputs are finite
a.py:A: 1 error, 1 warning
  assumed: B = 5
b.py:B: no warnings, 1 risky operation proven safe
c.py:C: not checked

3 targets: 1 not checked; in the rest, 1 error, 1 warning, 1 risky operation proven safe""",
    )


@pytest.mark.parametrize(
    "report",
    [
        Report(findings=(warning(),)),
        Report(findings=(warning(severity="note"),), strict=True),
        Report(unchecked=(Unchecked("branch", "the else side"),), strict=True),
        Report(error="it broke"),
    ],
)
def test_raise_for_findings_holds_the_text_report(report):
    with pytest.raises(AssertionError) as raised:
        report.raise_for_findings()
    assert str(report) in str(raised.value)
    assert pickle.loads(pickle.dumps(raised.value)).report == report


def test_notes_and_gaps_pass_unless_strict():
    report = Report(findings=(warning(severity="note"),), unchecked=(Unchecked("op", "f"),))
    assert report.passed
    assert report.raise_for_findings() is None


@pytest.mark.parametrize(
    ("bounds", "text"),
    [
        (Bounds(), "finite"),
        (Bounds(0.0, 1.0), "[0, 1]"),
        (Bounds(0.0, None, inf=True), ">= 0 or inf"),
        (Bounds(None, -0.125, nan=True), "<= -0.125 or NaN"),
        (Bounds(2.0, 2.0), "2"),
        (Bounds(1e-6, 1 - 2**-24), "[1e-06, 0.9999999]"),
        (Bounds(0, 2**63 - 1), "[0, 9223372036854775807]"),
        (Bounds(-3.4028e38, 65504.0), "[-3.403e+38, 65504]"),
        (Bounds(float("inf"), float("-inf"), nan=True), "NaN"),
    ],
)
def test_bounds(bounds, text):
    assert format_bounds(bounds) == text


def test_ranges_table():
    count, at = Bounds(0.0, 64.0), Location("model.py", 12)
    rows = (
        TensorRange(None, "x", "forward", "float32", ("B", "8"), Bounds(), Bounds(-1000.0, 1000.0)),
        TensorRange(
            at, "count(\n  slot)", "forward", "float32", ("16",), count, count, ("0: an empty slot",)
        ),
        TensorRange(at, "a" * 60, "backward", "float16", (), Bounds(nan=True), Bounds(nan=True)),
    )
    assert_expected_inline(
        render_ranges(Report(ranges=rows, assumptions=("B = 5",))).plain,
        """\
forward pass
line  expression                                    type          proven         likely
      x                                             float32[B,8]  finite         [-1000, 1000]

model.py, forward pass
line  expression                                    type          proven         likely
  12  count( slot)                                  float32[16]   [0, 64]        [0, 64]
        * 0: an empty slot

model.py, backward pass
line  expression                                    type          proven         likely
  12  aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa...  float16[]     finite or NaN  finite or NaN

proven: for every finite input and every value of the weights
likely: under ordinary conditions
     *: an exact value that the tensor takes for a reason
assumed: B = 5""",
    )
