"""Runs one of the two programs on one input: as written, or as its reference. Nothing stays changed."""

from __future__ import annotations

import copy
import sys
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from fxlint.capture.core.assumption import enforcing
from fxlint.capture.core.compiling import without_compiling
from fxlint.capture.core.program import Program
from fxlint.capture.core.sites import SiteFinder
from fxlint.config import Options
from fxlint.equivalence.noise import Noise, is_whole
from fxlint.equivalence.outputs import dense, leaves_of
from fxlint.equivalence.shadow_execution import Line, PythonValues, ShadowExecution, Trace
from fxlint.equivalence.shadow_memory import has_shadow, widened
from fxlint.sandbox.isolation import sandboxed
from fxlint.sandbox.passes import autocasting, gradients_of
from fxlint.sandbox.structure import owned_tensors, tensors_in
from fxlint.sandbox.undo import Undo
from fxlint.torch_compat.dispatch import plain_torch, version_of
from fxlint.witness.trial import with_inputs

EXAMPLE = "on the example"

Nudge = tuple[int, float]
"""A seed and a relative size, for a change to the inputs that only float64 can hold."""


@dataclass(frozen=True)
class Case:
    """One input for both programs."""

    program: Program
    """The first program, with that input."""
    when: str = EXAMPLE
    seed: int = 0
    """The seed of the programs' own random numbers."""
    weights: Mapping[str, Tensor] = field(default_factory=dict)
    """Other values for some of the shared weights."""
    loose: Collection[str] = ()
    """The inputs that a nudge moves even where they are 0 or whole."""


@dataclass
class Run:
    outputs: dict[str, Tensor] = field(default_factory=dict)
    dtypes: dict[str, torch.dtype] = field(default_factory=dict)
    """What each output really has, though a reference's are wide."""
    gradients: dict[str, Tensor] = field(default_factory=dict)
    state: dict[str, Tensor] = field(default_factory=dict)
    """The shared running statistics, afterwards."""
    written: dict[str, Tensor] = field(default_factory=dict)
    """The inputs that it wrote to."""
    trace: Trace = field(default_factory=Trace)
    error: Exception | None = None
    backward_error: Exception | None = None


class OutOfRange(Exception):
    """An input that we made leaves a range that the program gives to `fxlint.assume`."""


def named_inputs(program: Program) -> dict[str, Tensor]:
    """Each input tensor once, under the first path that reaches it."""
    found: dict[int, tuple[str, Tensor]] = {}
    for path, tensor in program.inputs.items():
        found.setdefault(id(tensor), (path, tensor))
    return dict(found.values())


def as_leaves(program: Program) -> dict[str, Tensor]:
    """The inputs without their history, which could not be copied."""
    return {
        path: each.detach().requires_grad_(each.requires_grad) for path, each in named_inputs(program).items()
    }


@dataclass
class Side:
    """One of the two programs."""

    name: str
    function: Callable[..., Any]
    weights: dict[str, Tensor] = field(default_factory=dict)
    """The parameters and running statistics that both have, under the first program's names."""
    originals: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """Each of its own constants that `dtype` has narrowed, with what it was."""
    keywords: Mapping[str, str] = field(default_factory=dict)
    """Its names for the first program's keyword arguments."""
    order: tuple[str, ...] = ()
    """The paths of its outputs in the first program's order, which a dict need not keep."""
    options: Options = field(default_factory=Options)
    _outside: dict[int, Tensor] = field(default_factory=dict)
    _generators: dict[int, torch.Generator] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # By path, since a program may assign a new tensor instead of writing to the old one.
        paths = {id(tensor): path for path, tensor in owned_tensors(self.function).items()}
        self._statistics = {
            name: paths[id(each)] for name, each in self.weights.items() if not isinstance(each, nn.Parameter)
        }

    def as_written(self, case: Case, *, gradients: bool = False) -> Run:
        """Run the program under no mode. Writes that the reference runs have seen are undone."""
        with self._isolated(case) as undo:
            for tensor in self._outside.values():
                undo.before_write(tensor)
            return self._run(case, self._copies(case), gradients, nullcontext, Tensor.detach)

    def reference(
        self,
        case: Case,
        *,
        gradients: bool = False,
        nudges: Collection[Nudge] = (),
        noise: Noise | None = None,
        rounding: Collection[Line] | None = (),
    ) -> Run:
        inputs = self._copies(case)
        devices = {each.device.type for each in (*inputs.values(), *owned_tensors(self.function).values())}
        # Only the CPU's fused attention takes float64.
        attention = nullcontext() if devices <= {"cpu"} else sdpa_kernel(SDPBackend.MATH)
        with (
            self._isolated(case) as undo,
            without_compiling(),
            attention,
            ExitStack() as after,
        ):

            def before_write(tensor: Tensor) -> None:
                undo.before_write(tensor)
                if id(tensor) not in own:
                    self._outside.setdefault(tensor.untyped_storage().data_ptr(), tensor)

            def before_draw(generator: torch.Generator) -> None:
                self._generators.setdefault(id(generator), generator)
                after.callback(generator.set_state, generator.get_state())

            own = {id(each) for each in inputs.values()}
            sites = SiteFinder({}, sys._getframe())
            execution = ShadowExecution(sites, before_write, before_draw, noise=noise, rounding=rounding)
            with torch.no_grad():
                for name, tensor in (*inputs.items(), *self.weights.items()):
                    if has_shadow(tensor):
                        wide = _nudged(name, widened(tensor), nudges, is_loose=name in case.loose)
                        execution.memory.write(tensor, wide, keep=True)
                for tensor, original in self.originals:
                    execution.hold_table(tensor, original)

            @contextmanager
            def lifted() -> Iterator[None]:
                with execution, PythonValues(execution):
                    yield

            run = self._run(case, inputs, gradients, lifted, execution.values_of)
        return replace(run, trace=execution.trace)

    def _copies(self, case: Case) -> dict[str, Tensor]:
        with torch.inference_mode(False):
            return {
                path: tensor.detach().clone().requires_grad_(tensor.requires_grad)
                for path, tensor in named_inputs(case.program).items()
            }

    @contextmanager
    def _isolated(self, case: Case) -> Iterator[Undo]:
        with sandboxed(self.function, eval=self.options.eval) as sandbox:
            undo = sandbox.undo
            torch.default_generator.manual_seed(case.seed)
            for generator in self._generators.values():
                sandbox.cleanup.callback(generator.set_state, generator.get_state())
            for name, values in case.weights.items():
                undo.before_write(self.weights[name])
                self.weights[name].detach().copy_(values.view(self.weights[name].shape))
            yield undo

    def _run(
        self,
        case: Case,
        inputs: Mapping[str, Tensor],
        gradients: bool,
        watching: Callable[[], AbstractContextManager[Any]],
        values_of: Callable[[Tensor], Tensor],
    ) -> Run:
        def read(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
            with plain_torch(), torch.no_grad():
                return {name: dense(values_of(tensor)).clone() for name, tensor in tensors.items()}

        with watching():  # The program may write to its argument, which autograd forbids on a leaf.
            given = {path: each.clone() if each.requires_grad else each for path, each in inputs.items()}
        program, versions = with_inputs(case.program, given), list(map(version_of, given.values()))
        args = list(map(_unshared, program.args))
        kwargs = {self.keywords.get(name, name): _unshared(value) for name, value in program.kwargs.items()}
        assuming = nullcontext() if case.when == EXAMPLE else enforcing(OutOfRange)
        try:
            with autocasting(self.options, args, kwargs), assuming, watching():
                result = self.function(*args, **kwargs)
        except Exception as error:  # The caller decides what a failure means on this input.
            return Run(error=error)
        written = {
            path: each
            for (path, each), old in zip(given.items(), versions, strict=True)
            if version_of(each) != old
        }
        outputs = dict(leaves_of(result))
        # A function that returns nothing gives its result by writing to its arguments.
        outputs = outputs or {f" in `{path}`": each for path, each in given.items() if written}
        now = owned_tensors(self.function) if self._statistics else {}
        state = {name: now[path] for name, path in self._statistics.items() if path in now}
        dtypes = {path: each.dtype for path, each in outputs.items()}
        run = Run(read(outputs), dtypes, state=read(state), written=read(written))
        leaves = {name: each for name, each in (*inputs.items(), *self.weights.items()) if each.requires_grad}
        if gradients and leaves:
            try:
                run.gradients = read(_gradients(self._in_order(outputs), leaves, watching))
            except Exception as error:
                run.backward_error = error
        return run

    def _in_order(self, outputs: Mapping[str, Tensor]) -> list[Tensor]:
        return [outputs[path] for path in (self.order if outputs.keys() == set(self.order) else outputs)]


def _unshared(value: Any) -> Any:
    """A copy of an argument that holds no tensor yet, such as an empty cache, which a run may fill."""
    if callable(value) or any(tensors_in(value)):
        return value
    try:
        return copy.deepcopy(value)
    except (TypeError, RuntimeError):  # Such as a file or a lock.
        return value


def _gradients(
    outputs: list[Tensor],
    leaves: Mapping[str, Tensor],
    watching: Callable[[], AbstractContextManager[Any]],
) -> dict[str, Tensor]:
    """The gradients of a random mix of the outputs: a plain sum has none through a softmax or a norm."""
    mixed = [(each, _incoming(each, position)) for position, each in enumerate(outputs) if each.requires_grad]
    found: Any = [None] * len(leaves)
    if mixed:
        with watching():
            found = gradients_of(
                [each for each, _ in mixed], list(leaves.values()), [each for _, each in mixed]
            )
    return {
        name: torch.zeros_like(leaf) if gradient is None else gradient
        for (name, leaf), gradient in zip(leaves.items(), found, strict=True)
    }


def _incoming(output: Tensor, position: int) -> Tensor:
    """Whole numbers, which every dtype holds exactly."""
    generator = torch.Generator().manual_seed(position)
    if not output.dim():
        return torch.full_like(output, 1 + position % 4)
    parts = torch.randint(-4, 5, (2, *output.shape), generator=generator, device="cpu")
    parts = torch.where(parts == 0, 1, parts).double()
    return (torch.complex(*parts) if output.is_complex() else parts[0]).to(output)


def _nudged(name: str, wide: Tensor, nudges: Collection[Nudge], *, is_loose: bool) -> Tensor:
    if not nudges or (is_whole(wide) and not is_loose):
        return wide
    for seed, size in nudges:
        generator = torch.Generator().manual_seed(zlib.crc32(f"{name} {seed}".encode()))
        draws = torch.rand(wide.shape, dtype=torch.float64, device="cpu", generator=generator)
        step = size * draws.to(wide.device)
        # Towards 0, which keeps most values in range.
        wide = torch.where((wide == 0) & is_loose, step, wide * (1 - step))
    return wide
