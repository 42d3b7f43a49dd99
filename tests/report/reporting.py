"""Reports made by hand, for the tests of the formats."""

from dataclasses import replace

from fxlint.finding import Bounds, Finding, LayerRange, Location, Step, Unchecked
from fxlint.report.result import Report

MODEL = """\
def pool(values, slot):
    hits = count(slot)
    mean = values.sum() / hits
    index = mean.long()
    return library.normalise(index)
"""
LIBRARY = "def normalise(x):\n    return x / x.norm()\n"
HOSTILE = "::error::a ##[error]b <script>c</script> <img src=x> [red]d[/] [e](f) {0} %0A \x1b[31m ```"


def written(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text, encoding="utf-8")
    return file


def span(file, needle, function="pool"):
    lines = file.read_text(encoding="utf-8").split("\n")
    number, line = next((n, line) for n, line in enumerate(lines, 1) if needle in line)
    start = line.index(needle) + 1
    return Location(str(file), number, start, number, start + len(needle), function)


def own_finding(root, name="model.py"):
    model = written(root / name, MODEL)
    steps = (
        Step("cause", "`slot` can miss a row", None),
        Step("cause", "a count from 0", span(model, "count(slot)")),
        Step("effect", "the cast makes it an index", span(model, "mean.long()")),
    )
    fault = span(model, "values.sum() / hits")
    return Finding(
        "div-by-zero", "warning", "`hits` can be 0", "clamp it", fault, steps=steps, dtype="float32"
    )


def dependency_finding(root):
    library = written(root / ".venv/lib/site-packages/library/ops.py", LIBRARY)
    call = span(written(root / "model.py", MODEL), "library.normalise(index)")
    fault = span(library, "x / x.norm()", "normalise")
    return Finding("div-by-zero", "warning", "the norm can be 0", "add an epsilon", fault, stack=(call,))


def every_kind(root):
    note = replace(own_finding(root), rule="domain", severity="note", message="a mere note")
    gap = Unchecked("op", "mylib.fused has no model", str(root / "model.py"), 2)
    return [
        Report("model.py:pool", (own_finding(root), dependency_finding(root), note), suppressed=3),
        Report("model.py:part", unchecked=(gap, Unchecked("branch", "too many paths"))),
        Report("gone.py:Net", error="there is no such file\nlook again"),
    ]


def hostile(root):
    """Markup and workflow commands in every text that comes from the user, also at the start of a line."""
    text = f"{HOSTILE}\n{HOSTILE}\r  ::warning file=a::b\u2028::stop-commands::x #\u200b#[group]"
    model = written(root / "::error::##[error]<img>,%.py", f'y = x / n  # {HOSTILE}\n"""\n{HOSTILE}\n"""\n')
    place = span(model, "x / n", text)
    steps = (Step("cause", text, place), Step("effect", text, None))
    finding = Finding("domain", "error", text, text, place, "forward", (place,), steps, (text,), text)
    layers = tuple(LayerRange(f"{text}.{n}.a", place, "float16", Bounds(), Bounds(0, 1)) for n in range(2))
    gaps = (Unchecked("op", text, place.file, 3),)
    return [
        Report(text, (finding,), gaps, assumptions=(text,), inferred=(text,), layers=layers),
        Report(text + "!", error=text, error_location=Location(place.file, 3)),
    ]


def deep_layers(blocks=32):
    """A transformer whose residual stream grows with depth."""
    layers = [LayerRange("embed", None, "float16", Bounds(), Bounds(-1, 1))]
    for n in range(blocks):
        layers += [
            LayerRange(f"layers.{n}.norm", None, "float32", Bounds(), Bounds(-20, 20)),
            LayerRange(f"layers.{n}.gate", None, "float16", Bounds(0, 1), Bounds(0.1, 0.9)),
            LayerRange(f"layers.{n}", None, "float16", Bounds(), Bounds(-1000 * (n + 1), 1000 * (n + 1))),
        ]
    return (*layers, LayerRange("", None, "float16", Bounds(nan=True), Bounds(-100, 100)))
