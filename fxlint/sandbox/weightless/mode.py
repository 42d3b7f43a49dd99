"""The dispatch mode that runs an op for real if that is cheap, and otherwise only works out its shapes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from fxlint.sandbox.weightless import costs
from fxlint.sandbox.weightless.calls import copies_storage, is_ordinary, layouts_if_known, operands_of
from fxlint.sandbox.weightless.costs import Allowance, Limits, largest_tensor, work_of
from fxlint.sandbox.weightless.samples import after_write, marks_for
from fxlint.sandbox.weightless.selections import check_indices, masks_in
from fxlint.sandbox.weightless.tensors import (
    MADE_UP,
    Mark,
    any_sample,
    has_no_values,
    made_up,
    mark_of,
    repeated,
    sample_of,
    set_mark,
    share_of,
    weightless,
    with_values,
)
from fxlint.torch_compat.dispatch import (
    DispatchMode,
    Op,
    OpInfo,
    describe,
    is_only_composite,
    map_leaves,
    run_composite,
    running_autograd_node,
    stepping_aside,
    storage_id,
    without_modes,
    written_by,
)
from fxlint.torch_compat.layouts import Layout, Layouts, contiguous
from fxlint.torch_compat.patches import PerThread
from fxlint.torch_compat.wrappers import is_opaque

_WITHOUT_VALUES = {"set", "is_set_to", "is_same_size", "is_pinned", "record_stream", "_fused_sdp_choice"}
_BLANK_LIKE = {"zeros_like", "ones_like", "full_like", "empty_like"}
_READS = {"_local_scalar_dense", "equal", "allclose"}
_CHECKS = {"_assert_async", "_linalg_check_errors"}
_MOST_TO_MAKE_UP = 1 << 27
"""The largest operand that is given values, for an op whose shapes torch cannot tell without running it."""

_innermost: PerThread[Sparing | None] = PerThread(None)


class Sparing(DispatchMode):
    def __init__(
        self, limits: Limits, on_read: Callable[[], None] | None = None, *, checks_indices: bool = False
    ) -> None:
        """`on_read` is called whenever a made-up value becomes a Python value or a size.

        With `checks_indices`, an op that is skipped still raises for a real index that is out of range.
        """
        super().__init__()
        self._checks_indices = checks_indices
        self.allowance = Allowance(limits)
        self.has_skipped = self.was_read = False
        self._from_inputs: set[int] | None = None
        self._for_constants = Allowance(costs.THOROUGH)
        self._on_read = on_read
        self._marks_before: list[tuple[torch.Tensor, Mark | None]] | None = None

    @contextmanager
    def running(self, *, undoing: bool = False) -> Iterator[Sparing]:
        """Take over from any outer one. `undoing` leaves the tensors that it writes to marked as before."""
        self._marks_before = [] if undoing else None
        try:
            with stepping_aside(_innermost.value), _innermost.set_to(self), self:
                yield self
        finally:
            for tensor, mark in reversed(self._marks_before or ()):
                set_mark(tensor, mark)

    def keep_constants_real(self, inputs: Iterable[torch.Tensor]) -> None:
        """Be generous with what these do not go into: a program may cache that, and use it after a check."""
        self._from_inputs = set(map(storage_id, inputs))

    def note_read(self) -> None:
        self.was_read = True
        if self._on_read:
            self._on_read()

    def __torch_dispatch__(self, func: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._run(func, args, kwargs or {})

    def _run(self, func: Op, args: Any, kwargs: dict[str, Any]) -> Any:
        if _innermost.value not in (None, self) or not isinstance(func, Op):
            return func(*args, **kwargs)
        if is_only_composite(func) and not any(map(is_opaque, operands_of(args, kwargs))):
            # Only seen where autograd is off. Its parts may be views or copies.
            with self:
                return run_composite(func, *args, **kwargs)
        info = describe(func)
        if info.is_view or info.changes_metadata or info.name in _WITHOUT_VALUES:
            return func(*args, **kwargs)
        tensors = operands_of(args, kwargs)
        if self._from_inputs is None:
            return self._within(self.allowance, func, args, kwargs, tensors)
        # `x.new_ones(...)` and `ones_like(x)` take nothing from `x` that the next batch would change.
        read = () if info.name.startswith("new_") or info.name in _BLANK_LIKE else tensors
        if self._from_inputs.isdisjoint(map(storage_id, read)) and running_autograd_node() is None:
            return self._within(self._for_constants, func, args, kwargs, tensors)
        result = self._within(self.allowance, func, args, kwargs, tensors)
        self._from_inputs.update(map(storage_id, operands_of([result], {})))
        return result

    def _within(
        self, allowance: Allowance, func: Op, args: Any, kwargs: dict[str, Any], tensors: list[torch.Tensor]
    ) -> Any:
        info = describe(func)
        read = () if info.name.startswith("new_") else tensors
        marks = [mark for each in read if (mark := mark_of(each)) is not None]
        if marks and (info.name in _READS or info.name in _CHECKS):
            return self._read(info, args)
        if marks and info.has_dynamic_shape and (info.name != "index" or masks_in(func, args)):
            self.note_read()
        lacks_values = any(mark.sample is not None for mark in marks)
        if not is_ordinary(info, tensors, kwargs):
            return self._on_made_up_values(func, args, kwargs) if marks else func(*args, **kwargs)
        if lacks_values and self._is_loaded(info, args):
            self._mark(args[0], None)
            return func(*args, **kwargs)

        work = work_of(info, args)
        # A backward kernel may trust what its forward kernel left for it, down to raw offsets.
        must_skip = lacks_values or (bool(marks) and "backward" in info.name) or allowance.is_heavy(work)
        size = largest_tensor(info, args, tensors)
        dtype = kwargs.get("dtype") or (tensors[0].dtype if tensors else torch.float32)
        if must_skip or (not info.in_place and size > allowance.limit_for(info, dtype)):
            layouts = layouts_if_known(func, args, kwargs)
            if layouts is not None and (must_skip or allowance.is_large(info, layouts)):
                self.allowance.skipped_work += work
                return self._skip(func, args, kwargs, layouts)
            if lacks_values:
                return self._on_made_up_values(func, args, kwargs)
        try:
            result = func(*args, **kwargs)
        except (RuntimeError, IndexError):
            # The kernel may have refused a made-up value. Wrong shapes fail again here.
            if not marks or (layouts := layouts_if_known(func, args, kwargs)) is None:
                raise
            return self._skip(func, args, kwargs, layouts)
        allowance.work += work
        if size > allowance.limits.floor and not info.in_place and isinstance(result, torch.Tensor):
            allowance.bytes += result.nbytes
        if marks:
            self._mark_results(func, args, kwargs, result)
        return result

    def _is_loaded(self, info: OpInfo, args: Any) -> bool:
        """Real values that replace all of a weightless tensor, as from a checkpoint, are kept."""
        if info.name != "copy" or not info.in_place or self._marks_before is not None:
            return False
        target, source = args[:2]
        is_whole = share_of(target) == 1 and source.untyped_storage().nbytes() >= target.numel()
        return is_whole and mark_of(source) is None

    # Instead of the op.

    def instead_of(
        self, work: int, operands: Sequence[torch.Tensor], shapes: Sequence[Sequence[int]]
    ) -> list[torch.Tensor] | None:
        if not (self.allowance.is_heavy(work) or any(map(mark_of, operands))):
            self.allowance.work += work
            return None
        self.allowance.skipped_work += work
        self.has_skipped = True
        dtype = operands[0].dtype
        with without_modes():
            mark = Mark(any_sample(dtype, signed=True))
            return [self._new(contiguous(shape, dtype), mark) for shape in shapes]

    def _read(self, info: OpInfo, args: Any) -> Any:
        if info.name in _CHECKS:
            return None
        self.note_read()
        if info.name == "_local_scalar_dense":
            return sample_of(args[0])[0].item()
        return args[0].shape == args[1].shape and torch.equal(sample_of(args[0]), sample_of(args[1]))

    def _skip(self, func: Op, args: Any, kwargs: dict[str, Any], layouts: Layouts) -> Any:
        info = describe(func)
        self.has_skipped = True
        if self._checks_indices:
            check_indices(func, args)
        marks = marks_for(func, args, kwargs, layouts.each) if layouts.each else []
        targets = [args[0]] if info.in_place else [kwargs[name] for name in info.out_names]
        for tensor in written_by(info, args, kwargs):
            if not any(tensor is each for each in targets):
                self._mark(tensor, mark_of(tensor) or MADE_UP)
        if info.name == "copy" and info.in_place and copies_storage(*args[:2]):
            self._mark(args[0], mark_of(args[1]))
        elif targets:
            for target, layout, mark in zip(targets, layouts.each, marks, strict=False):
                if layout and mark:
                    self._write(target, layout, mark)
        else:
            return layouts.packed(
                [
                    layout and mark and self._new(layout, mark)
                    for layout, mark in zip(layouts.each, marks, strict=True)
                ]
            )
        return layouts.packed(targets) if layouts.each else None

    def _new(self, layout: Layout, mark: Mark) -> torch.Tensor:
        assert mark.sample is not None
        size = layout.extent * layout.dtype.itemsize
        if not self.allowance.has_memory_for(layout):
            self.allowance.skipped_bytes += size
            return weightless(layout, mark)
        self.allowance.bytes += size
        return made_up(layout, mark.sample)

    def _write(self, target: torch.Tensor, layout: Layout, mark: Mark) -> None:
        assert mark.sample is not None
        if target.shape != layout.shape:  # An `out=` tensor is resized.
            target.set_(self._new(layout, mark).untyped_storage(), 0, layout.shape, layout.strides)
        elif has_no_values(target) or not self.allowance.has_memory_for(layout):
            self._mark(target, after_write(target, mark))
        else:
            target.copy_(repeated(mark.sample, target.numel()).view(target.shape))
            self._mark(target, MADE_UP)

    def _on_made_up_values(self, func: Op, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run an op on stand-ins that have values, since nothing else tells the shapes of its results."""
        originals: dict[int, torch.Tensor] = {}

        def stand_in(value: Any) -> Any:
            if not isinstance(value, torch.Tensor) or not has_no_values(value):
                return value
            if value.numel() > _MOST_TO_MAKE_UP:
                raise NotImplementedError(
                    f"fxlint cannot tell the shapes of {func} without running it, and a tensor of shape "
                    f"{list(value.shape)} is too large for that; check the model at smaller sizes"
                )
            copy = with_values(value)
            originals[id(copy)] = value
            return copy

        given = map_leaves(stand_in, (args, kwargs))
        result = map_leaves(lambda each: originals.get(id(each), each), func(*given[0], **given[1]))
        self._mark_results(func, args, kwargs, result)
        return result

    def _mark_results(self, func: Op, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        info = describe(func)
        for tensor in written_by(info, args, kwargs):
            self._mark(tensor, mark_of(tensor) or MADE_UP)
        if not info.name.endswith("_like"):
            for tensor in operands_of([result], {}):
                set_mark(tensor, mark_of(tensor) or MADE_UP)

    def _mark(self, tensor: torch.Tensor, mark: Mark | None) -> None:
        if self._marks_before is not None:
            self._marks_before.append((tensor.detach(), mark_of(tensor)))
        set_mark(tensor, mark)


def still_sparing() -> AbstractContextManager[Any]:
    """The mode that spares this thread's ops, for a block that runs without all other modes."""
    return _innermost.value or nullcontext()


def results_if_skipped(
    work: int, operands: Sequence[torch.Tensor], shapes: Sequence[Sequence[int]]
) -> list[torch.Tensor] | None:
    """Stand-ins for the results of a step of many ops, unless it should run for real."""
    mode = _innermost.value
    return None if mode is None else mode.instead_of(work, operands, shapes)
