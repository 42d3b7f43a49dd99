"""What is watched on every iteration of a live program, whether or not the iteration is recorded."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from fxlint.capture.core.sites import SiteFinder
from fxlint.capture.live.faults import FaultTracer, is_spoilt
from fxlint.capture.live.observed import BadRate, Fault, NonFinite, Observed, Origin, Raised
from fxlint.capture.live.optimizers import Optimizers, parameters_of
from fxlint.capture.live.rounding import Rounding
from fxlint.capture.live.scaling import Scaling
from fxlint.capture.live.stack import Caller, caller_of
from fxlint.capture.live.weights import Weight, Weights, memory_of
from fxlint.domain.dtypes import dtype_named
from fxlint.finding import Phase
from fxlint.source.frames import entries_of
from fxlint.source.sites import Site
from fxlint.torch_compat.dispatch import (
    Op,
    describe,
    plain_torch,
    running_autograd_node,
    tensors_among,
    written_by,
)

_PASSES_MEASURED = 4


class Monitor:
    def __init__(self, sites: SiteFinder) -> None:
        self.observed, self.weights = Observed(), Weights()
        self.optimizers = Optimizers(self.observed, sites)
        self.passes = 0
        self.losses: list[float] = []
        self.iterations = 0
        """How often the first weight to be updated has been."""
        self.last_batch: int | None = None
        """The rows of the batch in use, if it is the smaller last one of an epoch."""
        self._sites, self._tracer = sites, FaultTracer(sites)
        self._rounding, self._scaling = (
            Rounding(self.observed, self.weights),
            Scaling(self.observed, self.weights),
        )
        self._first_updated: Weight | None = None
        self._counted_at = -1

    def run_op(
        self, func: Op, args: Any, kwargs: dict[str, Any], run: Callable[[], Any], *, in_pass: bool
    ) -> Any:
        """`in_pass` says that the op is in a module or in a backward pass, and so is no update."""
        info = describe(func)
        if info.is_view or info.changes_metadata or "empty" in info.name:
            return run()
        operands = tensors_among(*args)
        self._tracer.before(info, operands)
        is_outside = not (
            in_pass or (torch.is_grad_enabled() and any(each.requires_grad for each in operands))
        )
        caller = Caller.PROGRAM if in_pass else caller_of(sys._getframe(1), looks_far=False)
        is_update = is_outside and bool(self.passes) and caller in (Caller.PROGRAM, Caller.OPTIMIZER)
        if caller is Caller.SCALER:
            self._scaling.on_scaler_op(info, args)
        count = is_update and self._rounding.before_update(
            func, info, args, kwargs, self._sites.here, self.passes
        )
        if info.name == "_local_scalar_dense" and caller is Caller.PROGRAM and self.passes:
            self._before_read(operands[0])
        if info.name == "exp" and operands[0].is_floating_point() and operands[0].is_cpu:
            self._note_exponent(operands[0])
        result = run()
        written = written_by(info, args, kwargs) if info.writes else []
        if count:
            count(result)
        if is_update and written:
            self._scaling.on_write(info, args, written, self._sites.here)
        elif (
            in_pass
            and self._scaling.factor is None
            and self.passes < _PASSES_MEASURED
            and running_autograd_node()
        ):
            self._rounding.after_backward_op(info, args, result, self._running_site)

        phase: Phase = "backward" if running_autograd_node() else "update" if is_update else "forward"
        spoilt = self._tracer.after(info, args, written or tensors_among(result), phase)
        for tensor in written if is_update else ():
            self.on_weight_written(tensor, tensor if any(tensor is each for each in spoilt) else None)
        return result

    def on_weight_written(self, tensor: torch.Tensor, spoilt: torch.Tensor | None) -> None:
        if (weight := self.weights.at(tensor)) is None:
            return
        self._first_updated = self._first_updated or weight
        if weight is self._first_updated and self._counted_at < self.passes:
            self.iterations, self._counted_at = self.iterations + 1, self.passes
        if spoilt is not None:
            self._on_non_finite(spoilt, f"`{weight.name}`" if weight.name else "a weight", "update")

    def before_backward(self, roots: Sequence[torch.Tensor]) -> None:
        with plain_torch():
            plain = [each for each in roots if each.is_cpu and each.is_floating_point() and memory_of(each)]
            self.losses.append(sum(float(each.detach().sum()) for each in plain))
            for root in filter(is_spoilt, roots):
                origin = self._tracer.origin_of(root)
                # A scaler lowers its factor if the product overflows.
                if not (self._scaling.factor and origin and origin.op == "mul" and not origin.has_nan):
                    self._on_non_finite(root, "the loss", "forward")

    def after_backward(self, leaves: Sequence[torch.Tensor]) -> None:
        self.passes += 1
        self.weights.locate(leaves)
        self._scaling.after_backward(leaves)

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        parameters = parameters_of(optimizer)
        self.weights.locate(parameters)
        self._scaling.before_step(optimizer, parameters, self._sites.here())
        if bad := self.optimizers.before_step(optimizer):
            self.on_fault(bad)

    def on_error(self, error: BaseException, site: Site) -> None:
        """The program has raised, perhaps at a NaN, as a distribution does that is given one."""
        frames = [each.tb_frame for each in entries_of(error.__traceback__)][-3:]
        tensors = (
            each for frame in frames for each in frame.f_locals.values() if isinstance(each, torch.Tensor)
        )
        with plain_torch():
            origins = (self._tracer.origin_of(each) for each in tensors if is_spoilt(each))
            origin = next((each for each in origins if each and each.has_nan), None)
        symptom = f"the NaN makes the script raise {type(error).__name__}"
        self.on_fault(NonFinite(origin, symptom) if origin else Raised(site, error))

    def on_fault(self, what: NonFinite | BadRate | Raised) -> None:
        """All that follows the first is no news."""
        iteration = self.iterations + (
            self._counted_at < self.passes
            or not isinstance(what, NonFinite)
            or what.outlet.startswith("the ")
        )
        self.observed.fault = self.observed.fault or Fault(what, iteration, self.last_batch)

    def _before_read(self, number: torch.Tensor) -> None:
        """A validation loss that has overflowed float16. A NaN that is only logged may well be expected."""
        origin = self._tracer.origin_of(number)
        is_overflow = origin and (origin.kind, origin.dtype, origin.has_nan) == ("new", "float16", False)
        if origin and is_overflow and origin.phase != "backward" and bool(number.isposinf().all()):
            self._on_non_finite(number, "the number that the program reads", "forward")

    def _note_exponent(self, argument: torch.Tensor) -> None:
        if argument.numel() and memory_of(argument) is not None:
            share = float(argument.detach().max()) / math.log(torch.finfo(argument.dtype).max)
            at, exponents = self._sites.here().location, self.observed.exponents
            exponents[at] = max(share, exponents.get(at, 0))

    def _on_non_finite(self, tensor: torch.Tensor, outlet: str, phase: Phase) -> None:
        has_nan, dtype = bool(tensor.isnan().any()), dtype_named(tensor.dtype).name
        unmarked = Origin(self._sites.here(), "", phase, dtype, "from a mask", has_nan)
        if phase == "update":
            unmarked = replace(unmarked, kind="written")
        origin = self._tracer.origin_of(tensor) or unmarked
        if phase == "forward" and origin.phase == "update":  # It was computed without gradient, for the loss.
            origin = replace(origin, phase=phase)
        self.on_fault(NonFinite(origin, f"{outlet} {'holds NaN' if has_nan else 'is infinite'}"))

    def _running_site(self) -> Site:
        return self._tracer.running_site()[0]
