"""The example's path at sizes that nobody asked for: a last, short batch, and a larger graph or sequence."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from fxlint.analysis import match
from fxlint.analysis.engine.fixpoint import analyse
from fxlint.analysis.ir import Alarm, Value
from fxlint.analysis.priors.hints import find_hints
from fxlint.analysis.relations.wrapping import first_sizes
from fxlint.analysis.result import Analysis
from fxlint.capture.core.program import Declaration, Program
from fxlint.capture.eager.tracer import Tracer
from fxlint.config import Options
from fxlint.domain.hazards import Hazard
from fxlint.domain.sizes import size_symbol
from fxlint.errors import TargetError
from fxlint.ops.table import has_model
from fxlint.ops.traits import Trait
from fxlint.torch_compat.dispatch import map_leaves


class _Trial(NamedTuple):
    most: int
    hazards: tuple[Hazard, ...]
    is_real: bool
    """Whether data gets that large. A limit that takes more is worth a note at most."""


_POSITIONS = _Trial(32_768, (Hazard.INEXACT, Hazard.STALL), is_real=True)
_REAL_KEYS = _Trial(10_000_000, (Hazard.WRAP, Hazard.INEXACT), is_real=True)
_ANY_KEYS = _Trial(1 << 40, (Hazard.WRAP,), is_real=False)
_POWERS = _Trial(8_192, (Hazard.OVERFLOW, Hazard.ZERO_DIVISOR, Hazard.POLE), is_real=True)
_MOST_LENGTHS = 2
_FROM_SIZES = (Hazard.EMPTY, Hazard.ZERO_DIVISOR)


def at_larger_lengths(program: Program, example: Analysis, options: Options) -> Iterator[Analysis]:
    """The path with an input's length as a symbol, if ids or positions below it go where size matters."""
    trials: dict[int, list[_Trial]] = defaultdict(list)
    for lengths, kinds in [] if options.dims else _KINDS:
        for length in dict.fromkeys(lengths(example)):
            trials[length] += kinds
    for length in [each for each in trials if _axes_of(program, each)][:_MOST_LENGTHS]:
        size, resizable = _with_symbol_for(program, length)
        widest = replace(options, dims={size: (length, max(length, *(each.most for each in trials[length])))})
        try:
            recording = Tracer(resizable, widest, has_model).record_example()
        except TargetError:
            continue  # The program need not take other sizes, so this is neither a finding nor a gap.
        for trial in sorted(trials[length], key=lambda each: each.most):
            path = analyse(recording, replace(options, dims={size: (length, max(trial.most, length))}))
            path.alarms = [
                each for each in path.alarms if each.hazard in trial.hazards and _is_by_size(each, path)
            ]
            for alarm in path.alarms:
                alarm.on_unlikely_path |= not trial.is_real
            if path.alarms:  # What fails only at a larger size would just hide it.
                yield path
                break


def _axes_of(program: Program, length: int) -> dict[str, int]:
    shapes = {name: each.shape for name, each in program.inputs.items() if not each.is_nested}
    return {name: shape.index(length) for name, shape in shapes.items() if length in shape}


def _with_symbol_for(program: Program, length: int) -> tuple[str, Program]:
    """A name for the length, and the program with that name on each axis and argument that equals it."""
    axes, declared = _axes_of(program, length), dict(program.declared)
    table, axis = max(axes.items(), key=lambda item: program.inputs[item[0]].is_floating_point())
    symbol = size_symbol(size := f"{table}.size({axis})")
    for name, axis in axes.items():
        shape: list[Any] = list(program.inputs[name].shape)
        shape[axis] = symbol
        declared[name] = replace(declared.get(name, Declaration()), shape=tuple(shape))
    arguments = (*zip(program.positional_names, program.args, strict=True), *program.kwargs.items())
    numbers = (name for name, given in arguments if type(given) is int and given == length)
    declared |= dict.fromkeys(numbers, Declaration(None, symbol, symbol))
    return size, replace(program, declared=declared, example_sizes={**program.example_sizes, size: length})


def _is_by_size(alarm: Alarm, path: Analysis) -> bool:
    """Whether a limit is passed from some size on, or the operand at fault depends on the size alone."""
    if alarm.hazard not in _POWERS.hazards:
        return first_sizes(alarm, path.options.dims) is not None
    operands = alarm.value.inputs if alarm.hazard is Hazard.OVERFLOW else [alarm.operand or alarm.value]
    steps = match.producers(operands, lambda _: True, math.inf)
    kinds = {each.info.source.kind for each in steps if each.info.source and not each.fact.is_constant}
    return alarm.has_cause and kinds == {"size"} and any(map(_is_power, (alarm.value, *steps)))


def _is_power(value: Value) -> bool:
    return value.has(Trait.EXPONENTIAL) or (value.name == "pow" and isinstance(value.args[1], Value))


def _lengths_in_exponents(example: Analysis) -> Iterator[int]:
    """The lengths of the `arange`s that something is raised to, as in `gamma ** arange(T)`."""
    for value in example.values:
        if value.name == "arange" and isinstance(length := value.shape[0], int) and length > 2:
            steps = match.consumers(
                [value], lambda each: not each.origins and (each.is_copy or each.is_pointwise)
            )
            if any(_is_power(each) and not each.origins for each in steps):
                yield length


def _lengths_behind_keys(example: Analysis) -> list[int]:
    """The lengths of the axes that ids index, where those ids are also multiplied, shifted or narrowed."""

    def can_wrap(value: Value) -> bool:
        if value.is_cast:
            return (
                value.args[0].dtype.kind == "int"
                and value.dtype.kind == "int"
                and not value.dtype.holds(value.args[0].dtype)
            )
        is_product = value.name in ("mul", "fxlint::square") or "shift" in value.name
        return (
            is_product and all(each.fact.likely.whole for each in value.inputs) and value.fact.likely.max > 1
        )

    keys = [
        each for each in example.values if each.info.phase == "forward" and each.origins and can_wrap(each)
    ]
    steps = match.producers(keys, lambda each: each.fact.likely.whole and each.dtype.kind != "bool", math.inf)
    ids = [each for each in steps if each.info.source and each.info.source.kind == "input"]
    tables = find_hints(example.recording.graph).tables if ids else {}
    lengths = (table.length for each in ids for table in tables.get(each.node, ()))
    return list(dict.fromkeys(each for each in lengths if isinstance(each, int) and each > 2))


def _lengths_in_16_bits(example: Analysis) -> Iterator[int]:
    """The lengths of the `arange`s and the counted indices in a float that counts only so far."""
    for value in example.values:
        is_count = value.dtype.is_low_precision and value.has(Trait.SCATTER) and match.is_histogram(value)
        if is_count and value.info.phase == "forward" and (scatter := match.scatter_of(value)):
            yield from (each for each in scatter.index.shape[:1] if isinstance(each, int) and each > 2)
        if value.name == "arange" and isinstance(length := value.shape[0], int) and length > 2:
            steps = match.consumers([value], lambda each: each.is_copy, match.NEAR)
            if any(each.dtype.is_low_precision and length <= each.dtype.exact_integers for each in steps):
                yield length


_KINDS = (
    (_lengths_behind_keys, (_REAL_KEYS, _ANY_KEYS)),
    (_lengths_in_16_bits, (_POSITIONS,)),
    (_lengths_in_exponents, (_POWERS,)),
)


def at_other_batches(tracer: Tracer, example: Analysis, options: Options) -> Iterator[tuple[int, Analysis]]:
    """The example's path at the batch sizes that leave one row, of which a deviation is NaN."""
    program = tracer.program
    tensors = [
        each
        for each in (*program.args, *program.kwargs.values())
        if isinstance(each, torch.Tensor) and each.dim()
    ]
    size = len(tensors[0]) if tensors and not any(each.is_nested for each in tensors) else 0
    if size < 2 or options.dims or not any(_needs_two_rows(value, size) for value in example.values):
        return
    for rows in (size + 1, 1):

        def resized(value: Any, rows: int = rows) -> Any:
            if not (isinstance(value, torch.Tensor) and value.dim() and len(value) == size):
                return value
            return value.detach()[torch.arange(rows) % size].requires_grad_(value.requires_grad)

        args, kwargs = map_leaves(resized, (program.args, dict(program.kwargs)))
        recording = tracer.record(program=replace(program, args=args, kwargs=kwargs, declared={}))
        # A program need not take every batch size, so failing here is neither a finding nor a gap.
        if recording.error is None:
            path = analyse(recording, options)
            path.alarms = [each for each in path.alarms if each.hazard in _FROM_SIZES and each.is_certain]
            for alarm in path.alarms:  # It is certain at this size, which is only one that can occur.
                alarm.is_certain, alarm.by_range = False, True
            yield rows, path


def _needs_two_rows(value: Value, rows: int) -> bool:
    """Whether an op is a deviation, or divides by one less than the batch or the terms of a sum."""
    if value.name != "div" or value.first is None or type(value.args[1]) is not int:
        return value.info.phase == "forward" and value.has(Trait.DEVIATION)
    total = match.unviewed(value.first)
    terms = total.args[0].shape if total.has(Trait.TOTAL, Trait.CONTRACTION) else (rows,)
    return value.info.phase == "forward" and value.args[1] + 1 in (rows, *terms, math.prod(terms))
