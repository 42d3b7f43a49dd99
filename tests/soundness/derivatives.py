"""Runs torch's derivatives at edge values over OpInfo: `python -m tests.soundness.derivatives`.

Each program is checked on an ordinary example, with the default options. Wherever a real run at an edge
then gives NaN or inf, the report must not be silent, and the proven range must not be finite.
"""

import itertools
import random
import sys
import traceback
import warnings

import torch

from fxlint.analysis.engine.paths import explore
from fxlint.capture.core.graph import info_of
from fxlint.capture.core.program import Program
from fxlint.capture.eager.tracer import Tracer
from fxlint.config import Options
from fxlint.linter import report_on
from fxlint.ops.table import has_model
from fxlint.sandbox.structure import tensors_in
from tests.soundness import op_db
from tests.soundness.op_db import Outcome, usable_calls
from tests.soundness.sweep import argument_parser, print_table, sweep

DTYPES = ("float32", "float16", "bfloat16")
ENTRIES = {name: entry for name, entry in op_db.ENTRIES.items() if entry.supports_autograd}
# An unbounded input earns many ops a note for its size alone, which would hide what their slopes do.
GUARDS = {
    "none": lambda x: x,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "abs + 1e-3": lambda x: x.clamp(-90, 90).abs() + 1e-3,
    "abs + 1e-20": lambda x: x.clamp(-90, 90).abs() + 1e-20,
    "clamp": lambda x: x.clamp(-90, 90),
}

_MAX_ELEMENTS = 2_000
_COLUMNS = ("entries", "samples", "programs", "runs", "non-finite runs", "checks", "silent", "proven finite")


def check_entry(name, dtype_name, samples, seed=0):
    """Check up to `samples` of an entry's samples, to first and second order, bare and behind guards."""
    entry, dtype, outcome = ENTRIES[name], getattr(torch, dtype_name), Outcome()
    if dtype not in entry.supported_backward_dtypes("cpu"):
        return outcome
    rng = random.Random(f"{name} {dtype_name} {seed}")
    with warnings.catch_warnings(), torch.random.fork_rng():
        warnings.simplefilter("ignore")
        torch.manual_seed(seed)
        for function, tensors, text in itertools.islice(
            usable_calls(entry, dtype, rng, _MAX_ELEMENTS), samples
        ):
            function, floats = _of_floats(function, tensors)
            outcome.counts["samples"] += 1
            drawn = (tuple(rng.choices(list(GUARDS)[1:], k=len(floats))) for _ in range(2))
            for guards, order in itertools.product(dict.fromkeys([("none",) * len(floats), *drawn]), (1, 2)):
                program = _behind(guards, function)
                try:
                    problem = check_function(
                        penalty(program) if order == 2 else program, floats, rng, outcome.counts
                    )
                except Exception:
                    problem = f"crash: {traceback.format_exc(-3)}"
                if problem:
                    outcome.violations.append(
                        f"{name} {dtype_name} order {order}, guards {guards}, {text}: {problem}"
                    )
    return outcome


def check_function(function, tensors, rng, counts):
    """How the check of a function of float tensors misses a real NaN or inf, or None."""
    example = _ordinary_example(function, tensors)
    if example is None:
        return None
    counts["programs"] += 1
    failures = {}
    for edge, inputs in _edges(example, rng):
        places = _non_finite_places(function, inputs)
        counts["runs"] += places is not None
        counts["non-finite runs"] += bool(places)
        failures = dict.fromkeys(places or (), edge) | failures
    if not failures:
        return None
    counts["checks"] += 1
    program, options = Program(function, tuple(each.requires_grad_() for each in example)), Options()
    found = explore(Tracer(program, options, has_model), options)
    report = report_on(found, options)
    if report.status != "complete":
        return None
    allowed = {place for path in found.paths for place in _unproven_places(path, program.positional_names)}
    missed = {place: edge for place, edge in failures.items() if place not in allowed}
    counts["proven finite"] += bool(missed)
    counts["silent"] += not report.findings
    if not report.findings:
        return f"silent, {'proven finite' if missed else 'unproven'}: {missed or failures}"
    return f"proven finite: {missed}" if missed else None


def penalty(function):
    """A bounded function of the gradient, so that its own gradient is a second derivative."""

    def slopes(*inputs):
        outputs = _differentiable(function(*inputs))
        found = torch.autograd.grad(outputs, inputs, _seeds(outputs), create_graph=True, allow_unused=True)
        return [each.tanh() for each in found if each is not None]

    return slopes


def _behind(guards, function):
    return lambda *inputs: function(*(GUARDS[name](each) for name, each in zip(guards, inputs, strict=True)))


def _of_floats(function, tensors):
    """The call as a function of its float tensors, with any indices and masks left as they are."""

    def call(*floats):
        remaining = iter(floats)
        # Some entries write to their arguments.
        return function(
            *((next(remaining) if each.is_floating_point() else each).clone() for each in tensors)
        )

    return call, [each for each in tensors if each.is_floating_point()]


def _differentiable(result):
    return [each for _, each in tensors_in(result) if each.requires_grad]


def _seeds(outputs):
    """Unequal incoming gradients, since equal ones cancel in a softmax or a norm."""
    return [torch.linspace(1, -0.5, each.numel()).to(each.dtype).reshape(each.shape) for each in outputs]


def _non_finite_places(function, inputs):
    """The outputs and gradients in which a real run has NaN or inf. None if it has no backward pass."""
    leaves = [each.detach().requires_grad_() for each in inputs]
    try:
        result = function(*leaves)
        outputs = _differentiable(result)
        gradients = torch.autograd.grad(outputs, leaves, _seeds(outputs), allow_unused=True)
    except Exception:
        return None
    named = {f"output {i}": each for i, (_, each) in enumerate(tensors_in(result))}
    named |= {f"gradient {i}": each for i, each in enumerate(gradients) if each is not None}
    return [name for name, each in named.items() if not each.detach().to_dense().isfinite().all()]


def _unproven_places(path, names):
    recording = path.recording
    nodes = {f"output {i}": node for i, node in enumerate(recording.outputs)}
    for source, node in recording.gradients.items():
        if node is not None:
            nodes[f"gradient {names.index(info_of(source).source.name)}"] = node
    return [place for place, node in nodes.items() if not path.by_node[node].fact.proven.is_finite]


def _ordinary_example(function, tensors):
    """Random values on which all is finite, or else the sample's own, as for a Cholesky factor."""
    candidates = ([torch.randn_like(each) for each in tensors], [each.detach().clone() for each in tensors])
    return next((each for each in candidates if _non_finite_places(function, each) == []), None)


def _edges(example, rng):
    """Named inputs with one argument at an edge, or all of them."""
    positions = range(len(example))
    groups = [[each] for each in rng.sample(positions, min(len(example), 4))]
    for group in groups + [list(positions)] * (len(example) > 1):
        info = torch.finfo(example[group[0]].dtype)
        values = [0.0, 1.0, -1.0, 90.0, -90.0, info.tiny * info.eps, info.tiny, info.tiny**0.5 / 4, 0.3]
        pools = [[each] for each in values] + [[90.0, -90.0], [0.0, None], [0.0, 1.0], [info.tiny / 8, None]]
        pools += [[1000.0, -1000.0], [20.0, -20.0, None]]
        for pool in (*pools, [*rng.sample(values, 2), None], [*values, None]):
            inputs = [_filled(each, pool) if i in group else each for i, each in enumerate(example)]
            yield f"{pool} in {group}", inputs
        # Unequal elements that are subnormal, or whose squares or cubes are.
        for scale in (info.tiny / 64, info.tiny**0.5 / 64, info.tiny**0.33 / 64):
            inputs = [each * scale if i in group else each for i, each in enumerate(example)]
            yield f"{scale:.0e} times {group}", inputs
    first = example[0]
    if any(each.shape == first.shape for each in example[1:]):
        yield (
            "equal arguments",
            [first.to(each.dtype) if each.shape == first.shape else each for each in example],
        )


def _filled(tensor, pool):
    """Each element drawn from the pool, in which None keeps the ordinary value."""
    choice = torch.randint(len(pool), tensor.shape)
    values = torch.tensor([torch.nan if each is None else each for each in pool], dtype=tensor.dtype)[choice]
    return torch.where(values.isnan(), tensor, values)


def main():
    rows = sweep(check_entry, list(ENTRIES), argument_parser(__doc__, DTYPES, samples=2).parse_args())
    print_table(rows, _COLUMNS)
    return any(row["violations"] for row in rows)


if __name__ == "__main__":
    sys.exit(main())
