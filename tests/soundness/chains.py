"""Random programs that lean on relations, refinement, views and data-dependent sizes, and their check."""

import linecache
import math
import random
import re
import warnings
from dataclasses import dataclass

import torch

from fxlint.capture.core.program import Declaration, Program
from fxlint.domain.dtypes import dtype_named
from fxlint.domain.sizes import size_symbol
from tests.soundness.chain_templates import (
    ARITHMETIC,
    CONDITIONS,
    MASKS,
    RELATED,
    SELECTING,
    STATEMENTS,
    UPDATES,
    VIEWS,
    WORDS,
)
from tests.soundness.proofs import NONFINITE, Proof, drawn_like

_FRACTIONS = ["0.5", "0.1", "1e-6", "1e-8", "1e-3", "-0.5", "1e4", "1e-40", "2.5", "inf"]
_FLOAT_RANGES = [
    (-1, 1),
    (0, 1),
    (0.5, 2),
    (0, 100),
    (-300, 300),
    (0, None),
    (-4, 0),
    (0, 2**-12),
    (None, None),
]
_INTEGER_RANGES = [(0, 1), (0, 100), (1, 5), (-3, 3), (0, None), (-100, 100), (None, None)]
DTYPES = (torch.float32, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int8, torch.uint8)


def segment(values, how):
    """Rows of `values` combined by the index `i` of the running chain."""
    index = segment.index.view(-1, *[1] * (values.dim() - 1)).expand_as(values)
    return torch.zeros_like(values).scatter_reduce(0, index, values, how, include_self=False)


def row(values):
    return values.detach().reshape(-1, 3)[0].clone()


def executed(source, **names):
    """The globals of some source text, which capture can read as if it were in a file."""
    name = f"<chain {hash(source)}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    namespace = {"torch": torch, "F": torch.nn.functional, "inf": math.inf, "segment": segment, "row": row}
    namespace |= names
    exec(compile(source, name, "exec"), namespace)
    return namespace


def compiled(source, dtype):
    state = torch.nn.Module()
    state.register_buffer("b", torch.tensor([0, 1, 0], dtype=dtype))
    return executed(source, state=state)["f"]


def filled(template, names, rng, fractions):
    """The template with a choice made for each capital letter."""
    chosen = {letter: rng.choice([names[-1], rng.choice(names), rng.choice(names[:2])]) for letter in "AB"}

    words = WORDS | {"K": WORDS["K"] + _FRACTIONS * fractions}

    def expand(text):
        text = re.sub(r"~(\w)~", lambda found: found[1] + rng.choice(["", rng.choice(VIEWS)]), text)
        text = re.sub(r"\b[KDRPT]\b", lambda found: rng.choice(words[found[0]]), text)
        return re.sub(r"\b[AB]\b", lambda found: chosen[found[0]], text)

    for letter, options in (("Q", CONDITIONS), ("E", rng.choice([ARITHMETIC, RELATED, RELATED, ["~A~"]]))):
        template = re.sub(rf"\b{letter}\b", lambda _, options=options: f"({rng.choice(options)})", template)
    return expand(re.sub(r"\bM\b", f"({expand(rng.choice(MASKS))})", template))


def _source(lines, names):
    body = "".join(f"    {line}\n" for each in lines for line in each.splitlines())
    detached = "".join(f"{name}.detach(), " for name in names[:-1])
    return f"def f(x, y, i, j):\n    segment.index = i\n{body}    return {detached}{names[-1]}\n"


@dataclass
class Chain:
    source: str
    dtype: torch.dtype
    limits: list
    """The declared ends of `x` and of `y`."""
    rows: tuple | None
    """The numbers of rows to try, if that is a named size."""
    more: tuple = ()
    """The values that inputs without a declared range may hold besides finite ones."""
    example: list | None = None

    @property
    def example_rows(self):
        # A named size that equals another size on the example would tie the program to that one.
        return 4 if self.rows else 3

    def inputs(self, rng, rows=None):
        rows = rows or self.example_rows
        like = torch.empty(rows, 3, dtype=self.dtype)
        data = [drawn_like(like, rng, *each, self.more * (each == (None, None))) for each in self.limits]
        if self.limits[0] == self.limits[1] and rng.random() < 0.1:
            data[1] = data[0].clone()
        return [*data, *(torch.tensor([rng.randrange(rows) for _ in range(rows)]).long() for _ in "ij")]

    def runs_on_example(self, source):
        inputs = [each.clone().requires_grad_(each.is_floating_point()).clone() for each in self.example]
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return all(each.numel() < 1000 for each in compiled(source, self.dtype)(*inputs))
        except Exception:
            return False

    def proof(self):
        rows = size_symbol("N") if self.rows else 3
        declared = {name: Declaration((rows, 3), *each) for name, each in zip("xy", self.limits, strict=True)}
        declared |= dict.fromkeys("ij", Declaration((rows,), 0, rows - 1))
        example = [each.clone().requires_grad_(each.is_floating_point()) for each in self.example]
        program = Program(
            compiled(self.source, self.dtype), tuple(example), {}, declared, {"N": self.example_rows}
        )
        return Proof(program, dims=self.rows and {"N": (min(self.rows), max(self.rows))}, small_seeds=True)

    def violation(self, proof, rng, trials=24):
        for trial in range(1 + trials * proof.is_general):
            rows = rng.choice(self.rows) if self.rows and trial else self.example_rows
            inputs = self.inputs(rng, rows) if trial else self.example
            if problem := proof.violation(inputs, rng, {"N": rows}):
                shown = "\n".join(str(each.tolist()) for each in inputs)
                return f"{self.source}{self.dtype} in {self.limits}, rows {self.rows}, on\n{shown}\n{problem}"
        return None


def build_chain(seed, steps):
    """The chain that some numbers stand for. Dropping a step leaves the others much as they were."""
    rng = random.Random(seed)
    dtype = rng.choice(DTYPES)
    ranges = _FLOAT_RANGES if dtype.is_floating_point else _INTEGER_RANGES
    ranges = [(low, high) for low, high in ranges if (low or 0) >= dtype_named(dtype).min]
    chain = Chain("", dtype, [rng.choice(ranges) for _ in "xy"], rng.choice([None] * 5 + [(2, 4, 5, 7)]))
    chain.example = chain.inputs(rng)
    if dtype.is_floating_point and rng.random() < 0.5:
        chain.more = NONFINITE
        for example, limits in zip(chain.example, chain.limits, strict=False):
            if limits == (None, None):
                example[-1] = torch.tensor(NONFINITE)
    lines, names = [], ["x", "y"]
    has_state = rng.random() < 0.15
    if has_state:
        lines, names = ["s = state.b.clone()"], ["x", "s"]
    for step in [*steps, *["last"] * has_state]:
        rng = random.Random(f"{seed} {step}")
        templates = rng.choices([ARITHMETIC, RELATED, SELECTING, STATEMENTS], [2, 3, 4, 3])[0]
        for _ in range(4):
            template, name = rng.choice(templates), f"v{len(lines)}"
            template = template if templates is STATEMENTS else f"V = {template}"
            if step == "last":
                first, second = rng.sample(UPDATES, 2)
                template = rng.choice([first, f"if Q: {first}", f"if Q: {first}\nelse: {second}"])
            line = filled(template, names, rng, dtype.is_floating_point).replace("V", name)
            extended = [*names, name] if "V" in template else names
            if chain.runs_on_example(_source([*lines, line], extended)):
                lines, names = [*lines, line], extended
                break
    chain.source = _source(lines, names)
    return chain
