"""Random programs that lean on relations, refinement, views and data-dependent sizes, and their check."""

import linecache
import math
import random
import re
import warnings
from dataclasses import dataclass

import torch

from fxlint.capture.program import Declaration, Program
from fxlint.domain.dtypes import dtype_named
from fxlint.domain.sizes import size_symbol
from tests.soundness.proofs import NONFINITE, Proof, drawn_like

# In a template, A, B and C stand for earlier values, and M for a mask; each keeps its meaning throughout.
# Every K is a new constant, every D a new axis, and `~A~` a new view of A or, as often, A itself.
ARITHMETIC = [
    "A + B", "A - B", "A * B", "A / B", "A + K", "A - K", "K - A", "A * K", "A / K", "K / A", "A // K", "A % K",
    "-A", "A.abs()", "A.relu()", "A.sign()", "A.sqrt()", "A.rsqrt()", "A.exp()", "A.log()", "A.log1p()", "A.tanh()",
    "A.sigmoid()", "A.floor()", "A.ceil()", "A.round()", "A.reciprocal()", "A ** 2", "A ** K", "A.clamp(min=K)",
    "A.clamp(max=K)", "A.clamp(K, K)", "torch.maximum(A, B)", "torch.minimum(A, B)", "A.nan_to_num()", "A * 0",
    "A.sum(D, True)", "A.mean(D, True)", "A.amax(D, True)", "A.amin(D)", "A.sum()", "A.max()", "A.cumsum(D)",
    "A.prod(D)", "A.var(D)", "A.softmax(D)", "A.log_softmax(D)", "A.logsumexp(D, True)", "A @ B", "A.sort(D)[0]",
    "A.to(T)", "A.to(T).to(A.dtype)", "~A~", "A.argmax(D)", "torch.cat([A, B])", "torch.atan2(A, B)",
    "A.copysign(B)", "A.sub(B, alpha=K)", "A.add(B, alpha=K)", "torch.full_like(A, K)", "A.tril()",
    "A + torch.arange(3)", "A * torch.eye(3, dtype=A.dtype)", "A.view(T)",
]  # fmt: skip
RELATED = [
    "~A~ * ~A~", "~A~ - ~A~", "~A~ / ~A~", "A - A.to(T)", "A[:, None] - A[None]", "A - A.floor()", "A.ceil() - A",
    "~A~ - ~A~.amax(D, True)", "A - A.amax(D)", "A - A.amin(D, True)", "A.max() - ~A~", "A - A.max(D, True)[0]",
    "A - A.logsumexp(D, True)", "A - A.abs()", "A - A.relu()", "A.clamp(min=K) - A", "torch.maximum(A, B) - ~A~",
    "(A + B) - A", "A / (A + B)", "A.abs() / (A.abs() + B.abs())", "~A~ / ~A~.sum(D, True)", "A / A.sum()",
    "A / A.sum(D)", "A / (A.sum(D, True) + K)", "A / A.amax(D, True)", "A / A.mean(D, True)", "A / (A.abs() + K)",
    "~A~ / ~A~.norm(dim=D, keepdim=True).clamp(min=K)", "A / (A.norm(P, D, True) + K)", "F.normalize(A, P, D)",
    "~A~ * ((~A~ * ~A~).mean(D, True) + K).rsqrt()", "A / ((A * A).sum(D, True) + K).sqrt()",
    "A * (A.to(T).pow(2).mean(D, True) + K).rsqrt()", "A * (A.abs().amax(D, True) * K + K).reciprocal()",
    "A / (A.abs().max() / K).clamp(min=K)", "A.softmax(D).amax(D)", "A.softmax(D).sum(D)", "A.softmax(D).max()",
    "(A - A.amax(D, True)).exp().sum(D)", "A * A.sigmoid()", "A + (A == 0)", "A * M", "A * M + B * ~M", "A * A.sign()",
    "A - segment(A, 'amax')[i]", "A - segment(A, 'amin')[j]", "A / segment(A, 'sum')[i]", "segment(A, 'amax')[i]",
    "~A~ / (segment(A, 'sum') + K).index_select(0, i)", "A - segment(~A~, 'amax').index_select(D, i)",
    "torch.zeros_like(A).index_add(D, i, A).index_select(D, i) - A", "A.gather(D, A.argsort(D)) - A",
    "torch.zeros_like(A).scatter_add(D, A.argsort(D), B)", "A[i] - A[j]", "A[i] * A.index_select(D, i)",
    "i.unique(return_inverse=True)[1].bincount()", "(~A~ == ~A~).to(A.dtype)", "(~A~ < ~A~).to(A.dtype)",
]  # fmt: skip
SELECTING = [
    "torch.where(M, A, B)", "torch.where(M, E, K)", "torch.where(M, K, E)", "E.masked_fill(M, K)", "E[M]",
    "torch.where(A > K, E, K)", "torch.where(A != 0, E, K)", "torch.where(A > B, A - B, K)", "A[M] / B[M]",
    "E.masked_select(M)", "A[M].sum()", "A[M].mean()", "A[M.any(D)]", "A[:, M.all(D)]", "A[M.nonzero(as_tuple=True)]",
    "A[torch.where(M)[0][:, None], torch.where(M)[1]]", "A[M.to(torch.uint8)]", "M.sum()", "M.nonzero()", "A.unique()",
    "A.index_put((M,), B.max().to(A.dtype))", "A[M].sum() / M.sum()", "A[M].expand(2, -1)", "A[: M.sum().item()]",
    "A * B.max().item()", "A / max(M.sum().item(), 1)", "A / A.shape[0]", "A + float(B.min())", "A[i.max().item() - 1 :]",
    "torch.arange(A.shape[0])", "torch.ones(A.shape[0]).sum()", "A[1:] - A[:-1]", "A[: len(B) - 2]", "A[i - 1]",
    "A + (B.max().item() + K - B.min().item())", "A.new_ones(int(M.sum())).cumsum(0)", "A[M] + B[0]",
]  # fmt: skip
MASKS = [
    "~A~ R K", "~A~ R K", "A R B", "A R ~A~", "A.abs() R K", "A + K R K", "A * K R K", "K - A R K", "A / K R K",
    "-A R K", "A.to(T) R K", "A * B R 0", "A * A R 0", "A - B R 0", "A.bool()", "A.isnan()", "A.isfinite()",
    "A.isinf()", "~(A R K)", "(A R K) & (B R K)", "(A R K) | (A R K)", "(A R K) ^ (B R K)", "(A R K) & (A R K)",
    "A.amax(D, True) R K", "A R B.max()", "(A R K).to(T) R K", "torch.logical_and(A, B)", "A.sqrt() R K",
]  # fmt: skip
CONDITIONS = [
    "M.any()", "M.all()", "not M.any()", "A.max() R K", "A.min() R K", "A.abs().max() R K", "A.sum() R K",
    "M.sum() R K", "A.max().item() R K", "not A.min().item() R K", "A[M].numel() R K", "M.any(D).all()", "A[M].any()",
    "(A[M] R K).all()", "A.shape[0] R K", "M[0].all()", "A.max() R B.min()", "(i R K).all()", "(A R B).all()",
]  # fmt: skip
STATEMENTS = [
    "assert Q", "assert Q", "V = E if Q else E", "if Q: V = A * K\nelse: V = A - B", "if Q: raise ValueError",
    "V = A.clone(); V[M] = K", "V = A.clone(); ~V~.mul_(K)", "V = A.clone(); w = ~V~; V.add_(K); V = w - V",
    "V = A.clone(); ~V~.copy_(~B~)", "V = A.clone(); V[0] = B[1]; V = V - A", "V = A.clone(); V[M] += B[M]",
    "V = ~A~.contiguous(); V.clamp_(min=K)", "V = ~A~.reshape(-1); V[0] = K", "~A~.add_(B)", "~A~.fill_(K)",
    "V = A.clone(); w = A.clone(); ~V~.fill_(1); ~w~.fill_(1); V = V - w", "V = A.clone(); V.t_(); V = V - A",
    "V = torch.autograd.grad((E).sum(), x, retain_graph=True)[0]",
]  # fmt: skip
VIEWS = [
    ".t()", ".t()", ".flip(0)", "[0]", "[:, 1]", "[:1]", "[:, 1:2]", "[None]", ".diagonal()", ".roll(1, 0)", "[i]",
    ".reshape(-1, 3)", ".t().reshape(-1, 3)", ".clone()", ".unbind(1)[2]", ".split(1)[1]", ".narrow(0, 1, 1)",
    ".unfold(0, 1, 2)[0].t()", ".unfold(0, 1, 2)[1].t()", ".as_strided((3,), (1,), 1)", ".as_strided((3,), (2,))",
    ".expand(3, 3)", ".squeeze()",
]  # fmt: skip
_WORDS = {
    "K": ["0", "0", "1", "1", "2", "-1", "3", "100", "-2"],
    "D": ["0", "-1"],
    "R": ["<", "<=", ">", ">=", "==", "!="],
    "P": ["1", "2", "3", "inf"],
    "T": [f"torch.{name}" for name in ("half", "bfloat16", "float", "double", "int8", "uint8", "int32", "int64")],
}
_FRACTIONS = ["0.5", "0.1", "1e-6", "1e-8", "1e-3", "-0.5", "1e4", "1e-40", "2.5", "inf"]
_FLOAT_RANGES = [(-1, 1), (0, 1), (0.5, 2), (0, 100), (-300, 300), (0, None), (-4, 0), (0, 2**-12), (None, None)]
_INTEGER_RANGES = [(0, 1), (0, 100), (1, 5), (-3, 3), (0, None), (-100, 100), (None, None)]
DTYPES = (torch.float32, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int8, torch.uint8)


def segment(values, how):
    """Rows of `values` combined by the index `i` of the running chain."""
    index = segment.index.view(-1, *[1] * (values.dim() - 1)).expand_as(values)
    return torch.zeros_like(values).scatter_reduce(0, index, values, how, include_self=False)


def compiled(source):
    """The function `f` of some source text, which capture can read as if it were in a file."""
    name = f"<chain {hash(source)}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    namespace = {"torch": torch, "F": torch.nn.functional, "inf": math.inf, "segment": segment}
    exec(compile(source, name, "exec"), namespace)
    return namespace["f"]


def _filled(template, names, rng, fractions):
    """The template with a choice made for each capital letter."""
    chosen = {letter: rng.choice([names[-1], rng.choice(names), rng.choice(names[:2])]) for letter in "ABC"}

    def expand(text):
        for letter, options in (("Q", CONDITIONS), ("E", rng.choice([ARITHMETIC, RELATED, ["A", "~A~"]]))):
            text = re.sub(rf"\b{letter}\b", lambda _, options=options: f"({rng.choice(options)})", text)
        text = re.sub(r"\bM\b", f"({rng.choice(MASKS)})", text)
        text = re.sub(r"~(\w)~", lambda found: found[1] + rng.choice(["", rng.choice(VIEWS)]), text)
        words = _WORDS | {"K": _WORDS["K"] + _FRACTIONS * fractions}
        text = re.sub(r"\b[KDRPT]\b", lambda found: rng.choice(words[found[0]]), text)
        return re.sub(r"\b[ABC]\b", lambda found: chosen[found[0]], text)

    return expand(template)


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
    """The range of the number of rows, if that is a named size."""
    more: tuple = ()
    """The values that inputs without a declared range may hold besides finite ones."""
    example: list | None = None

    def inputs(self, rng, rows=3):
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
                return all(each.numel() < 1000 for each in compiled(source)(*inputs))
        except Exception:
            return False

    def proof(self):
        rows = size_symbol("N") if self.rows else 3
        declared = {name: Declaration((rows, 3), *each) for name, each in zip("xy", self.limits, strict=True)}
        declared |= dict.fromkeys("ij", Declaration((rows,), 0, rows - 1))
        program = Program(compiled(self.source), tuple(self.example), {}, declared, {"N": 3})
        return Proof(program, dims=self.rows and {"N": self.rows}, small_seeds=True)

    def violation(self, proof, rng, trials=24):
        for trial in range(1 + trials * proof.is_general):
            rows = rng.randint(*self.rows) if self.rows and trial else 3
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
    chain = Chain("", dtype, [rng.choice(ranges) for _ in "xy"], rng.choice([None] * 7 + [(1, 6)]))
    chain.example = chain.inputs(rng)
    if dtype.is_floating_point and rng.random() < 0.5:
        chain.more = NONFINITE
        for example, limits in zip(chain.example, chain.limits, strict=False):
            if limits == (None, None):
                example[-1] = torch.tensor(NONFINITE)
    lines, names = [], ["x", "y"]
    for step in steps:
        rng = random.Random(f"{seed} {step}")
        templates = rng.choices([ARITHMETIC, RELATED, SELECTING, STATEMENTS], [3, 3, 3, 2])[0]
        for _ in range(4):
            template, name = rng.choice(templates), f"v{len(lines)}"
            template = template if templates is STATEMENTS else f"V = {template}"
            line = _filled(template, names, rng, dtype.is_floating_point).replace("V", name)
            extended = [*names, name] if "V" in template else names
            if chain.runs_on_example(_source([*lines, line], extended)):
                lines, names = [*lines, line], extended
                break
    chain.source = _source(lines, names)
    return chain
