"""From a class, a factory or a function to a `Program`, inferring whatever nobody gave."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

from fxlint.capture.core.program import Construction, Program
from fxlint.capture.eager.construction import Allocations, watch_allocations
from fxlint.errors import TargetError
from fxlint.sandbox.effects import Refused, is_refusing, refusing_effects
from fxlint.source.frames import user_location
from fxlint.targets.building import build, from_helper
from fxlint.targets.constructors.search import ConstructorSearch
from fxlint.targets.discovery.index import Index
from fxlint.targets.discovery.precedents import Precedent, Precedents
from fxlint.targets.failure import HasEffects, NeedsArguments, NeedsInputs, describe
from fxlint.targets.inference.probe import rejection
from fxlint.targets.inputs import make_program
from fxlint.targets.recipes import parse_argument
from fxlint.targets.request import InitRequest, InputRequest
from fxlint.targets.signatures import Call, Parameters, constructor_parameters


@dataclass(frozen=True)
class Assembly:
    found: Any
    name: str
    module: ModuleType
    request: InputRequest
    init: InitRequest
    example: Call | None = None
    """The inputs, if the caller has some."""
    is_secondary: bool = False
    """Whether the file's `get_inputs()` and `get_init_inputs()` are probably meant for another class."""
    target: str = ""
    """For a command that asks for missing inputs."""
    at_import: Allocations | None = None

    def program(self) -> Program:
        try:
            return self._with_guesses({})
        except TargetError as failure:
            if not (inspect.isclass(self.found) and self._may_want_arguments(failure)):
                raise
            search = ConstructorSearch(self.found, self.module, self._given, self._precedents, self._attempt)
            program, values = search.run(failure)

        def with_other_guesses() -> Iterator[tuple[Program, str]]:
            for other, changes in search.variations(values):
                yield other, ", ".join(f"`{slot}={text}`" for slot, text in changes.items())

        return replace(program, with_other_guesses=with_other_guesses)

    @property
    def _given(self) -> dict[str, Any]:
        return self.init.for_parameters(constructor_parameters(self.found))

    def _may_want_arguments(self, failure: TargetError) -> bool:
        """A class that fails with the arguments that the user chose is not second-guessed."""
        is_described = "get_init_inputs" in vars(self.module) and not self.is_secondary
        is_chosen = bool(self._given.keys() - self.init.shared)
        if isinstance(failure, NeedsArguments) and not isinstance(failure, NeedsInputs):
            return True
        return not (is_described or is_chosen) and failure.__cause__ is not None

    def _precedents(self) -> Sequence[Precedent]:
        if self.init.precedents is not None:
            return self.init.precedents
        file = getattr(inspect.getmodule(self.found), "__file__", None)
        return Precedents(Index()).of(Path(file), self.found.__name__) if file else ()

    def _attempt(self, guesses: Mapping[str, str]) -> Program:
        with _harmless(self.name):
            program = self._with_guesses(guesses)
            # Inference has run the model already, unless it had nothing to infer.
            call = Call(program.args, program.kwargs)
            error = None if program.inferred else rejection(program.function, call, eval=self.request.eval)
        if error is not None:
            message = f"the model raised {describe(error)} on its example inputs"
            raise NeedsInputs(message, user_location(error)) from error
        return program

    def _with_guesses(self, guesses: Mapping[str, str]) -> Program:
        init = {slot: parse_argument(text) for slot, text in guesses.items()} | self._given
        with watch_allocations(self.at_import) as allocations:
            function, example, assumed, call = build(
                self.found, self.name, self.module, init, self.request, is_secondary=self.is_secondary
            )
        unwritten = allocations.unwritten(function)
        made = Construction(self.module, self.name, self.found)
        if call is not None:
            made = replace(made, args=call.args, kwargs=call.kwargs, returns_inputs=example is not None)
        request, source = self.request.for_parameters(Parameters(function).named), f"`{self.name}`"
        if self.example is not None:
            source, example = "the example", self.example
        elif example is None:
            source, example = "get_inputs()", self._from_get_inputs(function, request)
        # With other flags in play, advice adds to the user's command instead of spelling out a new one.
        target = "" if self._given or request.specs else self.target
        program = make_program(function, example, request, source=source, target=target)
        inferred = tuple(f"{slot}={text}" for slot, text in guesses.items())
        return replace(
            program, unwritten=unwritten, assumed=assumed, construction=made, inferred_init=inferred
        )

    def _from_get_inputs(self, function: Callable[..., Any], request: InputRequest) -> Call:
        parameters, described = Parameters(function), {spec.name for spec in request.specs}
        if parameters.named and described >= parameters.named.keys() and not parameters.takes_more_args:
            return Call()  # Nothing is left for get_inputs() to give, and it may be slow or broken.
        needed = not (self.is_secondary or (described and described >= set(parameters.required)))
        example = from_helper(self.module, "get_inputs", parameters, needed=needed)
        is_doubtful = self.is_secondary and (example.args or example.kwargs)
        return Call() if is_doubtful and rejection(function, example, eval=request.eval) else example


def names_taken(program: Program, request: InputRequest, init: InitRequest) -> frozenset[str]:
    """The names of the specs and constructor arguments that went into a program."""
    found = program.construction and program.construction.found
    specs = request.for_parameters(Parameters(program.function).named).specs
    return frozenset([*(spec.name for spec in specs), *init.for_parameters(constructor_parameters(found))])


@contextmanager
def _harmless(name: str) -> Iterator[None]:
    """Invented arguments must change nothing outside the process."""
    if is_refusing():
        yield
        return
    try:
        with refusing_effects():
            yield
    except Refused as effect:
        message = f"`{name}` {effect}, so fxlint does not try it with arguments of its own"
        raise HasEffects(
            f"{message}\nhelp: give them with --init, or pass an instance", user_location(effect)
        ) from None
