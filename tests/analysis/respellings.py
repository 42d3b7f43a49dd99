"""Run each case with one family of calls spelled another way, and see whether the verdict changes.

Usage: python -m tests.analysis.respellings [CASES_DIR] [FAMILY...]
"""

import argparse
import functools
import hashlib
import inspect
import itertools
import math
import runpy
import warnings
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fxlint.sandbox.structure import tensors_in
from tests.test_cases import CASES, check, markers

FAMILIES = defaultdict(dict)
"""For each family, the other spelling of each torch function, by the function's name."""


def respell(family, names, spelling):
    """`spelling` is called as the function is. Other arguments, or a result of None, leave the call alone."""
    signature = inspect.signature(spelling)
    FAMILIES[family].update(dict.fromkeys(names.split(), (spelling, signature)))


def respells(family, names):
    return lambda spelling: respell(family, names, spelling) or spelling


def is_float(x):
    return isinstance(x, Tensor) and x.is_floating_point()


def is_signed(x):
    return x.dtype.is_signed if isinstance(x, Tensor) else not isinstance(x, bool)


def is_wide(x):
    """In half precision a reciprocal or a square overflows early, so another spelling is another program."""
    return isinstance(x, Tensor) and x.dtype in (torch.float32, torch.float64)


def is_number(x):
    return type(x) in (int, float)


def widened(x):
    """Kernels accumulate half precision in float32, so a spelling by hand has to as well."""
    return x if is_wide(x) else x.float()


def like(x, value):
    return value if isinstance(value, Tensor) else x.new_full((), value)


def axes(x, dim):
    return tuple(range(x.dim())) if dim is None else tuple(dim) if isinstance(dim, tuple | list) else (dim,)


def count(x, dim):
    return math.prod(x.shape[axis] for axis in axes(x, dim))


# Arithmetic

ADD, SUB, MUL = "add __add__ __radd__", "sub __sub__", "mul __mul__ __rmul__"
DIV, POW = "div true_divide __truediv__", "pow __pow__"

respell("sub-as-add", SUB, lambda a, b: a + (-b) if is_signed(a) and is_signed(b) else None)
respell("sub-as-add", "__rsub__", lambda b, a: -b + a if is_signed(b) else None)
respell("sub-as-add", "sub_", lambda a, b: a.add_(-b) if is_signed(a) and is_signed(b) else None)
respell("sub-reversed", SUB, lambda a, b: -(b - a) if is_float(a) else None)
respell("sub-reversed", "__rsub__", lambda b, a: -(b - a) if is_float(b) else None)
respell("add-as-sub", ADD, lambda a, b: a - (-b) if is_signed(a) and is_signed(b) else None)
respell("add-commuted", ADD, lambda a, b: b + a if isinstance(b, Tensor) else None)
respell("mul-commuted", MUL, lambda a, b: b * a if isinstance(b, Tensor) else None)
respell("neg-as-mul", "neg __neg__", lambda x: x * -1)
respell("neg-as-sub", "neg __neg__", lambda x: 0 - x)
respell("div-as-reciprocal", DIV, lambda a, b: a * b.reciprocal() if is_wide(b) else None)
respell("div-as-mul", DIV, lambda x, c: x * (1 / c) if is_float(x) and is_number(c) and c else None)
respell("mul-as-div", MUL, lambda x, c: x / (1 / c) if is_float(x) and is_number(c) and c else None)
respell("reciprocal-as-pow", "reciprocal", lambda x: x**-1 if is_float(x) else None)
respell("reciprocal-as-pow", "__rtruediv__ __rdiv__", lambda x, c: c * x**-1 if is_float(x) else None)
respell("square-as-mul", POW, lambda x, power: x * x if is_number(power) and power == 2 else None)
respell("square-as-mul", "square", lambda x: x * x)
respell("pow-as-square", POW, lambda x, power: x.square() if is_number(power) and power == 2 else None)
respell("sqrt-as-pow", "sqrt", lambda x: x**0.5)
respell("sqrt-as-pow", "rsqrt", lambda x: x**-0.5)
respell("rsqrt-as-div", "rsqrt", lambda x: 1 / x.sqrt())
respell("abs-as-maximum", "abs __abs__", lambda x: torch.maximum(x, -x) if is_signed(x) else None)
respell("abs-as-where", "abs __abs__", lambda x: torch.where(x < 0, -x, x) if is_signed(x) else None)
respell("sigmoid-as-tanh", "sigmoid", lambda x: (0.5 * (0.5 * widened(x)).tanh() + 0.5).to(x.dtype))
respell("exp-as-exp2", "exp", lambda x: (x * math.log2(math.e)).exp2() if is_wide(x) else None)
respell("log-as-log2", "log", lambda x: x.log2() * math.log(2) if is_wide(x) else None)
respell("silu-by-hand", "silu", lambda x, inplace=False: None if inplace else x * x.sigmoid())
respell("number-as-tensor", ADD, lambda x, c: x + like(x, c) if is_wide(x) and is_number(c) else None)
respell("number-as-tensor", MUL, lambda x, c: x * like(x, c) if is_wide(x) and is_number(c) else None)


# Selection


@respells("clamp-as-extremes", "clamp clip")
def _clamp_by_extremes(x, min=None, max=None):
    if not is_float(x) and float in (type(min), type(max)):
        x = x.float()
    x = x if min is None else torch.maximum(x, like(x, min))
    return x if max is None else torch.minimum(x, like(x, max))


@respells("clamp-as-where", "clamp clip")
def _clamp_by_where(x, min=None, max=None):
    x = x if min is None else torch.where(x < min, min, x)
    return x if max is None else torch.where(x > max, max, x)


respell("clamp-as-extremes", "clamp_min", lambda x, min: _clamp_by_extremes(x, min))
respell("clamp-as-where", "clamp_min", lambda x, min: _clamp_by_where(x, min))
respell("relu-as-clamp", "relu", lambda x, inplace=False: None if inplace else x.clamp(min=0))
respell("relu-as-where", "relu", lambda x, inplace=False: None if inplace else torch.where(x <= 0, 0, x))
respell("extremes-as-where", "maximum", lambda a, b: torch.where(a < b, b, a))
respell("extremes-as-where", "minimum", lambda a, b: torch.where(a > b, b, a))
respell("masked-fill-as-where", "masked_fill", lambda x, mask, value: torch.where(mask, value, x))
respell("where-negated", "where", lambda c, a, b: torch.where(~c, b, a) if c.dtype == torch.bool else None)
respell("comparison-mirrored", "gt __gt__", lambda a, b: torch.lt(torch.as_tensor(b), a))
respell("comparison-mirrored", "lt __lt__", lambda a, b: torch.gt(torch.as_tensor(b), a))
respell("comparison-mirrored", "ge __ge__", lambda a, b: torch.le(torch.as_tensor(b), a))
respell("comparison-mirrored", "le __le__", lambda a, b: torch.ge(torch.as_tensor(b), a))
respell("equality-negated", "eq __eq__", lambda a, b: ~torch.ne(a, b))
respell("equality-negated", "ne __ne__", lambda a, b: ~torch.eq(a, b))
respell("not-as-equality", "__invert__", lambda x: x == 0 if x.dtype == torch.bool else None)
respell("isnan-as-inequality", "isnan", lambda x: x != x)
respell("de-morgan", "__and__", lambda a, b: ~(~a | ~b))
respell("de-morgan", "__or__", lambda a, b: ~(~a & ~b))
respell("de-morgan", "any", lambda x, *args, **kwargs: ~(~x.bool()).all(*args, **kwargs))
respell("de-morgan", "all", lambda x, *args, **kwargs: ~(~x.bool()).any(*args, **kwargs))


# Reductions


@respells("mean-as-sum", "mean")
def _mean(x, dim=None, keepdim=False):
    return (widened(x).sum(dim, keepdim=keepdim) / count(x, dim)).to(x.dtype)


@respells("sum-with-keepdim", "sum")
def _sum(x, dim=None, keepdim=False):
    if dim is None:
        return x.flatten().sum(0)
    if not keepdim:
        return x.sum(dim, keepdim=True).squeeze(dim)
    return x.sum(dim).unsqueeze(dim) if type(dim) is int else None


@respells("variance-by-hand", "var")
def _variance(x, dim=None, unbiased=True, keepdim=False, *, correction=None):
    centred = widened(x) - widened(x).mean(dim, keepdim=True)
    lost = int(unbiased) if correction is None else correction
    return (centred.square().sum(dim, keepdim=keepdim) / (count(x, dim) - lost)).to(x.dtype)


@respells("variance-by-hand", "std")
def _deviation(x, dim=None, unbiased=True, keepdim=False, *, correction=None):
    return _variance(widened(x), dim, unbiased, keepdim, correction=correction).sqrt().to(x.dtype)


def shifted(x, dim):
    return widened(x) - widened(x).detach().amax(dim, keepdim=True)


@respells("softmax-by-hand", "softmax")
def _softmax(x, dim, _stacklevel=None, dtype=None):
    weights = shifted(x, dim).exp()
    return (weights / weights.sum(dim, keepdim=True)).to(dtype or x.dtype)


@respells("softmax-by-hand", "log_softmax")
def _log_softmax(x, dim, _stacklevel=None, dtype=None):
    logits = shifted(x, dim)
    return (logits - logits.exp().sum(dim, keepdim=True).log()).to(dtype or x.dtype)


@respells("softmax-by-hand", "logsumexp")
def _logsumexp(x, dim, keepdim=False):
    peak = widened(x).detach().amax(dim, keepdim=True)
    total = (widened(x) - peak).exp().sum(dim, keepdim=True).log() + peak
    return (total if keepdim else total.squeeze(dim)).to(x.dtype)


@respells("softmax-as-exp", "softmax")
def _softmax_from_its_log(x, dim, _stacklevel=None, dtype=None):
    return widened(x).log_softmax(dim).exp().to(dtype or x.dtype)


@respells("log-softmax-as-sub", "log_softmax")
def _log_softmax_from_logsumexp(x, dim, _stacklevel=None, dtype=None):
    return (widened(x) - widened(x).logsumexp(dim, keepdim=True)).to(dtype or x.dtype)


@respells("norm-by-hand", "norm linalg_vector_norm")
def _norm(x, p=2, dim=None, keepdim=False, out=None, dtype=None):
    if p not in (2, "fro") or dtype:
        return None
    return widened(x).square().sum(dim, keepdim=keepdim).sqrt().to(x.dtype)


def extreme_by(reduce, locate, pair):
    def spelling(x, dim=None, keepdim=False):
        if isinstance(dim, Tensor):
            return None
        return reduce(x) if dim is None else pair((reduce(x, dim, keepdim), locate(x, dim, keepdim)))

    return spelling


def values_of(extreme):
    return lambda x, dim, keepdim=False: extreme(x, dim, keepdim).values if type(dim) is int else None


respell("max-as-amax", "max", extreme_by(torch.amax, torch.argmax, torch.return_types.max))
respell("max-as-amax", "min", extreme_by(torch.amin, torch.argmin, torch.return_types.min))
respell("amax-as-max", "amax", values_of(torch.max))
respell("amax-as-max", "amin", values_of(torch.min))
respell("argmax-as-max", "argmax", lambda x, dim, keepdim=False: x.max(dim, keepdim).indices)
respell("argsort-as-sort", "argsort", lambda x, *args, **kwargs: x.sort(*args, **kwargs).indices)


# Scatters and gathers


def respell_scatter(family, name, spelling):
    """`spelling` writes in place, and serves for both forms of the function."""
    respell(family, f"{name}_", spelling)
    respell(family, name, lambda x, dim, index, source: spelling(x.clone(), dim, index, source))


def along(x, dim):
    return [-1 if axis == dim % x.dim() else 1 for axis in range(x.dim())]


def _index_add_by_scatter(x, dim, index, source):
    return x.scatter_add_(dim, index.view(along(x, dim)).expand_as(source), source)


def _index_add_by_put(x, dim, index, source):
    return x.index_put_((index,), source, accumulate=True) if dim == 0 else None


def _scatter_add_by_put(x, dim, index, source):
    positions = [torch.arange(size).view(along(x, axis)) for axis, size in enumerate(index.shape)]
    positions[dim] = index
    return x.index_put_(positions, source, accumulate=True)


def _scatter_add_by_reduce(x, dim, index, source):
    return x.scatter_reduce_(dim, index, source, "sum")


respell_scatter("index-add-as-scatter-add", "index_add", _index_add_by_scatter)
respell_scatter("scatter-as-index-put", "index_add", _index_add_by_put)
respell_scatter("scatter-as-index-put", "scatter_add", _scatter_add_by_put)
respell_scatter("scatter-add-as-reduce", "scatter_add", _scatter_add_by_reduce)


@respells("bincount-as-index-add", "bincount")
def _bincount(index, *, minlength):
    return torch.zeros(minlength, dtype=torch.int64).index_add(0, index.long(), torch.ones_like(index).long())


@respells("one-hot-as-comparison", "one_hot")
def _one_hot(labels, num_classes):
    return (labels.unsqueeze(-1) == torch.arange(num_classes)).long()


@respells("index-as-index-select", "__getitem__")
def _rows(x, index):
    is_rows = isinstance(index, Tensor) and index.dtype == torch.int64 and index.dim() == 1
    return x.index_select(0, index) if is_rows else None


# Layout


@respells("transpose-as-permute", "transpose")
def _transpose(x, first, second):
    order = list(range(x.dim()))
    order[first], order[second] = order[second], order[first]
    return x.permute(order)


@respells("view-as-reshape", "__getitem__")
def _new_axes(x, index):
    parts = index if type(index) is tuple else (index,)
    is_view = all(
        part is None or part is ... or (type(part) is slice and part == slice(None)) for part in parts
    )
    return x.reshape(x[index].shape) if is_view else None


def respell_as_reshape(name):
    def spelling(x, *args, **kwargs):
        return x.reshape(getattr(x, name)(*args, **kwargs).shape)

    respell("view-as-reshape", name, spelling)


for _name in ("unsqueeze", "squeeze", "flatten", "unflatten"):
    respell_as_reshape(_name)
respell("transpose-as-permute", "t", lambda x: _transpose(x, 0, -1))
respell("unsqueeze-as-index", "unsqueeze", lambda x, dim: x[(*[slice(None)] * (dim % (x.dim() + 1)), None)])
respell("reshape-by-flatten", "reshape view", lambda x, *shape: x.flatten().view(*shape))
respell("expand-as-copy", "expand", lambda x, *shape: x.expand(*shape).contiguous())
respell("expand-as-copy", "expand_as", lambda x, other: x.expand_as(other).contiguous())
respell("unbind-as-select", "unbind", lambda x, dim=0: tuple(x.select(dim, i) for i in range(x.size(dim))))
respell("stack-as-cat", "stack", lambda parts, dim=0: torch.cat([part.unsqueeze(dim) for part in parts], dim))


@respells("cat-as-stack", "cat")
def _cat(parts, dim=0):
    if any(part.shape != parts[0].shape for part in parts):
        return None
    dim %= parts[0].dim()
    return torch.stack(parts, dim).flatten(dim, dim + 1)


# Layers and losses


@respells("matmul-as-einsum", "matmul __matmul__ bmm mm")
def _matmul(a, b):
    return torch.einsum("...ij,...jk->...ik", a, b) if min(a.dim(), b.dim()) > 1 else None


@respells("linear-as-matmul", "linear")
def _linear(x, weight, bias=None):
    product = x @ weight.t()
    return product if bias is None else product + bias.to(product.dtype)


@respells("normalize-by-hand", "normalize")
def _normalize(x, p=2.0, dim=1, eps=1e-12, out=None):
    return x / x.norm(p, dim, keepdim=True).clamp(min=eps)


@respells("layer-norm-by-hand", "layer_norm")
def _layer_norm(x, shape, weight=None, bias=None, eps=1e-5):
    if len(shape) > 1 or weight is None or bias is None:
        return None
    centred = widened(x) - widened(x).mean(-1, keepdim=True)
    return (centred * (centred.square().mean(-1, keepdim=True) + eps).rsqrt() * weight + bias).to(x.dtype)


@respells("loss-by-hand", "mse_loss")
def _squared_error(x, target, reduction="mean", **unused):
    if reduction == "sum" or any(value is not None for value in unused.values()) or not is_wide(x):
        return None
    return (x - target).square().mean() if reduction == "mean" else (x - target).square()


@respells("loss-by-hand", "cross_entropy")
def _cross_entropy(logits, target, label_smoothing=0.0, **options):
    if label_smoothing or is_float(target):
        return None
    return torch.nn.functional.nll_loss(logits.log_softmax(1), target, **options)


class Respelling(TorchFunctionMode):
    """Spells the calls of one family another way, and adds the name of each to `used`."""

    def __init__(self, family, used):
        super().__init__()
        self.spellings, self.used = FAMILIES[family], used

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in self.spellings:
            spelling, signature = self.spellings[name]
            if takes(signature, args, kwargs) and (result := spelling(*args, **kwargs)) is not None:
                self.used.add(name)
                return result
        return func(*args, **kwargs)


def respelled(cls, family, used=None):
    """A subclass whose forward pass is respelled. A linted one gets no `used`, which would count as state."""

    @functools.wraps(cls.forward)
    def forward(*args, **kwargs):
        with Respelling(family, set() if used is None else used):
            return cls.forward(*args, **kwargs)

    return type(cls.__name__, (cls,), {"forward": forward})


def takes(signature, args, kwargs):
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        return False
    return True


@dataclass(frozen=True)
class Outcome:
    verdict: tuple[bool, bool]
    """For a fault: found at a marked line, and found elsewhere. For a repair: quiet, and complete."""
    findings: tuple[str, ...]


@dataclass(frozen=True)
class Pair:
    """One program, linted as it is written and as one family respells it."""

    case: Path
    name: str
    family: str
    before: Outcome
    after: Outcome

    @property
    def flips(self):
        return self.before.verdict != self.after.verdict

    def __str__(self):
        lines = [f"{self.case.stem} {self.name} {self.family}"]
        for label, outcome in (("before", self.before), ("after ", self.after)):
            lines += [f"  {label} {finding}" for finding in outcome.findings or ["quiet"]]
        return "\n".join(lines)


def line_in(case, finding):
    frames = (finding.location, *finding.stack)
    return next((frame.line for frame in frames if frame and frame.file == str(case)), None)


def outcome_of(case, name, adapt):
    # A search for failing inputs would cover up for a spelling that the analysis does not read.
    report, marked = check(case, name, adapt, confirm=False), markers(case)
    lines = [line_in(case, finding) for finding in report.shown]
    findings = [
        f"{line}: {each.rule}: {each.message}" for line, each in zip(lines, report.shown, strict=True)
    ]
    findings += [f"unchecked {gap.kind}: {gap.detail}" for gap in report.unchecked]
    if name == "Model":
        verdict = any(line in marked for line in lines), any(line not in marked for line in lines)
    else:
        verdict = not lines, report.status == "complete"
    return Outcome(verdict, tuple(findings))


def outputs_of(module, cls):
    torch.manual_seed(0)
    model = cls(*module.get("get_init_inputs", list)())
    return [tensor.detach() for _, tensor in tensors_in(model(*module["get_inputs"]()))]


def is_close(a, b):
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    tolerance = 0 if not is_float(a) else 1e-3 if is_wide(a) else 2e-2
    return torch.allclose(a, b, rtol=tolerance, atol=tolerance, equal_nan=True)


def goes_wrong(module, cls):
    torch.manual_seed(0)
    return bool(module["goes_wrong"](cls))


class Subject:
    """One class of one case."""

    def __init__(self, case, name):
        self.case, self.name, self.module = case, name, runpy.run_path(str(case))
        self.cls = self.module[name]
        self.outputs, self.is_faulty = outputs_of(self.module, self.cls), goes_wrong(self.module, self.cls)

    @functools.cached_property
    def as_written(self):
        return outcome_of(self.case, self.name, lambda cls: cls)

    def counts_for(self, family):
        """Whether the family changes a call, but neither the outputs nor the oracle's answer."""
        used = set()
        cls = respelled(self.cls, family, used)
        outputs = outputs_of(self.module, cls)
        is_same = all(map(is_close, self.outputs, outputs))
        return bool(used) and is_same and goes_wrong(self.module, cls) == self.is_faulty

    def pair(self, family):
        after = outcome_of(self.case, self.name, functools.partial(respelled, family=family))
        return Pair(self.case, self.name, family, self.as_written, after)


def all_pairs(cases=CASES, families=FAMILIES, most=None):
    """Each family's pairs. With `most`, only that many each, taken in a fixed, shuffled order."""
    subjects = [Subject(case, name) for case in cases for name in ("Model", "Fixed")]
    for family in families:
        shuffled = sorted(
            subjects,
            key=lambda each: hashlib.sha256(f"{family}{each.case.stem}{each.name}".encode()).digest(),
        )
        counted = (each for each in (shuffled if most else subjects) if each.counts_for(family))
        yield from (each.pair(family) for each in itertools.islice(counted, most))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*", metavar="CASES_DIR, FAMILY", help=", ".join(FAMILIES))
    words, cases = parser.parse_args().words, CASES
    if words and (path := Path(words[0]).resolve()).exists():
        words, cases = words[1:], sorted(path.glob("*.py")) if path.is_dir() else [path]
    if unknown := [word for word in words if word not in FAMILIES]:
        parser.error(f"no family is called {unknown[0]}; see --help")
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    flips = defaultdict(list)
    for pair in all_pairs(cases, words or FAMILIES):
        flips[pair.family].append(pair.flips)
        if pair.flips:
            print(pair, flush=True)
    print()
    for family in words or FAMILIES:
        print(f"{sum(flips[family]):4} of {len(flips[family]):4}  {family}")
    print(f"{sum(map(sum, flips.values())):4} of {sum(map(len, flips.values())):4}  verdicts flip")


if __name__ == "__main__":
    main()
