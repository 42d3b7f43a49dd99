"""Checks what the whole pipeline proves about a program against real runs of it."""

import math
import warnings

import numpy as np
import torch

from fxlint.analysis.engine.interpreter import Interpreter
from fxlint.analysis.engine.paths import explore
from fxlint.analysis.ir import Fact
from fxlint.analysis.summary import output_bounds
from fxlint.capture.core.graph import info_of
from fxlint.capture.eager.tracer import Tracer
from fxlint.config import Options
from fxlint.domain.dtypes import dtype_named
from fxlint.domain.ranges import Range
from fxlint.ops.table import has_model
from fxlint.sandbox.isolation import sandboxed
from fxlint.sandbox.structure import tensors_in
from tests.ops.harness import escapes


class Proof:
    """The analysis of a program. With `small_seeds`, the incoming gradient is known to lie in [-1, 1]."""

    def __init__(self, program, *, dims=None, small_seeds=False):
        options = Options(assume_no_overflow=False, dims=dims or {})
        found = explore(Tracer(program, options, has_model), options)
        self.program, self.small_seeds = program, small_seeds
        self.outputs = output_bounds(found)
        self.unmodelled = {gap.detail for gap in found.unchecked if gap.kind == "op"}
        self.is_general = found.is_exhaustive and all(gap.kind == "op" for gap in found.unchecked)
        """Whether it speaks of inputs other than the example."""
        self.paths = [path for path in found.paths if path.recording.error is None]
        if small_seeds:
            self.paths = [_with_small_seeds(path) for path in self.paths]
        self.results_checked = 0

    def violation(self, inputs, rng, sizes=None):
        """How a run on these inputs contradicts the proof, or None. A run that raises contradicts nothing."""
        wanted = {info_of(node).source.name for path in self.paths for node in path.recording.gradients}
        named = dict(zip(self.program.positional_names, inputs, strict=True))
        leaves = {name: each.detach().clone().requires_grad_(name in wanted) for name, each in named.items()}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                with sandboxed():
                    result = self.program.function(*(each.clone() for each in leaves.values()))
            except Exception:
                return None
            outputs = [tensor for _, tensor in tensors_in(result)]
            gradients = self._gradients(outputs, leaves, rng)
        self.results_checked += len(outputs) + len(gradients)
        problems = [_contradiction(path, outputs, gradients, sizes or {}) for path in self.paths]
        if all(problems):
            return " | ".join(problems)
        return next(filter(None, map(_outside_report, outputs, self.outputs)), None)

    def _gradients(self, outputs, leaves, rng):
        outputs = [each for each in outputs if each.requires_grad]
        leaves = {name: leaf for name, leaf in leaves.items() if leaf.requires_grad}
        if not (outputs and leaves) or any(each.layout is not torch.strided for each in outputs):
            return {}
        if any(gap.startswith("the backward pass") for gap in self.unmodelled):
            return {}
        limits = (-1, 1) if self.small_seeds else (None, None)
        seeds = [drawn_like(each, rng, *limits) for each in outputs]
        try:
            gradients = torch.autograd.grad(outputs, list(leaves.values()), seeds, allow_unused=True)
        except RuntimeError:
            return {}
        return {name: each for name, each in zip(leaves, gradients, strict=True) if each is not None}


def _with_small_seeds(path):
    sources = {node: info_of(node).source for node in path.by_node}
    seeds = [node for node, source in sources.items() if source and source.kind == "seed"]
    if not seeds or any(source and source.kind == "buffer" for source in sources.values()):
        return path
    units = {node: Range(path.by_node[node].dtype, -1, 1, shape=path.by_node[node].shape) for node in seeds}
    given = {node: Fact(unit, unit.but()) for node, unit in units.items()}
    return Interpreter(path.recording, path.options, given).run()


def _contradiction(path, outputs, gradients, sizes):
    recording = path.recording
    if len(outputs) != len(recording.outputs):
        return f"{len(outputs)} outputs, not {len(recording.outputs)}"
    pairs = [(f"output {i}", *pair) for i, pair in enumerate(zip(outputs, recording.outputs, strict=True))]
    for source, node in recording.gradients.items():
        if node is not None and (name := info_of(source).source.name) in gradients:
            pairs.append((f"gradient of {name}", gradients[name], node))
    for name, tensor, node in pairs:
        value = path.by_node[node]
        if problem := _misfit(tensor, value, sizes) or escapes(tensor, value.fact.proven):
            return f"{name}: {problem}"
    return None


def _at(size, sizes):
    """A size as a number, or None if it depends on data."""
    if isinstance(size, int | np.integer):
        return int(size)
    known = size.subs({each: sizes[each.name] for each in size.free_symbols if each.name in sizes})
    return None if known.free_symbols else int(known)


def _misfit(tensor, value, sizes):
    shape = [_at(size, sizes) for size in value.shape]
    fits = len(shape) == tensor.dim() and all(
        a in (None, b) for a, b in zip(shape, tensor.shape, strict=True)
    )
    if not fits or dtype_named(tensor.dtype) is not value.dtype:
        return f"{tensor.dtype} {tuple(tensor.shape)} is not {value.dtype} {value.shape}"
    if (symbolic := value.fact.proven.symbolic) and tensor.numel():
        low, high = (_at(end, sizes) for end in symbolic)
        if (low is not None and tensor.min().item() < low) or (
            high is not None and tensor.max().item() > high
        ):
            return f"{tensor.tolist()} is outside {symbolic}"
    return None


def _outside_report(tensor, bounds):
    dtype = dtype_named(tensor.dtype)
    low, high, nan, inf = vars(bounds).values()
    low, high = (dtype.min if low is None else low), (dtype.max if high is None else high)
    problem = escapes(tensor, Range(dtype, low, high, nan=nan, pinf=inf, ninf=inf))
    return problem and f"the report's output: {problem}"


def _awkward_values(dtype):
    if not dtype.is_float:
        return [0, 1, -1, 2, 3, -2, 100, dtype.min, dtype.max, dtype.max // 2 + 1, dtype.min + 1]
    sizes = [0.0, 0.5, 1.0, 2.0, 3.0, 0.1, 20.0, 200.0, 1e4, 1 - dtype.eps / 2, 1 + dtype.eps, dtype.eps]
    sizes += [dtype.max, dtype.max / 2, dtype.max**0.5, dtype.smallest, dtype.smallest * 3]
    sizes += [dtype.smallest_normal, dtype.smallest_normal**0.5, dtype.smallest**0.5 * 0.7]
    return sizes + [-each for each in sizes]


def drawn_like(example, rng, low=None, high=None, more=()):
    """A tensor from `low` to `high` that is rich in ends, ties and extremes, and may hold `more` values."""
    dtype = dtype_named(example.dtype)
    if dtype.kind == "complex":
        parts = [drawn_like(example.real, rng, low, high, more) for _ in "ri"]
        return torch.view_as_complex(torch.stack(parts, -1))
    low, high = (dtype.min if low is None else low), (dtype.max if high is None else high)
    awkward = [low, high, low, high, *(each for each in _awkward_values(dtype) if low <= each <= high)]
    near = (max(low, min(high, 0) - 4), min(high, max(low, 0) + 4))
    ordinary = [(rng.uniform if dtype.is_float else rng.randint)(*near) for _ in range(12)]
    few = rng.sample(awkward, rng.randint(1, 3))
    pool = rng.choice([few, few, [low, high], awkward, ordinary, ordinary + few * 2])
    pool = pool + rng.sample(list(more), rng.randint(0, len(more)))
    values = torch.tensor(pool, dtype=torch.float64 if dtype.is_float else example.dtype).to(example.dtype)
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    return values[torch.randint(len(pool), example.shape, generator=generator)].to(example.device)


NONFINITE = (math.nan, math.inf, -math.inf)
