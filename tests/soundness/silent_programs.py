"""Random models, grown a line at a time for as long as their report stays silent, and run on real torch."""

import random
import re
import types
import warnings
from dataclasses import dataclass, field

import numpy as np
import torch

import fxlint
from tests.checking import is_silent
from tests.soundness.chain_templates import ARITHMETIC, RELATED, SELECTING
from tests.soundness.chains import executed, filled

# The letters are those of `chain_templates`. S is the place where the model keeps its state.
LAYERS = [
    "self.layer(A)", "self.layer(A).tanh()", "A * self.gain", "F.layer_norm(A, [3])", "F.rms_norm(A, [3])",
    "F.gelu(A)", "F.silu(A)", "F.mish(A)", "F.softplus(A)", "F.elu(A)", "F.logsigmoid(A)", "F.softsign(A)",
    "F.dropout(A)", "A.sin()", "A.erf()", "A.asinh()", "A.norm(dim=D, keepdim=True)", "A.std(D)",
    "F.cosine_similarity(A, B)", "torch.cdist(A, B)", "torch.logaddexp(A, B)", "A.logcumsumexp(D)",
    "A.cumprod(D)", "torch.hypot(A, B)", "torch.xlogy(A, B.sigmoid())", "A.sigmoid().logit(K)",
    "F.cross_entropy(A, i)", "F.cross_entropy(A, B.softmax(1))", "F.mse_loss(A, B)", "F.smooth_l1_loss(A, B)",
    "F.binary_cross_entropy(A.sigmoid(), B.sigmoid())", "F.binary_cross_entropy_with_logits(A, B.sigmoid())",
    "F.kl_div(A.log_softmax(1), B.softmax(1), reduction='sum')", "F.scaled_dot_product_attention(A, B, B)",
    "torch.distributions.Normal(A, F.softplus(B) + K).log_prob(B)", "torch.linalg.qr(A)[0]",
]  # fmt: skip
FORMATS = [
    "A.to(Z).to(A.dtype)", "A.clamp(-240, 240).to(Z).to(A.dtype)", "(A.tanh() * 448).to(Z).to(A.dtype)",
    "(A.tanh() * K).half().to(A.dtype)", "torch.complex(A, B).abs()", "torch.complex(A, B).angle()",
    "torch.complex(A, B).sgn().real", "torch.complex(A, B).exp().imag", "torch.fft.fft(A).abs()",
    "torch.fft.ifft(torch.fft.fft(A) * torch.fft.fft(B)).real", "torch.polar(A.abs(), B).real",
]  # fmt: skip
MASKING = [
    "A.masked_fill(EYE, -inf)", "A.masked_fill(EYE, -inf).softmax(D)", "A.masked_fill(M, -inf).amax(D)",
    "A.masked_fill(EYE, -inf).log_softmax(D).mean()", "A.masked_fill(EYE, -inf).logsumexp(D)",
    "(A + torch.full_like(A, -inf).triu(1)).exp()", "A.masked_fill(M, -inf).sum()",
]  # fmt: skip
DERIVATIVES = [
    "V = torch.autograd.grad((E).sum(), x, create_graph=True)[0]",
    "V = torch.autograd.grad(A.sum(), x, create_graph=True)[0].tanh()",
    "V = A * 1; V.register_hook(lambda g: g / (g.abs().sum() + K))",
    "V = A * 1; V.register_hook(lambda g: g.clamp(min=K).sqrt())",
]
STATE = [
    "V = A if S is None else A / (S.abs() + K)\nS = row(B)",
    "V = A if S is None else A * S.log()\nS = row(B).clamp(min=K)",
    "V = A if S is None else A + S\nS = row(V).tanh()",
    "S = row(A) if S is None else S * 0.5 + row(A) * 0.5\nV = A * S.rsqrt()",
    "self.steps += 1\nV = A / (self.steps - K)",
    "self.steps += 1\nV = A if self.steps < 3 else E",
    "self.history.append(row(A))\nV = B / (self.history[-2:][0].abs() + K)",
]
BRANCHES = [
    "V = E if Q else A", "V = A if Q else E", "V = E if random.random() < 0.3 else A", "assert Q",
    "V = A / (random.randint(0, 3) + K)", "V = A * np.random.rand()", "V = A / np.random.choice([1, K])",
    "V = A\nfor k in range(4):\n    if B.flatten()[k % 3].item() R K: V = V + (E).mean()",
]  # fmt: skip
PLACES = ["self.buffer", "self.plain", "self.listed[0]", "self.named['a']", "self.record.value", "KEPT[0]"]
FLOAT8 = ["e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz"]

_HEAD = """\
KEPT = [None]
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.gain = torch.nn.Linear(3, 3), torch.nn.Parameter(torch.ones(3))
        self.register_buffer("buffer", None)
        self.plain, self.listed, self.named, self.record = None, [None], {"a": None}, Record(value=None)
        self.steps, self.history = 0, []
    def forward(self, x, y, i, j):
        segment.index = i
"""
# Smaller and larger values make wide quotients and products overflow, which is assumed not to happen.
_EDGES = [0, 0, 1, -1, 0.5, 2, 3, 1e-3, -1e-3, 20, -20, 90, -90, 100, -100, 700, -700]
_STEPS = 4


@dataclass
class Tally:
    silent: int = 0
    failing: int = 0
    """Programs that real torch made fail, so that a silent report on them would have been caught."""
    problems: list = field(default_factory=list)


def _source(lines, result):
    body = "".join(f"        {line}\n" for each in lines for line in each.splitlines())
    return f"{_HEAD}{body}        return {result}\n"


def _model(source, dtype):
    names = {"random": random, "np": np, "Record": types.SimpleNamespace, "EYE": torch.eye(3).bool()}
    torch.manual_seed(0)
    return executed(source, **names)["Model"]().to(dtype)


def _hard(rng, dtype):
    """Edge values, often with equal or blank rows."""
    pool = rng.sample(_EDGES, rng.choice([1, 2, 5]))
    rows = [[rng.choice(pool) for _ in range(3)] for _ in range(3)]
    rows[rng.randrange(3)] = rng.choice([rows[0], [0, 0, 0], [rng.gauss(0, 1) for _ in range(3)]])
    return torch.tensor(rows, dtype=dtype)


def _batch(x, y, rng):
    indices = (torch.tensor([rng.randrange(3) for _ in range(3)]) for _ in "ij")
    return x.requires_grad_(), y.requires_grad_(), *indices


def _fails(model, batch, may_return_inf):
    """Whether one real call gives a NaN or inf. None if it raises, as a failed `assert` does."""
    leaves = [*batch[:2], *model.parameters()]
    try:
        result = model(*batch)
        gradients = result.requires_grad and torch.autograd.grad(result.sum(), leaves, allow_unused=True)
    except Exception:
        return None
    is_spoilt = result.isnan() if may_return_inf and result.dim() else ~result.isfinite()
    return bool(is_spoilt.any()) or any(
        not each.isfinite().all() for each in gradients or () if each is not None
    )


def _failing_run(source, dtype, rng, runs=12):
    """The batches of a run that goes wrong on its last step."""
    for _ in range(runs):
        model, batches = _model(source, dtype), []
        random.seed(rng.random())
        np.random.seed(rng.randrange(1 << 32))
        while len(batches) < (_STEPS if re.search(r"is None|self.steps \+|append", source) else 1):
            x = _hard(rng, dtype)
            batches.append(_batch(x, x.clone() if rng.random() < 0.2 else _hard(rng, dtype), rng))
            if _fails(model, batches[-1], bool(re.search(r"\binf\b", source))):
                return batches
    return None


def _line(rng, names, place, name):
    families = [ARITHMETIC, RELATED, SELECTING, LAYERS, FORMATS, MASKING, DERIVATIVES, STATE, BRANCHES]
    family = rng.choices(families, [2, 2, 2, 5, 2, 1, 3, 2, 2])[0]
    template = rng.choice(family)
    template = template if family in (DERIVATIVES, STATE, BRANCHES) else f"V = {template}"
    line = filled(template, names, rng, True).replace("(Z)", f"(torch.float8_{rng.choice(FLOAT8)})")
    return re.sub(r"\bS\b", place, line.replace("V", name))


def grow(seed, tally, tries=6):
    """Each line that leaves the report silent is kept, and no real run of the result may fail."""
    rng = random.Random(seed)
    dtype = rng.choice([torch.float32] * 4 + [torch.float16, torch.bfloat16])
    torch.manual_seed(seed)
    example = _batch(torch.randn(3, 3, dtype=dtype), torch.randn(3, 3, dtype=dtype), rng)
    lines, names, place = [], ["x", "y"], rng.choice(PLACES)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for _ in range(tries):
            line = _line(rng, names, place, name := f"v{len(lines)}")
            extended = [*names, name] if name in line else names
            source = _source([*lines, line], extended[-1])
            model = _model(source, dtype)
            if any(_fails(model, example, True) is None for _ in range(2)):
                continue
            report, run = fxlint.check(_model(source, dtype), example), _failing_run(source, dtype, rng)
            tally.failing += run is not None
            if problem := _problem(report, run, source, dtype):
                shown = "\n".join(str([each.tolist() for each in batch]) for batch in run or [example])
                tally.problems.append(f"seed {seed}, {dtype}: {problem}\n{source[len(_HEAD) :]}{shown}")
            elif is_silent(report):
                tally.silent += 1
                lines, names = [*lines, line], extended


def _problem(report, run, source, dtype):
    if run is None:
        return None
    if is_silent(report):
        return "the report is silent, and this run fails"
    if len(run) > 1 or "random" in source or "dropout" in source:
        return None
    shown = fxlint.check(_model(source, dtype), run[0]).shown
    return None if shown and shown[0].trigger == "example" else "this batch fails, and is not reported first"
