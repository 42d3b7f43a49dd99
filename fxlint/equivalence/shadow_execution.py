"""Shadow execution: each op also runs in float64, which makes a run its own reference."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fxlint.capture.core.sites import SiteFinder
from fxlint.equivalence.noise import Fingerprint, Noise, fingerprint, is_whole, was_rounded_to_single
from fxlint.equivalence.shadow_memory import ShadowMemory, has_shadow, is_float, widened, widest
from fxlint.equivalence.wide_ops import NoWideKernel, run_wide, wide_dropout
from fxlint.finding import Location, Unchecked
from fxlint.torch_compat.dispatch import (
    DispatchMode,
    Op,
    describe,
    is_only_composite,
    plain_torch,
    run_composite,
    storage_id,
    tensors_among,
    without_function_modes,
    written_by,
)
from fxlint.torch_compat.kernels import run_kernel, without_onednn

Line = Location | str
"""A source line, or the name of an op that no line outside torch calls."""

_WITHOUT_VALUES = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_NOT_COMPUTING = {"set", "resize", "resize_as", "lift_fresh", "_efficientzerotensor"}
_ONLY_DRAWS = {"bernoulli", "multinomial", "poisson", "binomial"}
_FROM_PYTHON = {"tensor": 0, "as_tensor": 0, "asarray": 0, "new_tensor": 1}
"""The functions that build a tensor from Python data, with the position of that data."""
_TO_NUMPY = {"numpy", "__array__", "__dlpack__"}


@dataclass
class Trace:
    """What a reference run met on its way."""

    unshadowed: dict[Unchecked, None] = field(default_factory=dict)
    tables: dict[Fingerprint, torch.dtype] = field(default_factory=dict)
    """The rounded constants that it read."""
    draws: list[tuple[Fingerprint, Location | None]] = field(default_factory=list)
    rounding: dict[Line, dict[str, None]] = field(default_factory=dict)
    """The lines that were let round and did, each with its ops."""
    work: int = 0
    """A measure of its cost that is the same on every machine."""


class ShadowExecution(DispatchMode):
    """Runs each op twice: as written for its dtypes and strides, and on the shadows for its values.

    The lines in `rounding` (all, if it is None) keep the error that their real kernels make.
    """

    def __init__(
        self,
        sites: SiteFinder,
        before_outside_write: Callable[[Tensor], None],
        before_draw: Callable[[torch.Generator], None],
        *,
        noise: Noise | None = None,
        rounding: Collection[Line] | None = (),
    ) -> None:
        super().__init__()
        self.trace, self.memory = Trace(), ShadowMemory(self._table, self._written_unseen)
        self._sites, self._noise, self._rounding = sites, noise, rounding
        self._before_outside_write, self._before_draw = before_outside_write, before_draw
        self._made: set[int] = set()

    def __torch_dispatch__(self, func: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_function_modes():
            return self._run(func, args, kwargs or {})

    def values_of(self, tensor: Tensor) -> Tensor:
        return self.memory.read(tensor) if has_shadow(tensor) else widened(tensor)

    def hold_table(self, tensor: Tensor, original: Tensor) -> None:
        """Read a constant as it was before it was cast to a narrower dtype."""
        wide = self._table(widened(original).flatten(), original)
        self.memory.write(tensor, wide.view(tensor.shape), keep=True)

    def note_unshadowed(self, detail: str) -> None:
        self.trace.unshadowed[Unchecked.at(self._sites.here().location, "op", detail)] = None

    def _run(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        info, given = describe(op), tensors_among([args, list(kwargs.values())])
        if is_only_composite(op):  # These arrive whole where autograd is off, as in inference mode.
            with self:
                return run_composite(op, *args, **kwargs)
        if info.is_view or info.changes_metadata or info.name in _NOT_COMPUTING:
            result = op(*args, **kwargs)
            if info.overload == "dtype" and is_float(args[0]) and result.dtype != args[0].dtype:
                self.note_unshadowed("the bits of a float are read, so the reference gets it rounded")
            return result
        written = written_by(info, args, kwargs)
        for tensor in written:
            if storage_id(tensor) not in self._made:
                self._before_outside_write(tensor)
        if op.namespace not in ("aten", "prims") and given and all(map(_is_plain, given)):
            return self._run_inside(op, given[0].device, args, kwargs)

        before = {id(each): self.values_of(each) for each in given if is_float(each)}
        before |= {id(each): before.get(id(each), each).clone() for each in written}
        line = self._line_if_rounding(info.name)
        rounded = {id(each): widened(each).clone() for each in given} if line else {}
        result, has_drawn = self._run_real(op, given, args, kwargs)
        made = [each for each in tensors_among(result) if not any(each is other for other in written)]
        self._made.update({*map(storage_id, made)} - {*map(storage_id, given)})
        self.trace.work += 2000 + sum(each.numel() for each in (*given, *made) if not each.is_nested)
        real = [*made, *written]
        if has_drawn:
            self._keep_draw(info.name, args, before, real)
        elif info.name in _WITHOUT_VALUES:
            self._keep(real)
        elif any(map(is_float, (*given, *made))):
            try:
                wide_result, wide = self._run_wide(op, args, kwargs, before, written)
                if self._noise and info.name in ("add", "sub") and has_shadow(wide[0]):
                    wide[0] = self._noise.summed(wide[0])
                if line:
                    exact = self._run_wide(op, args, kwargs, rounded, written)[1]
                    wide = [
                        self._with_error(line, info.name, *each)
                        for each in zip(wide, real, exact, strict=False)
                    ]
            except NoWideKernel:
                self._keep(real, unshadowed=f"`{info.name}` has no float64 form, so its rounding stays")
                return result
            return self._store(info.name, result, real, wide, len(made)) if real else wide_result
        return result

    def _run_real(
        self, op: Op, given: list[Tensor], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Any, bool]:
        """The result, and whether random numbers were drawn for it. Attention only may draw them."""
        if not describe(op).is_random:
            return op(*args, **kwargs), False
        generator = next((each for each in (*args, *kwargs.values()) if type(each) is torch.Generator), None)
        if generator is not None:
            self._before_draw(generator)
            return op(*args, **kwargs), True
        device = torch.device(kwargs.get("device") or (given[0].device if given else "cpu"))
        state = _random_state(device)
        return op(*args, **kwargs), not torch.equal(state, _random_state(device))

    def _run_wide(
        self,
        op: Op,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        values: Mapping[int, Tensor],
        written: list[Tensor],
    ) -> tuple[Any, list[Tensor]]:
        """What the op returns, and the tensors that it makes and then those that it writes to."""

        def lifted(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [lifted(each) for each in value]
            if self._noise and was_rounded_to_single(value):
                return self._noise.number(value)
            return values.get(id(value), value)

        dtype = args[0].dtype if args and isinstance(args[0], Tensor) else None
        result = run_wide(op, lifted(args), {key: lifted(each) for key, each in kwargs.items()}, dtype)
        targets = [values[id(each)] for each in written]
        made = [each for each in tensors_among(result) if not any(each is other for other in targets)]
        return result, [*made, *targets]

    def _run_inside(
        self, op: Op, device: torch.device, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        """A custom op is shadowed from within. What its kernel writes by itself shows as an unseen write."""
        with self:
            result = run_kernel(op, device, args, kwargs)
        for tensor in filter(has_shadow, tensors_among([result, args])):
            self.memory.read(tensor)
        return result

    def _store(self, name: str, result: Any, real: list[Tensor], wide: list[Tensor], made: int) -> Any:
        if len(real) != len(wide):
            self._keep(real, unshadowed=f"`{name}` has other results in float64, so its rounding stays")
            return result
        swapped = {}
        for position, (tensor, values) in enumerate(zip(real, wide, strict=True)):
            is_dense = tensor.layout is torch.strided and not tensor.is_nested
            if position < made and not (is_dense and tensor.shape == values.shape):
                # Its size depends on the values, as that of `unique` does.
                tensor = swapped[id(real[position])] = values.to(tensor.dtype)
            if has_shadow(tensor):
                self.memory.write(tensor, values)
            else:
                tensor.copy_(values)
                if is_float(tensor) and tensor.dtype != widest(tensor.dtype):
                    self.note_unshadowed("sparse, nested and subclassed tensors keep their rounding")
        if isinstance(result, list | tuple):
            return type(result)([swapped.get(id(each), each) for each in result])
        return swapped.get(id(result), result)

    def _keep(self, real: list[Tensor], unshadowed: str | None = None) -> None:
        """Take the real results for the reference's."""
        if unshadowed:
            self.note_unshadowed(unshadowed)
        for tensor in filter(has_shadow, real):
            wide = widened(tensor)
            wide = self._noise.computed(wide, tensor.dtype) if unshadowed and self._noise else wide
            self.memory.write(tensor, wide, keep=True)

    def _keep_draw(
        self, name: str, args: Sequence[Any], before: Mapping[int, Tensor], real: list[Tensor]
    ) -> None:
        if name == "native_dropout":
            self.memory.write(real[0], wide_dropout(before[id(args[0])], real[1], args[1]))
            drawn = real[1]
        else:
            sources = [each for each in tensors_among(args) if is_float(each) and each is not real[0]]
            computes = sources and name not in _ONLY_DRAWS and not name.endswith("_like")
            self._keep(real, f"`{name}` is random, so its rounding stays" if computes else None)
            drawn = real[0]
        values = torch.view_as_real(widened(drawn)) if drawn.is_complex() else drawn.double()
        order = torch.arange(1, values.numel() + 1, device=values.device)
        self.trace.draws.append((fingerprint(values.flatten() * order), self._sites.here().location))

    def _line_if_rounding(self, name: str) -> Line | None:
        if self._rounding is not None and not self._rounding:
            return None
        at = self._sites.here().location
        line = Location(at.file, at.line, function=at.function) if at else name
        return line if self._rounding is None or line in self._rounding else None

    def _with_error(self, line: Line, name: str, wide: Tensor, real: Tensor, exact: Tensor) -> Tensor:
        """Add the op's own error: `real` and `exact` come from the same, rounded, arguments."""
        if not has_shadow(real) or not wide.shape == real.shape == exact.shape:
            return wide
        real = widened(real)
        error = torch.where((real == exact) | ~exact.isfinite(), 0, real - exact)
        if bool(error.ne(0).any()):
            self.trace.rounding.setdefault(line, {})[name] = None
        return wide + error

    def _table(self, wide: Tensor, view: Tensor) -> Tensor:
        if is_whole(wide):
            return wide
        self.trace.tables[fingerprint(wide)] = view.dtype
        row = max((step for size, step in zip(view.shape, view.stride(), strict=True) if size > 1), default=1)
        return self._noise.table(wide, view.dtype, max(row, 1)) if self._noise else wide

    def _written_unseen(self, wide: Tensor, dtype: torch.dtype) -> Tensor:
        self.note_unshadowed("a tensor is written by code outside torch, so its rounding stays")
        return self._noise.computed(wide, dtype) if self._noise else wide


def _is_plain(tensor: Tensor) -> bool:
    return has_shadow(tensor) or not is_float(tensor)


def _random_state(device: torch.device) -> Tensor:
    if device.type == "cpu":
        return torch.get_rng_state()
    state: Tensor = torch.get_device_module(device).get_rng_state(device)
    return state


class PythonValues(TorchFunctionMode):
    """Keeps numbers in float64 between Python and tensors where it can, and says where it cannot."""

    def __init__(self, execution: ShadowExecution) -> None:
        super().__init__()
        self._execution = execution

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        # oneDNN's fused LSTM has no float64 backward pass.
        with without_onednn() if name == "lstm" else nullcontext():
            result = func(*args, **kwargs)
        if name == "tolist" and has_shadow(args[0]):
            with plain_torch():
                return self._execution.values_of(args[0]).tolist()
        if name in _TO_NUMPY and is_float(args[0]):
            self._execution.note_unshadowed(
                "a tensor leaves torch, so what is computed from it is not lifted"
            )
        elif name in _FROM_PYTHON and has_shadow(result):
            data = args[_FROM_PYTHON[name]] if len(args) > _FROM_PYTHON[name] else kwargs.get("data")
            if _is_exact(data):
                with plain_torch():
                    wide = torch.tensor(data, dtype=widest(result.dtype), device=result.device)
                    self._execution.memory.write(result, wide, keep=True)
        return result


def _is_exact(data: Any) -> bool:
    if isinstance(data, list | tuple):
        return all(map(_is_exact, data))
    return isinstance(data, int | float | complex) and not was_rounded_to_single(data)
