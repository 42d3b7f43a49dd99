"""Running the unmodified program on other inputs and weights, and leaving it as it was."""

from __future__ import annotations

import copy
import traceback
from collections.abc import ItemsView, Iterator, Mapping, Sequence, ValuesView
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Any

import torch

from fxlint.capture.core.assumption import enforcing
from fxlint.capture.core.graph import Recording, info_of
from fxlint.capture.core.observations import widened
from fxlint.capture.core.program import Program
from fxlint.capture.eager.arguments import may_carry_gradient
from fxlint.config import Options
from fxlint.sandbox.isolation import sandboxed, seed_generators
from fxlint.sandbox.passes import autocasting, gradients_of
from fxlint.sandbox.state import State
from fxlint.sandbox.structure import owned_tensors, tensors_in
from fxlint.torch_compat.dispatch import restore_version, storage_id, version_of
from fxlint.torch_compat.patches import replaced

Tensors = Mapping[str, torch.Tensor]


class BrokenAssumption(BaseException):
    """The input leaves a range given to `fxlint.assume`. The program must not be able to catch this."""


@dataclass
class Outcome:
    outputs: dict[str, torch.Tensor] = field(default_factory=dict)
    gradients: dict[str, torch.Tensor | None] = field(default_factory=dict)
    error: Exception | None = None
    leaves: dict[str, torch.Tensor] = field(default_factory=dict)

    @property
    def damage(self) -> tuple[int, ...]:
        """Whether it raised, and how many elements of the outputs and of the gradients are not finite."""
        groups = (self.outputs.values(), self.gradients.values())
        return self.error is not None, *(sum(map(count_non_finite, group)) for group in groups)

    def differs_from(self, other: Outcome, *, in_integers: bool = False) -> bool:
        if self.damage != other.damage or self.outputs.keys() != other.outputs.keys():
            return True
        pairs = ((dense(each), dense(other.outputs[name])) for name, each in self.outputs.items())
        compared = (pair for pair in pairs if not (in_integers and pair[0].is_floating_point()))
        return not all(a.shape == b.shape and bool(((a == b) | (a != a)).all()) for a, b in compared)


def dense(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_nested:
        return tensor.detach().contiguous().values()
    return widened(tensor.detach() if tensor.layout is torch.strided else tensor.detach().to_dense())


def count_non_finite(tensor: torch.Tensor | None) -> int:
    if tensor is None or not (tensor.is_floating_point() or tensor.is_complex()):
        return 0
    values = dense(tensor)
    return 0 if values.sum().isfinite() else int((~values.isfinite()).sum())


def with_inputs(program: Program, inputs: Tensors) -> Program:
    """The same call with other tensors, in copies of whatever held the originals."""
    replacements = {id(tensor): inputs[name] for name, tensor in program.inputs.items() if name in inputs}

    def substituted(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return replacements.get(id(value), value)
        if isinstance(value, MappingProxyType):  # Neither this nor a view of a dict has a copy.
            return MappingProxyType(substituted(dict(value)))
        value = list(value) if isinstance(value, ValuesView | ItemsView) else value
        return copy.deepcopy(value, dict(replacements)) if next(tensors_in(value), None) else value

    kwargs = {name: substituted(value) for name, value in program.kwargs.items()}
    return replace(program, args=tuple(map(substituted, program.args)), kwargs=kwargs)


class Runner:
    """Runs a program in the sandbox with some of its inputs and weights replaced."""

    def __init__(self, program: Program, options: Options, recordings: Sequence[Recording]) -> None:
        """`recordings` say which tensors the program writes to."""
        self.program, self._options = program, options
        self.seed = 0
        self.runs = 0
        self.owned = owned_tensors(program.function)
        self.inputs = program.inputs
        self.weights = {
            name: each for name, each in self.owned.items() if each.requires_grad and each.is_leaf
        }
        written = [info_of(node).source for each in recordings for node in each.updates]
        state = [source.example for source in written if source and source.example is not None]
        state += [each for each in self.owned.values() if not isinstance(each, torch.nn.Parameter)]
        self._state = [(each, each.detach().clone(), version_of(each)) for each in state if each.is_leaf]
        self._memory = [(each, each.data) for each in self.owned.values() if each.layout is torch.strided]
        self._snapshot = State(program.function)
        self._has_backward = not any(each.backward_error for each in recordings[:1])
        """False if the example's own backward pass raises, which then says nothing of other inputs."""
        is_marked = bool(self.weights) or any(each.requires_grad for each in self.inputs.values())
        optional = (info_of(node).source for each in recordings[:1] for node in each.optional_gradients)
        targets = {source.name for source in optional if source}
        self.differentiated = [
            name
            for name, each in self.inputs.items()
            if (each.requires_grad if is_marked else may_carry_gradient(each) and name not in targets)
        ]
        """The inputs that carry gradient."""

    def run(
        self,
        changed: Tensors,
        watcher: AbstractContextManager[Any] | None = None,
        *,
        by: Sequence[str] | None = None,
        is_seed_random: bool = False,
    ) -> Outcome:
        """Both passes. With `by`, only the forward pass, which stays differentiable by those tensors."""
        outcome, inputs = Outcome(), {}
        self.runs += 1
        for name, example in self.inputs.items():
            inputs[name] = changed.get(name, example).detach().clone()
            if name in (self.differentiated if by is None else by):
                # The program may write to its argument, which autograd forbids on a leaf.
                outcome.leaves[name] = inputs[name].requires_grad_()
                inputs[name] = inputs[name].clone()
        outcome.leaves |= self.weights
        call = with_inputs(self.program, inputs)
        with (
            self._sandboxed(),
            self.holding(changed if by is None else {}),
            enforcing(BrokenAssumption),
            watcher or nullcontext(),
        ):
            try:
                with autocasting(self._options, call.args, call.kwargs):
                    outcome.outputs = dict(tensors_in(call.function(*call.args, **call.kwargs)))
                roots = [each for each in outcome.outputs.values() if each.requires_grad]
                if by is None and roots and outcome.leaves and self._has_backward:
                    seeds = [(torch.rand_like if is_seed_random else torch.ones_like)(each) for each in roots]
                    found = gradients_of(roots, list(outcome.leaves.values()), seeds)
                    outcome.gradients = dict(zip(outcome.leaves, found, strict=True))
            except Exception as error:  # It may be the very failure that is sought.
                traceback.clear_frames(error.__traceback__)
                outcome.error = error
        return outcome

    def with_seed(self, seed: int) -> Runner:
        """The same program with other random draws."""
        other = copy.copy(self)
        other.seed = seed
        return other

    def holding(self, changed: Tensors) -> AbstractContextManager[None]:
        """Give the model those of these tensors that are its own, for a while."""
        names = changed.keys() & self.owned.keys() - self.inputs.keys()
        return replaced(*((self.owned[name], "data", changed[name].detach().clone()) for name in names))

    @contextmanager
    def lent(self) -> Iterator[None]:
        """A block in which other code may change the model's weights and their gradients."""
        no_gradients = ((weight, "grad", None) for weight in self.weights.values())
        with (
            self._sandboxed(),
            self.holding(self.weights),
            replaced(*no_gradients),
            replaced((self, "_snapshot", State(self.program.function))),
        ):
            yield

    @contextmanager
    def _sandboxed(self) -> Iterator[None]:
        with sandboxed(
            self.program.function, eval=self._options.eval, mute=True, state=self._snapshot
        ) as sandbox:
            if self.seed:
                seed_generators(self.seed)
            sandbox.cleanup.callback(self._restore_contents)
            yield

    def _restore_contents(self) -> None:
        """No mode watches a run for writes, so the tensors that it may write to are compared with copies."""
        for tensor, memory in self._memory:
            if (storage_id(tensor), tensor.shape) != (storage_id(memory), memory.shape):
                tensor.data = memory
        for tensor, contents, version in self._state:
            if tensor.layout is torch.strided and not torch.equal(tensor, contents):
                tensor.data.copy_(contents)
                restore_version(tensor, version)
