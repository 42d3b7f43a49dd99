"""From a run that failed, or that passed on doubtful inputs, to the guesses worth trying next."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch

from fxlint.targets.inference.complaints import Complaint
from fxlint.targets.inference.demands import Demand
from fxlint.targets.inference.guess import FEATURES, SIGNALS, B, Guess, Shape, T, stem
from fxlint.targets.inference.probe import Outcome, TorchCall
from fxlint.targets.inference.resizing import Move, rescaled, set_axes, toward
from fxlint.targets.inference.roles import MAY_BE_FLOAT, Role, as_bool, as_float, as_integer, role_of
from fxlint.targets.inference.subject import Subject
from fxlint.targets.specs import TensorSpec, sizes_in

_ABOUT_DTYPES = (
    r"dtype|scalar type|type (Float|Long|Bool)|not implemented for|bool|tensors? of (type|long)|cast"
    r"|discrete|integral"
)
_ABOUT_VALUES = (
    r"between 0 and 1|constraint|support|non-?negative|positive|probability tensor|in (the )?range \[0"
)
_TOO_SMALL = (
    r"too (small|short)|greater than|out of (range|bounds)|more than 1|at least|less than|non-?zero|smaller"
)
_ROWS_FOR_PAIRS = 12
_NARROWER_RANGES = ((0, 1), (0.001, 1), (1, 2))


class Reviser:
    def __init__(self, subject: Subject, guess: Guess, outcome: Outcome) -> None:
        self._subject, self._guess, self._outcome = subject, guess, outcome

    def after_success(self) -> Iterator[Move]:
        """The model ran. These revisions remove a doubt about whether it was meant to run on such inputs."""
        outcome, guess = self._outcome, self._guess
        for demand in outcome.tolerated:
            yield from self._meeting(demand)
        yield from self._narrowed(guess.tensors(sorted(outcome.out_of_domain)))
        for spec in guess.tensors():
            word = self._subject.word(spec.name)
            # A target that is shaped like the prediction is compared only to leave some of it out.
            is_dense = any("float" in each.dtype and each.shape == spec.shape for each in guess.tensors())
            is_label = spec.name in outcome.as_indices or (spec.name in outcome.compared and not is_dense)
            is_number = role_of(word) in MAY_BE_FLOAT and not is_label
            if is_number and spec.dtype == "int64" and spec.name not in guess.annotated:
                yield 0, guess.with_specs(self._as_float(spec))
            elif (
                role_of(word) in (Role.LABELS, Role.TARGET)
                and spec.name in outcome.as_indices
                and "float" in spec.dtype
            ):
                yield 0, guess.with_specs(as_integer(spec, word))  # The model casts it.
            elif (
                role_of(word) is Role.EDGES and spec.high is not None and spec.name not in outcome.as_indices
            ):
                yield 0, guess.with_specs(as_integer(spec, word))  # Nothing bounds the number of nodes.

    def with_more_rows(self, *, on_a_chance: bool = False) -> Iterator[Guess]:
        """For a loss over pairs or triplets, which two rows with equal labels never make."""
        guess, outcome = self._guess, self._outcome
        rows = guess.length(B)
        labels = [
            spec
            for spec in guess.tensors()
            if (spec.dtype, spec.high, spec.shape[:1]) == ("int64", None, (B,))
            and math.prod(guess.shape_of(spec)) == rows
            and (
                spec.name in outcome.paired
                or (on_a_chance and role_of(self._subject.word(spec.name)) is Role.LABELS)
            )
        ]
        if not (labels or outcome.squares & {rows, 2 * rows}):
            return
        if "B" not in guess.settled and rows < _ROWS_FOR_PAIRS:
            guess = guess.resized(B, _ROWS_FOR_PAIRS)
        for highest in (guess.length(B) - 1, 2) if labels else (0,):
            yield guess.with_specs(*(replace(spec, low=0, high=highest) for spec in labels))

    def after_failure(self, complaint: Complaint, *, blindly: bool) -> Iterator[Move]:
        """`blindly` adds the revisions for which the failure gives no reason."""
        guess = self._guess
        confirmed = [
            (spec.name, length)
            for name, length in self._outcome.confirmed
            for spec in guess.tensors([name])
            if length in guess.shape_of(spec)
        ]
        for cost, revised in self._suggested(complaint, blindly):
            specs = ((spec, length) for name, length in confirmed for spec in revised.tensors([name]))
            undoes_progress = any(length not in revised.shape_of(spec) for spec, length in specs)
            yield cost + 5 * undoes_progress, revised

    def _suggested(self, complaint: Complaint, blindly: bool) -> Iterator[Move]:
        outcome = self._outcome
        step = outcome.failed
        at_hand = step.operands if step else complaint.tensors_at_hand()
        blamed = self._inputs_of(at_hand) or self._inputs_of(outcome.last.operands if outcome.last else [])
        blamed = blamed or self._guess.tensors()
        for demand in (*(step.demands if step else ()), *outcome.tolerated):
            yield from self._meeting(demand)
        yield from _dearer(0.5, self._from_message(complaint, blamed))
        if step:
            yield from _dearer(0.5, self._fitting_together(step))
        if not blindly:
            return
        yield from _dearer(1.5, self._like_the_others(blamed, at_hand, complaint))
        yield from ((2, each) for each in self.with_more_rows(on_a_chance=True))
        yield from rescaled(self._guess, blamed, grow=complaint.says(_TOO_SMALL))
        yield from _dearer(2.5, self._other_forms(blamed))
        free = [spec for spec in self._guess.tensors() if spec.name not in self._guess.annotated]
        without_time = (replace(spec, shape=tuple(each for each in spec.shape if each != T)) for spec in free)
        yield 2.5, self._guess.with_specs(*without_time)

    def _inputs_of(self, tensors: Iterable[torch.Tensor]) -> list[TensorSpec]:
        """The guessed inputs behind some tensors. The one that has passed the fewest calls comes first."""
        origin, used = self._outcome.origin(*tensors), list(self._outcome.used)
        specs = [spec for spec in reversed(self._guess.tensors()) if spec.name in origin.inputs]
        return sorted(specs, key=lambda spec: -used.index(spec.name) if spec.name in used else -len(used))

    def _meeting(self, demand: Demand) -> Iterator[Move]:
        guess, operand = self._guess, demand.operand
        specs = self._inputs_of([operand])
        unmixed = self._outcome.origin(operand).unmixed
        for order, spec in enumerate(spec for spec in specs if spec.name not in guess.annotated):
            if demand.has_wrong_kind and spec.name in unmixed:
                yield from _dearer(order, self._of_kind(spec, demand))
            elif demand.shape is not None and operand.shape != demand.shape:
                yield order, guess.reshaped(spec, guess.in_symbols(demand.shape))
                for other in (shape for each in guess.tensors() for shape in _variants(each.shape)):
                    if math.prod(map(guess.length, other)) == math.prod(demand.shape):
                        yield order + 0.5, guess.reshaped(spec, other)
            elif demand.has_wrong_rank:
                assert demand.rank is not None
                yield from _dearer(order, self._of_rank(spec, demand.rank - operand.dim(), demand))
        if demand.has_wrong_rank:
            return
        for axis, wanted in demand.lengths.items():
            if not -operand.dim() <= axis < operand.dim() or (got := operand.shape[axis]) == wanted:
                continue
            for spec in specs:
                if guess.shape_of(spec) == operand.shape and spec.name in unmixed:
                    yield from set_axes(guess, spec, [axis], wanted, settle=demand.is_fixed)
            yield from _dearer(0.1, toward(guess, specs, got, wanted, settle=demand.is_fixed))
            return

    def _of_kind(self, spec: TensorSpec, demand: Demand) -> Iterator[Move]:
        guess = self._guess
        if demand.kind == "float":
            floats = self._as_float(spec)
            if demand.shape is not None:
                yield 0, guess.reshaped(floats, guess.in_symbols(demand.shape))
            elif spec.shape in ((B,), (B, T)):  # What were ids gain an axis of features.
                yield 0, guess.reshaped(floats, FEATURES[len(spec.shape) + 1])
            yield 0.2, guess.with_specs(floats)
            return
        integers = as_integer(spec, self._subject.word(spec.name))
        if demand.shape is not None:
            yield 0, guess.reshaped(integers, guess.in_symbols(demand.shape))
        elif spec.shape in (FEATURES[2], FEATURES[3]):  # Ids have no axis of features.
            is_first = spec.name == next(iter(guess.specs)) and not self._subject.given_tensors
            yield 0.1 * (not is_first), guess.reshaped(integers, (B, T))
            yield 0.1 * is_first, guess.reshaped(integers, (B,))
        elif len(spec.shape) == 2:
            yield 0, guess.reshaped(integers, spec.shape[:1])
        yield 0.4, guess.with_specs(integers)
        yield 0.8, guess.with_specs(as_bool(spec))

    def _of_rank(self, spec: TensorSpec, more: int, demand: Demand | None = None) -> Iterator[Move]:
        """Give an input `more` axes, along with the inputs that look like it, and alone."""
        guess, rank = self._guess, len(spec.shape) + more
        if not more or spec.name in guess.annotated:
            return
        is_signal = demand.is_signal if demand else rank > 3
        layouts = (SIGNALS, FEATURES) if is_signal else (FEATURES, SIGNALS)
        shapes = [layout[rank] for layout in layouts if rank in layout]
        if "float" not in spec.dtype:
            shapes = [(B, T, T, T)[:rank], *shapes]
        for order, shape in enumerate(shapes):
            if demand and demand.side and shape in SIGNALS.values() and str(shape[-1]) not in guess.settled:
                guess = guess.resized(shape[-1], demand.side, settle=rank > 3)
            yield from _dearer(order * 0.8, self._reshaped_alike(guess, spec, shape))

    def _reshaped_alike(self, guess: Guess, spec: TensorSpec, shape: Shape) -> Iterator[Move]:
        together = guess
        for other in guess.tensors():
            is_alike = [*map(stem, other.shape)] == [*map(stem, spec.shape)] and other.dtype == spec.dtype
            if other.name == spec.name or (is_alike and other.name not in guess.annotated):
                together = together.reshaped(other, shape)
        yield 0, together
        yield 0.3, guess.reshaped(spec, shape)

    def _from_message(self, complaint: Complaint, blamed: list[TensorSpec]) -> Iterator[Move]:
        guess = self._guess
        if complaint.says(r"does not require grad"):
            yield 0, guess.with_specs(*(replace(s, grad=True) for s in guess.tensors() if "float" in s.dtype))
        if complaint.says(_ABOUT_VALUES) or re.search(r"\b(all|any|min|max)\(", complaint.source):
            yield from self._narrowed(blamed)
        if complaint.says("sorted"):  # Packing wants sorted lengths, which equal ones are.
            ranged = (spec for spec in guess.tensors() if spec.dtype == "int64" and spec.low == 1)
            yield -0.5, guess.with_specs(*(replace(spec, low=spec.high) for spec in ranged))
        for order, spec in enumerate(blamed):
            word = self._subject.word(spec.name)
            # Integers are all 0, which would slip past many a test of values. So they need a reason.
            if spec.name not in guess.annotated and (
                complaint.says(_ABOUT_DTYPES) or "float" not in spec.dtype
            ):
                cost = order * 0.3 + (0 if complaint.says(_ABOUT_DTYPES) else 4)
                kinds = [as_integer(spec, word), self._as_float(spec), as_bool(spec)]
                for rank, kind in enumerate(kinds):
                    if kind.dtype != spec.dtype:
                        yield (
                            cost + 0.1 * rank - 0.3 * complaint.says(f"be (a )?{kind.dtype[:4]}"),
                            guess.with_specs(kind),
                        )
            for rank in complaint.ranks:
                yield from _dearer(order * 0.3, self._of_rank(spec, rank - len(spec.shape)))
            if complaint.says(r"Dimension out of range|too many indices|tuple index out of range"):
                for more in (1, 2):
                    yield from _dearer(order * 0.3 + 0.4 * more, self._of_rank(spec, more))
            if complaint.unpacked and spec.shape and not complaint.ranks:
                for position in (-1, 0, 1)[: len(spec.shape) + 1]:
                    yield from set_axes(guess, spec, [position], complaint.unpacked)
        numbers = complaint.numbers[:6]
        lengths = {length for spec in blamed for length in guess.shape_of(spec)}
        is_an_index = complaint.says(r"index \d+ is out of")
        for got, wanted in itertools.permutations(numbers, 2):
            cost = 0.1 * len(numbers) + (0 if got in lengths else 0.8)
            yield from _dearer(cost, toward(guess, blamed, got, wanted + is_an_index))
            if got % wanted and (complaint.says("divisible|multiple|divide") or "%" in complaint.source):
                yield from _dearer(cost - 0.2, toward(guess, blamed, got, got + -got % wanted))

    def _fitting_together(self, step: TorchCall) -> Iterator[Move]:
        """Revisions for a view that does not fit its tensor, or operands that do not broadcast or join."""
        guess, operands = self._guess, [each for each in step.operands if not each.is_nested]
        if step.name in ("view", "reshape", "unflatten") and operands:
            sizes = step.args[-1] if isinstance(step.args[-1], tuple | list) else step.args[1:]
            wanted = math.prod(size for size in sizes if isinstance(size, int) and size > 0)
            specs, got = self._inputs_of(operands), operands[0].numel()
            if -1 in sizes and sizes[0] == -1 and operands[0].dim() > 1:
                got = math.prod(operands[0].shape[1:])
            yield from _dearer(-0.3, toward(guess, specs, got, wanted))
            return
        for mine, other in itertools.permutations(operands[:4], 2):
            specs = self._inputs_of([mine])
            for got, wanted in zip(reversed(mine.shape), reversed(other.shape), strict=False):
                if got != 1:
                    yield from _dearer(0.3 + (mine.dim() != other.dim()), toward(guess, specs, got, wanted))

    def _like_the_others(
        self, blamed: list[TensorSpec], at_hand: list[torch.Tensor], complaint: Complaint
    ) -> Iterator[Move]:
        """Masks, targets and the like have the shape of another tensor, or a part of it."""
        guess = self._guess
        seen = [*(tuple(each.shape) for each in at_hand), *complaint.shapes]
        seen += [tuple(each.shape) for each in self._subject.given_tensors]
        models = list(
            dict.fromkeys([*map(guess.in_symbols, seen), *(spec.shape for spec in guess.tensors())])
        )
        for order, spec in enumerate(blamed):
            has_own_layout = role_of(self._subject.word(spec.name)) in (Role.LENGTHS, Role.EDGES)
            if (
                has_own_layout
                or spec.name in guess.annotated
                or len(guess.specs) + len(self._subject.given_tensors) < 2
            ):
                continue
            for place, model in enumerate(shape for shape in models if shape != spec.shape):
                for rank, shape in enumerate(_variants(model)):
                    yield order - 0.8 + 0.3 * place + 0.15 * rank, guess.reshaped(spec, shape)

    def _other_forms(self, blamed: list[TensorSpec]) -> Iterator[Move]:
        guess = self._guess
        suspects = [spec.name for spec in blamed]
        for name in dict.fromkeys([*suspects, *guess.specs]):
            base = 0.3 * suspects.index(name) if name in suspects else 1.5
            spec = guess.specs[name]
            for order, form in enumerate(self._subject.forms(name)):
                if not set(sizes_in(form)) <= guess.sizes.keys():
                    continue
                cost = base + 0.25 * order
                if (
                    isinstance(form, TensorSpec)
                    and isinstance(spec, TensorSpec)
                    and replace(form, shape=spec.shape) == spec
                ):
                    yield from _dearer(cost, self._reshaped_alike(guess, spec, form.shape))
                else:
                    yield cost, guess.with_specs(form)

    def _narrowed(self, specs: list[TensorSpec]) -> Iterator[Move]:
        floats = [spec for spec in specs if "float" in spec.dtype]
        for order, (low, high) in enumerate(_NARROWER_RANGES):
            narrowed = [replace(spec, low=low, high=high) for spec in floats]
            for spec in narrowed:
                yield order, self._guess.with_specs(spec)
            if narrowed:
                yield order + 0.5, self._guess.with_specs(*narrowed)

    def _as_float(self, spec: TensorSpec) -> TensorSpec:
        return as_float(spec, self._subject.word(spec.name), self._subject.float_dtype)


def _variants(shape: Shape) -> list[Shape]:
    """A shape, and those of the masks and labels that go with it."""
    variants = [shape, shape[:-1], (*shape[:1], *shape[2:]), shape[:2], shape[:1], (*shape[:-1], 1)]
    variants += [(*shape[:1], 1, *shape[2:]), shape[-2:], shape[-1:]]
    return list(dict.fromkeys(variant for variant in variants if variant))


def _dearer(extra: float, moves: Iterable[Move]) -> Iterator[Move]:
    return ((cost + extra, guess) for cost, guess in moves)
