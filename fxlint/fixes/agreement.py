"""Whether an edited program gives the original's results, and the true ones where the original failed."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import torch

from fxlint.equivalence.running import Case, Side
from fxlint.fixes.version import Version
from fxlint.witness.result import Witness
from fxlint.witness.search import really_running
from fxlint.witness.space import all_inputs
from fxlint.witness.trial import BrokenAssumption, Outcome, Runner, Tensors, dense, with_inputs

_LEAST_TOLERANCE, _NEGLIGIBLE = 2e-5, 1e-4
_LOOSER_FOR_GRADIENTS = 10
_FAR_TOLERANCE = 1e-2
"""For inputs far from the example's scale, and for the failing one."""
_ORDINARY = ((1, 0, 0.25), (1, 0, 1), (-1, 0, 0.1))
_FAR = ((0.1, 0, 0), (8, 0, 0), (30, 0, 0), (1, 25, 0), (1, -25, 0))
"""A factor, a shift and a share of noise, for each float input."""


class Rejected(Exception):
    """Says why a repair is not offered."""


@dataclass
class Sample:
    """One input, with what the original gave for it."""

    runner: Runner
    changed: Tensors
    version: Version
    is_far: bool = False
    before: Outcome = field(init=False)
    exact: dict[str, torch.Tensor] = field(init=False)
    """The outputs of the original's float64 twin."""

    def __post_init__(self) -> None:
        self.before = self.run()
        self.exact = self.twin(())

    def run(self) -> Outcome:
        with really_running():
            return self.runner.run(self.changed, is_seed_random=True)

    def twin(self, nudges: tuple[tuple[int, float], ...]) -> dict[str, torch.Tensor]:
        runner, program = self.runner, self.runner.program
        inputs = {name: self.changed.get(name, each).detach() for name, each in runner.inputs.items()}
        with really_running(), runner.holding(self.changed):
            side = Side("", program.function, dict(runner.weights), options=self.version.options)
            run = side.reference(Case(with_inputs(program, inputs), seed=runner.seed), nudges=nudges)
        outputs = [each for each in run.outputs.values() if isinstance(each, torch.Tensor)]
        is_alike = run.error is None and len(outputs) == len(self.before.outputs)
        return dict(zip(self.before.outputs, outputs, strict=True)) if is_alike else {}


class Ordinary:
    """The example, and inputs like it."""

    def __init__(self, version: Version) -> None:
        path = version.found.paths[0]
        with really_running():
            runner = Runner(
                version.program, version.options, [each.recording for each in version.found.paths]
            )
        self._samples = [Sample(runner, {}, version)]
        for is_far, changed in _inputs_like(version, runner):
            try:
                sample = Sample(runner, changed, version, is_far)
            except BrokenAssumption:
                continue
            self._samples += [sample] * (not any(sample.before.damage))
        self.eps = max((each.dtype.eps for each in path.values if each.dtype.is_float), default=0)

    @property
    def example(self) -> Outcome:
        return self._samples[0].before

    def difference(self) -> tuple[float, bool]:
        """The largest relative one, and whether some result had to be held against the twin's."""
        largest, is_by_twin = 0.0, False
        # A result that rounds to 0 beside the usual ones has no digits to keep.
        floor = {name: _NEGLIGIBLE * _size(each) for name, each in self.example.outputs.items()}
        for sample in self._samples:
            after, before = _run(sample), sample.before
            if any(now > was for now, was in zip(after.damage, before.damage, strict=True)):
                raise Rejected("it makes an ordinary input fail")
            if before.error is not None:
                continue
            if _layout(after.outputs) != _layout(before.outputs):
                raise Rejected("it changes the shape or the dtype of a result")
            tolerance = max(_LEAST_TOLERANCE, 4 * self.eps, _FAR_TOLERANCE * sample.is_far)
            outputs = _distance(after.outputs, before.outputs, floor)
            gradients = _distance(_joined(after, before), _joined(before, before))
            if outputs <= tolerance and (sample.is_far or gradients <= _LOOSER_FOR_GRADIENTS * tolerance):
                largest = largest if sample.is_far else max(largest, outputs)
                continue
            # Rounding may have spoilt the original's result, and then its gradient too.
            was, now = (_distance(each.outputs, sample.exact, floor) for each in (before, after))
            if not sample.exact or was <= tolerance / 4 or now > (2 if sample.is_far else 0.5) * was:
                raise Rejected("it changes ordinary results")
            is_by_twin |= not sample.is_far
            largest = max(largest, outputs) if sample is self._samples[0] else largest
        return largest, is_by_twin


class Failing:
    """The input on which the original fails."""

    def __init__(self, witness: Witness, version: Version, ordinary: Ordinary) -> None:
        self._sample, self._ordinary = Sample(witness.runner, witness.changed, version), ordinary
        self._nudged = self._sample.twin(((1, ordinary.eps),)) if self._sample.exact else {}

    @cached_property
    def has_gradients(self) -> bool:
        return bool(self._ordinary.example.gradients)

    def outcome(self) -> Outcome | None:
        """None if it still fails. A mask's -inf may stay in an output that has one on the example."""
        after = _run(self._sample)
        example = self._ordinary.example.outputs
        masks = {
            name
            for name, each in example.items()
            if each.is_floating_point() and dense(each).isneginf().any()
        }
        plain = {
            name: dense(each).nan_to_num(math.nan, math.inf, 0) if name in masks else each
            for name, each in after.outputs.items()
        }
        return None if any(Outcome(plain, after.gradients, after.error).damage) else after

    def gives_true_result(self, after: Outcome) -> bool:
        """False if the mathematics has none. Raises if it has another."""
        exact, example = self._sample.exact, self._ordinary.example.outputs
        floats = [name for name, each in after.outputs.items() if each.is_floating_point() and name in exact]
        if not floats or not all(
            exact[name].to(after.outputs[name].dtype).float().isfinite().all() for name in floats
        ):
            return False
        exact = {name: exact[name] for name in floats}
        floor = {name: _size(example[name]) for name in floats if name in example}
        # The result can be no better than its inputs' last bits allow.
        tolerance = _FAR_TOLERANCE + 8 * self._ordinary.eps + 8 * _distance(self._nudged, exact, floor)
        if _distance(after.outputs, exact, floor) > tolerance:
            raise Rejected("it gives a wrong result for the failing input")
        return True

    def excess(self, after: Outcome) -> float:
        """How many times larger its values and gradients are than the example's."""
        return _peak(after) / max(_peak(self._ordinary.example), 1)


def _run(sample: Sample) -> Outcome:
    try:
        return sample.run()
    except BrokenAssumption:
        raise Rejected("it breaks a range that `fxlint.assume` states") from None


def _inputs_like(version: Version, runner: Runner) -> Iterator[tuple[bool, Tensors]]:
    variables = [
        each for each in all_inputs(version.found.paths[0], runner.inputs) if each.example.is_floating_point()
    ]
    generator = torch.Generator().manual_seed(0)
    for factor, shift, noise in (*_ORDINARY, *_FAR):
        changed: dict[str, torch.Tensor] = {}
        for each in variables:
            wobble = torch.randn(each.example.shape, generator=generator).mul(noise).exp()
            tensor = (each.example.cpu().double() * wobble * factor + shift).to(each.example)
            changed |= {each.name: tensor} if each.allows(tensor) else {}
        if changed:
            yield (factor, shift, noise) in _FAR, changed


def _layout(outputs: Tensors) -> list[tuple[object, ...]]:
    """An integer may get wider."""
    return [
        (name, dense(each).shape, each.is_floating_point() and each.dtype) for name, each in outputs.items()
    ]


def _joined(outcome: Outcome, like: Outcome) -> dict[str, torch.Tensor]:
    """All gradients as one vector, since one that is truly 0 holds only noise."""
    parts = [
        dense(torch.zeros_like(known) if (own := outcome.gradients.get(name)) is None else own).flatten()
        for name, known in like.gradients.items()
        if known is not None
    ]
    return {"": torch.cat([_real(each) for each in parts])} if parts else {}


def _real(tensor: torch.Tensor) -> torch.Tensor:
    tensor = dense(tensor)
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).double().flatten()


def _size(tensor: torch.Tensor) -> float:
    values = _real(tensor).nan_to_num(0, 0, 0)
    return float(values.square().mean().sqrt()) if values.numel() else 0.0


def _distance(given: Tensors, wanted: Tensors, floor: Mapping[str, float] | None = None) -> float:
    """The largest relative one, in the mean square, over the elements that are finite in `wanted`."""
    largest = 0.0
    for name, tensor in wanted.items():
        if name not in given or (a := _real(given[name])).shape != (b := _real(tensor)).shape:
            return math.inf
        a, b = a[b.isfinite()], b[b.isfinite()]
        if torch.equal(a, b):
            continue
        if not (given[name].is_floating_point() or given[name].is_complex()) or not a.isfinite().all():
            return math.inf
        largest = max(largest, _size(a - b) / max(_size(b), (floor or {}).get(name, 0), 1e-30))
    return largest


def _peak(outcome: Outcome) -> float:
    tensors = (each for each in (*outcome.outputs.values(), *outcome.gradients.values()) if each is not None)
    return max(
        (float(_real(each).nan_to_num(0, 0, 0).abs().max()) for each in tensors if each.numel()), default=0
    )
