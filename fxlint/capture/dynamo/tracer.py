"""`--capture dynamo`: the backend's route, for a program that is run once and left as it was."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import fx

from fxlint.capture.core.graph import FIRST_STEP, Iteration, Recording
from fxlint.capture.core.program import Declaration, Program, at_sizes
from fxlint.capture.dynamo.graphs import CompiledGraph
from fxlint.capture.dynamo.journal import Journal
from fxlint.capture.dynamo.rerun import record_run
from fxlint.capture.dynamo.runs import entry_point, journalled
from fxlint.capture.eager.arguments import may_carry_gradient
from fxlint.capture.eager.tracer import Tracer
from fxlint.errors import TargetError
from fxlint.finding import Unchecked
from fxlint.sandbox.isolation import sandboxed
from fxlint.sandbox.passes import autocasting
from fxlint.sandbox.undo import Undo, UndoingWrites
from fxlint.source.sites import raised_at
from fxlint.torch_compat.dispatch import map_leaves
from fxlint.torch_compat.dynamo import PassiveDynamoMode, compiling_apart, is_tracing


class DynamoTracer(Tracer):
    """Sees the example's own path only: dynamo cannot be made to take another."""

    def record_example(self) -> Recording:
        recording = self.record()
        if (error := recording.error) is not None:
            message = f"the model raised {type(error).__name__} on its example inputs under dynamo: {error}"
            raise TargetError(message, raised_at(error.__traceback__)) from error
        for name in self._options.dims:
            recording.unchecked.append(Unchecked("scalar", f"the size {name} is fixed to the example's"))
        return recording

    def record(
        self, forced: Sequence[bool] = (), program: Program | None = None, step: Iteration = FIRST_STEP
    ) -> Recording:
        program = _at_example_sizes(program or self.program)
        # As when recording: with nothing marked as trainable, every float input is taken to be.
        for implicit in (
            (False,) if any(tensor.requires_grad for tensor in program.tensors) else (True, False)
        ):
            recording = self._compiled(program, implicit)
            if recording.error is None:
                break
        return recording

    def _compiled(self, program: Program, implicit_gradients: bool) -> Recording:
        journals: list[Journal] = []
        assumed: set[int] = set()

        def copied(example: Any) -> Any:
            if not isinstance(example, torch.Tensor):
                return example
            is_assumed = implicit_gradients and may_carry_gradient(example)
            # Not a leaf, since the program may write to its argument.
            copy = example.detach().requires_grad_(example.requires_grad or is_assumed).clone()
            assumed.update([id(copy)] * is_assumed)
            return copy

        def keep(journal: Journal, error: BaseException | None) -> None:
            journals.append(journal)

        def backend(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
            return entry_point(CompiledGraph(module, example_inputs), module.forward, keep)

        with sandboxed(program.function, [program.args, program.kwargs], eval=self._options.eval) as sandbox:
            args, kwargs = map_leaves(copied, (program.args, dict(program.kwargs)))
            try:
                with (
                    compiling_apart(backend) as compile_,
                    autocasting(self._options, args, kwargs),
                    _Writes(sandbox.undo),
                ):
                    journalled(compile_(program.function), program.function, keep)(*args, **kwargs)
            except Exception as error:  # The caller decides what a failure means.
                return Recording(error=error)
            return record_run(
                journals[-1], self._has_model, replace(program, args=args, kwargs=kwargs), assumed
            )


class _Writes(PassiveDynamoMode):
    """`UndoingWrites`, in a mode that dynamo compiles under."""

    def __init__(self, undo: Undo) -> None:
        super().__init__()
        self._undoing = UndoingWrites(undo)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_tracing() or not hasattr(func, "tags"):
            return func(*args, **(kwargs or {}))
        return self._undoing.__torch_dispatch__(func, types, args, kwargs)


def _at_example_sizes(program: Program) -> Program:
    """Declared ranges such as `0..N-1`, with each size as in the example."""

    fixed = partial(at_sizes, sizes=program.example_sizes)
    declared = {
        name: Declaration(None, fixed(each.low), fixed(each.high)) for name, each in program.declared.items()
    }
    return replace(program, declared=declared)
