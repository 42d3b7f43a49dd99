"""Recording one path through a program, forward and backward."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import fx, nn

from fxlint.capture.arguments import Arguments
from fxlint.capture.arguments import may_carry_gradient as may_carry_gradient
from fxlint.capture.budget import OutOfBudget
from fxlint.capture.environment import gaps_in_building
from fxlint.capture.gpu import usage
from fxlint.capture.gpu.stand_in import cpu_as_gpu
from fxlint.capture.graph import Recording, Source, SourceKind, info_of
from fxlint.capture.isolation import (
    same_attributes,
    same_randomness,
    training_settings,
    without_collecting,
    without_compiling,
)
from fxlint.capture.passes import autocasting, gradients_of
from fxlint.capture.program import Program
from fxlint.capture.python_calls import PythonCalls, symbolic_builtins
from fxlint.capture.recorder import HasModel, Recorder
from fxlint.capture.replay import Replay
from fxlint.capture.sites import Site, SiteFinder, failure_on_example
from fxlint.capture.structure import modules_of, owned_tensors, tensors_in
from fxlint.capture.weightless import costs
from fxlint.capture.weightless.mode import Sparing, still_sparing
from fxlint.capture.whole_ops import keeping_ops_whole
from fxlint.config import Options
from fxlint.finding import Unchecked
from fxlint.torch_compat.dispatch import storage_id, without_modes

_MAX_RETRIES_FOR_ESCAPES = 3
_MAX_RETRIES_FOR_MADE_UP_BRANCHES = 4
_WEIGHTLESS = "only the shapes and a sample of large tensors"


@dataclass(frozen=True)
class _Method:
    """How closely to follow the program. Each step down works on more programs and proves less."""

    symbolic: bool = True
    implicit_gradients: bool = True
    shadowed: dict[int, dict[str, Any]] = field(default_factory=dict)
    """The globals of the modules in which `int`, `float` and `len` are replaced."""


class Tracer:
    """Records a program as often as needed, changing nothing."""

    def __init__(self, program: Program, options: Options, has_model: HasModel) -> None:
        self.program, self._options, self._has_model = program, options, has_model
        self._method = _Method()
        self._limits = costs.RECORDING
        self._sparing = Sparing(self._limits)
        self._escaped_from: dict[int, dict[str, Any]] = {}
        self._modules = modules_of(program.function)
        self._owned = owned_tensors(program.function)
        self._names = {id(tensor): name for name, tensor in self._owned.items()}

    def record_example(self) -> Recording:
        """The example's own path, by the most exact method that the program runs under."""
        recording = self._by_best_method()
        recording.unchecked += gaps_in_building()
        return recording

    def _by_best_method(self) -> Recording:
        for method in (_Method(), _Method(symbolic=False), _Method(symbolic=False, implicit_gradients=False)):
            self._method = method
            recording = self._unforced()
            if recording.error is None:
                break
        else:
            error = recording.error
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

    def record(self, forced: Sequence[bool] = (), program: Program | None = None) -> Recording:
        """The path on which the first branches have these outcomes. What the program raises is kept."""
        modules = list(self._modules.values())
        program = program or self.program
        self._sparing = Sparing(self._limits)
        if not isinstance(still_sparing(), Sparing):  # The model is the caller's own, and lives on.
            self._sparing.keep_constants_real(each for _, each in tensors_in([program.args, program.kwargs]))
        with ExitStack() as cleanup:
            for context in (
                without_collecting(),
                cpu_as_gpu(),
                self._sparing.running(undoing=True),
                same_randomness(),
                training_settings(),
                same_attributes(modules),
                keeping_ops_whole(),
            ):
                cleanup.enter_context(context)
            cleanup.enter_context(without_compiling())
            cleanup.enter_context(symbolic_builtins(self._method.shadowed.values()))
            for module in modules if self._options.eval else ():
                module.eval()
            sites = SiteFinder({id(module): path for path, module in self._modules.items()}, sys._getframe())
            recorder = Recorder(
                self._has_model, sites, self._identify, cleanup, forced=forced, symbolic=self._method.symbolic
            )
            recorder.decisions.loops.is_limited = True
            recording = recorder.recording
            try:
                self._run(recorder, program)
            except OutOfBudget as stop:
                recording.unchecked.append(stop.gap)
                recording.is_cut_off = True
            except Exception as error:  # The caller decides what a failure means on this path.
                recording.error = error
            self._escaped_from = recorder.decisions.escaped_from
            recording.assumptions += usage.used() or ()
        if any(info_of(node).is_made_up for node, _ in recorder.memory.sources() if _is_given(node)):
            recording.assumptions.append(_WEIGHTLESS)
        recorder.memory.release()
        gradients = [node for node in recording.gradients.values() if node]
        recording.graph.output((recording.outputs, gradients, list(recording.updates.values())))
        return recording

    def _run(self, recorder: Recorder, program: Program) -> None:
        recording = recorder.recording
        method, given = self._method, (*tensors_in([program.args, program.kwargs]), *self._owned.items())
        arguments = Arguments(
            recorder,
            program,
            named_sizes=set(self._options.dims) if method.symbolic else set(),
            assumes_gradient=method.implicit_gradients and not any(each.requires_grad for _, each in given),
        )
        args, kwargs = arguments.prepared()
        leaves = arguments.leaves
        function: Any = program.function
        if isinstance(function, fx.GraphModule) and not kwargs:
            function = Replay(function, recorder.sites).run
        with self._autocast(args, kwargs), recorder.running(), PythonCalls(recorder):
            result = function(*args, **kwargs)
        outputs = [tensor for _, tensor in tensors_in(result)]
        recording.outputs = [recorder.node_of(tensor) for tensor in outputs]
        recording.updates = self._updates(recorder)
        differentiable = [tensor for tensor in (*outputs, *self._kept_losses()) if tensor.requires_grad]
        recording.differentiable_outputs = [recorder.node_of(tensor) for tensor in differentiable]
        for node, tensor in recorder.memory.sources():
            if tensor.requires_grad:
                leaves.setdefault(node, tensor)
        recording.gradients = dict.fromkeys(leaves)
        if not (differentiable and leaves):
            return
        try:
            with recorder.running(), recorder.decisions.inside_torch():
                gradients = _backward(recorder, differentiable, list(leaves.values()))
        except Exception as error:
            if recorder.symbols.in_use and not recording.forced:
                raise  # Perhaps the symbols' fault, so the next method gets its turn.
            recording.gradients = {}
            detail = (
                f"the backward pass, which raised {type(error).__name__}: {str(error).partition(chr(10))[0]}"
            )
            recording.unchecked.append(Unchecked("op", detail))
            return
        for node, gradient in zip(leaves, gradients, strict=True):
            recording.gradients[node] = None if gradient is None else recorder.node_of(gradient)

    def _kept_losses(self) -> list[torch.Tensor]:
        """The scalars that the forward pass left on a module, as in `self.aux_loss = ...`."""
        now = owned_tensors(self.program.function).items()
        return [tensor for name, tensor in now if tensor is not self._owned.get(name) and not tensor.dim()]

    def _autocast(self, args: Any, kwargs: Any) -> Any:
        return autocasting(self._options, args, kwargs)

    def _identify(self, tensor: torch.Tensor) -> Source:
        name = self._names.get(id(tensor))
        if name is None:  # `weight.data` is a new tensor on the weight's memory.
            sharing = (path for path, each in self._owned.items() if storage_id(each) == storage_id(tensor))
            name = next(sharing, None)
        owner = self._owned.get(name or "", tensor)
        kind: SourceKind = (
            "parameter" if owner.requires_grad else "frozen" if isinstance(owner, nn.Parameter) else "buffer"
        )
        allocated_at = self.program.unwritten.get(storage_id(tensor))
        with without_modes():
            example = tensor.detach()
        return Source(
            kind, name or "a tensor", example, None, None if allocated_at is None else Site(allocated_at)
        )

    def _updates(self, recorder: Recorder) -> dict[fx.Node, fx.Node]:
        """The state that the forward pass changed, in place or by assigning to an attribute."""
        updates = recorder.memory.written_sources()
        sources = {id(tensor): node for node, tensor in recorder.memory.sources()}
        for name, tensor in owned_tensors(self.program.function).items():
            before = self._owned.get(name)
            if before is not None and before is not tensor and id(before) in sources:
                updates[sources[id(before)]] = recorder.node_of(tensor)
        kinds = {node: source.kind for node in updates if (source := info_of(node).source)}
        return {
            node: new for node, new in updates.items() if kinds[node] in ("parameter", "frozen", "buffer")
        }


def _is_given(node: fx.Node) -> bool:
    source = info_of(node).source
    return source is not None and source.kind != "literal"


def _backward(recorder: Recorder, outputs: list[torch.Tensor], leaves: list[torch.Tensor]) -> Sequence[Any]:
    seeds = [torch.ones_like(output) for output in outputs]
    for seed in seeds:
        recorder.add_source(seed, Source("seed", "the incoming gradient"))
    return gradients_of(outputs, leaves, seeds)
