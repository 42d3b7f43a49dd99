"""Recording one path through a program, forward and backward."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import fx

from fxlint.capture.core.budget import OutOfBudget
from fxlint.capture.core.compiling import without_compiling
from fxlint.capture.core.graph import (
    FIRST_STEP,
    Iteration,
    Recording,
    Source,
    info_of,
    state_kind,
)
from fxlint.capture.core.observations import Observations, has_non_finite
from fxlint.capture.core.observers import keeping_observers_whole
from fxlint.capture.core.program import Program
from fxlint.capture.core.python_calls import PythonCalls, symbolic_builtins
from fxlint.capture.core.recorder import HasModel, Recorder
from fxlint.capture.core.side_channels import noticing_side_channels
from fxlint.capture.core.sites import SiteFinder
from fxlint.capture.core.whole_ops import keeping_ops_whole
from fxlint.capture.eager.arguments import Arguments, Gradients
from fxlint.capture.eager.backward import (
    have_no_derivative,
    is_after_own_backward,
    note_failure,
    record_backward,
    trains_anything,
)
from fxlint.capture.eager.draws import following_draws
from fxlint.capture.eager.replay import Replay
from fxlint.capture.eager.side_results import (
    own_gradients,
    returned_numbers,
    returns_non_finite_number,
    written_inputs,
)
from fxlint.capture.eager.steps import Transition
from fxlint.config import Options
from fxlint.finding import Unchecked
from fxlint.sandbox.environment import gaps_in_building
from fxlint.sandbox.gpu import usage
from fxlint.sandbox.isolation import sandboxed, without_collecting
from fxlint.sandbox.passes import autocasting
from fxlint.sandbox.state import State
from fxlint.sandbox.structure import modules_of, tensors_in
from fxlint.sandbox.weightless import costs
from fxlint.sandbox.weightless.mode import Sparing, still_sparing
from fxlint.source.sites import Site, failure_on_example, raised_at
from fxlint.torch_compat.dispatch import storage_id, without_modes

_MAX_RETRIES_FOR_ESCAPES = 3
_MAX_RETRIES_FOR_MADE_UP_BRANCHES = 4
_WEIGHTLESS = "only the shapes and a sample of large tensors"


@dataclass(frozen=True)
class _Method:
    """How closely to follow the program. Each step down works on more programs and proves less."""

    symbolic: bool = True
    gradients: Gradients = Gradients.OF_ALL
    shadowed: dict[int, dict[str, Any]] = field(default_factory=dict)
    """The globals of the modules in which `int`, `float` and `len` are replaced."""


class Tracer:
    """Records a program as often as needed, changing nothing."""

    def __init__(self, program: Program, options: Options, has_model: HasModel) -> None:
        self.program, self._options, self._has_model = program, options, has_model
        self.failed: Recording | None = None
        """How far the example got, if it raised under every method."""
        self.peaks: Mapping[Any, float] = {}
        self._method = _Method()
        self._limits = costs.RECORDING
        self._sparing = Sparing(self._limits)
        self._escaped_from: dict[int, dict[str, Any]] = {}
        self._modules = modules_of(program.function)
        self._has_optional_gradients = False

    def record_example(self) -> Recording:
        """The example's own path, by the most exact method that the program runs under."""
        recording = self._by_best_method()
        recording.unchecked += gaps_in_building()
        return recording

    @staticmethod
    def unfinished(recording: Recording, why: str) -> Recording:
        """The ops before an exception, as a path that was cut off there."""
        assert recording.error is not None
        cause = f"{type(recording.error).__name__}: {str(recording.error).partition(chr(10))[0]}"
        detail = f"everything from here on, {why} ({cause})"
        recording.unchecked.append(Unchecked.at(raised_at(recording.error.__traceback__), "op", detail))
        return replace(recording, error=None, is_cut_off=True, outputs=[], differentiable_outputs=[])

    def record_in_full(self, observations: Observations | None = None) -> Recording:
        """The example's path with every op run for real, whatever that costs."""
        method = _Method(symbolic=False, gradients=Gradients.AS_MARKED)
        return self._record(method, costs.UNLIMITED, self.program, (), FIRST_STEP, observations)

    def _methods(self) -> Iterator[_Method]:
        yield _Method()
        if self._has_optional_gradients:
            yield _Method(gradients=Gradients.IF_NONE_IS_MARKED)
        yield _Method(symbolic=False, gradients=Gradients.IF_NONE_IS_MARKED)
        yield _Method(symbolic=False, gradients=Gradients.AS_MARKED)

    def _by_best_method(self) -> Recording:
        for method in self._methods():
            self._method = method
            recording = self._unforced()
            if recording.error is None:
                break
        else:
            self.failed, error = recording, recording.error
            assert error is not None
            raise failure_on_example(error) from error
        if not method.symbolic:
            for name in self._options.dims:
                recording.unchecked.append(Unchecked("scalar", f"the size {name} is fixed to the example's"))
            return recording
        for _ in range(_MAX_RETRIES_FOR_ESCAPES):
            if self._escaped_from.keys() <= method.shadowed.keys():
                break
            self._method = replace(method, shadowed=method.shadowed | self._escaped_from)
            closer = self._unforced()
            if closer.error is not None:
                self._method = method
                break
            recording, method = closer, self._method
        return recording

    def _unforced(self) -> Recording:
        recording = self.record()
        if self._is_worth_real_values(recording):
            self._limits = costs.THOROUGH
            recording = self.record()
        failed = recording
        for _ in range(_MAX_RETRIES_FOR_MADE_UP_BRANCHES):
            # The real example passes, so a made-up value may have led to the side that raises.
            if recording.error is None or len(recording.branches) <= recording.forced:
                break
            *earlier, last = recording.branches
            if not info_of(last.node).is_made_up:
                break
            recording = self.record([*(each.outcome for each in earlier), not last.outcome])
        recording.forced = 0
        return recording if recording.error is None else failed

    def _is_worth_real_values(self, recording: Recording) -> bool:
        """Whether the program looked at a value that was skipped, and that it is cheap enough to compute."""
        spent, most = self._sparing, costs.THOROUGH
        if self._limits is most or not spent.has_skipped or recording.is_cut_off:
            return False
        has_looked = spent.was_read or any(info_of(each.node).is_made_up for each in recording.escapes)
        return recording.error is not None or (has_looked and spent.allowance.would_fit(most))

    def record(
        self, forced: Sequence[bool] = (), program: Program | None = None, step: Iteration = FIRST_STEP
    ) -> Recording:
        """The path on which the first branches have these outcomes. What the program raises is kept."""
        return self._record(self._method, self._limits, program or self.program, forced, step)

    def _record(
        self,
        method: _Method,
        limits: costs.Limits,
        program: Program,
        forced: Sequence[bool],
        step: Iteration,
        observations: Observations | None = None,
    ) -> Recording:
        self._sparing = sparing = Sparing(limits)
        if limits is not costs.UNLIMITED and not isinstance(still_sparing(), Sparing):
            # The model is the caller's own, and lives on.
            sparing.keep_constants_real(each for _, each in tensors_in([program.args, program.kwargs]))
        arguments = [program.args, program.kwargs]
        with (
            without_collecting(),
            sandboxed(
                program.function, arguments, eval=self._options.eval, as_gpu=True, sparing=sparing
            ) as sandbox,
        ):
            cleanup = sandbox.cleanup
            for context in (
                keeping_ops_whole(),
                keeping_observers_whole(),
                without_compiling(),
                noticing_side_channels(),
                symbolic_builtins(method.shadowed.values()),
            ):
                cleanup.enter_context(context)
            initial = State(program.function) if self._options.eval else sandbox.state
            sites = SiteFinder({id(module): path for path, module in self._modules.items()}, sys._getframe())
            # The earlier calls only bring the state to where this one starts.
            for current, outcomes in (*step.history, (step, forced)):
                before = initial
                if current is not FIRST_STEP:
                    before = State(program.function)
                    cleanup.callback(before.restore)
                identify = partial(_identify, program, _names_of(before))
                recorder = Recorder(
                    self._has_model, sites, identify, cleanup, forced=outcomes, symbolic=method.symbolic
                )
                if observations is not None:
                    recorder.memory.on_value = observations.note
                transition = Transition(program.function, current, initial, before, recorder)
                call = _Call(recorder, program, method, self._options, before)
                recording = _kept_if_it_fails(recorder, partial(call.run, transition, current is step))
                self._has_optional_gradients |= bool(call.arguments.optional)
                if any(info_of(node).is_made_up for node, _ in recorder.memory.sources() if _is_given(node)):
                    recording.assumptions.append(_WEIGHTLESS)
                cleanup.callback(recorder.memory.release)
                if recording.error is not None or recording.is_cut_off:
                    break
            self._escaped_from = recorder.decisions.escaped_from
            recording.assumptions += usage.used() or ()
        recording.step, recording.cost, recording.peaks = step, sparing.allowance, self.peaks
        recording.is_real = not sparing.has_skipped and _WEIGHTLESS not in recording.assumptions
        gradients = [node for node in (recording.gradients | recording.optional_gradients).values() if node]
        others = [*recording.written.values(), *(each.node for each in recording.side_results)]
        recording.graph.output((recording.outputs, gradients, others))
        return recording


def _kept_if_it_fails(recorder: Recorder, run: Callable[[], None]) -> Recording:
    recording = recorder.recording
    recorder.decisions.loops.is_limited = True
    try:
        run()
    except OutOfBudget as stop:
        recording.unchecked.append(stop.gap)
        recording.is_cut_off = True
    except Exception as error:  # The caller decides what a failure means on this path.
        recording.error = error
    return recording


class _Call:
    """One call of the program under a recorder."""

    def __init__(
        self, recorder: Recorder, program: Program, method: _Method, options: Options, state: State
    ) -> None:
        self._recorder, self._program, self._options, self._state = recorder, program, options, state
        self.arguments = Arguments(
            recorder,
            program,
            named_sizes=set(options.dims) if method.symbolic else set(),
            gradients=method.gradients,
            is_any_marked=any(each.requires_grad for each in program.tensors),
        )

    def run(self, transition: Transition, is_last: bool) -> None:
        recorder, recording = self._recorder, self._recorder.recording
        args, kwargs = self.arguments.prepared()
        function: Any = self._program.function
        if isinstance(function, fx.GraphModule) and not kwargs:
            function = Replay(function, recorder.sites).run
        transition.start()
        with (
            autocasting(self._options, args, kwargs),
            following_draws(recorder, self._state),
            recorder.running(),
            PythonCalls(recorder),
        ):
            result = function(*args, **kwargs)
        outputs = [tensor for _, tensor in tensors_in(result)]
        recording.outputs = [recorder.node_of(tensor) for tensor in outputs]
        after = transition.finish()
        leaves = self._leaves()
        others = [*written_inputs(recorder, self.arguments.given), *own_gradients(recorder, leaves)]
        recording.side_results = [*returned_numbers(recorder, result), *(each for each, _ in others)]
        # Such as `self.aux_loss = ...`.
        losses = [
            each for path, each in after.tensors.items() if path in recording.assigned and not each.dim()
        ]
        gradients = self._backward([each for each in (*outputs, *losses) if each.requires_grad], leaves)
        after = transition.finish_backward(after)
        if not is_last:
            transition.hand_over(after)
            return
        state = [each for node, each in recorder.memory.sources() if node in recording.updates]
        state += [each for path, each in after.tensors.items() if path in recording.assigned]
        results = recorder.symbols.plain([*outputs, *gradients, *state, *(each for _, each in others)])
        recording.has_non_finite_result = any(map(has_non_finite, results)) or returns_non_finite_number(
            result
        )

    def _leaves(self) -> dict[fx.Node, torch.Tensor]:
        leaves = dict(self.arguments.leaves)
        for node, tensor in self._recorder.memory.sources():
            if tensor.requires_grad:
                leaves.setdefault(node, tensor)
        return leaves

    def _backward(
        self, outputs: list[torch.Tensor], leaves: dict[fx.Node, torch.Tensor]
    ) -> list[torch.Tensor]:
        """Returns the gradients that the program itself asks for."""
        recorder, recording, optional = self._recorder, self._recorder.recording, self.arguments.optional
        besides = {id(leaves[node]) for node in optional}
        self.arguments.note_outputs(outputs)
        recording.differentiable_outputs = [
            recorder.node_of(each) for each in outputs if not besides or trains_anything(each, besides)
        ]
        recording.gradients = {node: None for node in leaves if node not in optional}
        if not (outputs and leaves):
            return []
        if not any(map(_is_marked, leaves)) and have_no_derivative(outputs, leaves.values()):
            recording.gradients, recording.differentiable_outputs = {}, []
            return []  # Nothing asks for a gradient, and nothing could get one.
        try:
            with following_draws(recorder, self._state):
                gradients = record_backward(recorder, outputs, leaves)
        except Exception as error:
            if is_after_own_backward(recording, error):
                recording.gradients, recording.differentiable_outputs = {}, []
                return []
            if (recorder.symbols.in_use or optional) and not recording.forced:
                raise  # Perhaps the method's fault, so the next one gets its turn.
            recording.gradients = {}
            note_failure(recorder, error, outputs, list(leaves.values()))
            return []
        for node, gradient in gradients.items():
            found = recording.optional_gradients if node in optional else recording.gradients
            found[node] = None if gradient is None else recorder.node_of(gradient)
        return [each for node, each in gradients.items() if each is not None and _is_marked(node)]


def _names_of(state: State) -> dict[int, tuple[str, torch.Tensor]]:
    """By the id of each tensor, and by that of its memory: `weight.data` is a new tensor on the weight's."""
    tensors = list(state.tensors.items())[::-1]
    by_memory = {storage_id(tensor): (path, tensor) for path, tensor in tensors}
    return by_memory | {id(tensor): (path, tensor) for path, tensor in tensors}


def _identify(program: Program, names: dict[int, tuple[str, torch.Tensor]], tensor: torch.Tensor) -> Source:
    name, owner = names.get(id(tensor)) or names.get(storage_id(tensor)) or ("a tensor", tensor)
    allocated_at = program.unwritten.get(storage_id(tensor))
    with without_modes():
        example = tensor.detach()
    return Source(
        state_kind(owner), name, example, None, None if allocated_at is None else Site(allocated_at)
    )


def _is_given(node: fx.Node) -> bool:
    source = info_of(node).source
    return source is not None and source.kind != "literal"


def _is_marked(node: fx.Node) -> bool:
    source = info_of(node).source
    return source is not None and not source.gradient_is_assumed
