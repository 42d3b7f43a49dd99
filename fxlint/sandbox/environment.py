"""The context in which a target is imported, built and checked without a GPU or much memory."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from itertools import dropwhile
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fxlint.finding import Unchecked
from fxlint.sandbox.gpu.stand_in import cpu_as_gpu
from fxlint.sandbox.listener import listener
from fxlint.sandbox.structure import owned_tensors, tensors_in
from fxlint.sandbox.weightless import costs
from fxlint.sandbox.weightless.mode import Sparing
from fxlint.sandbox.weightless.tensors import give_values, is_made_up
from fxlint.source.frames import module_of, outwards
from fxlint.source.sites import caller_of_torch, is_internal
from fxlint.torch_compat.dispatch import without_modes
from fxlint.torch_compat.patches import PerThread, replaced

_EXPORTS = {"tolist", "numpy", "__array__", "__dlpack__"}

_gaps: PerThread[list[Unchecked]] = PerThread([])


@contextmanager
def environment(*, weightless: bool = True) -> Iterator[None]:
    """GPU-only code runs on the CPU. Unless `weightless` is off, large tensors take no memory.

    A weightless tensor is of no use outside the block.
    """
    with cpu_as_gpu(may_start_gpu=True):
        if not weightless:
            yield
            return
        sparing = Sparing(costs.BUILDING, _note_read)
        with (
            _gaps.set_to([]),
            sparing.running(),
            _Exports(sparing),
            replaced((torch, "save", _refusing_stand_ins(torch.save))),
        ):
            yield


def gaps_in_building() -> list[Unchecked]:
    """Where made-up values have left for Python in this thread's environment."""
    return list(_gaps.value)


def _note_read() -> None:
    # Torch's own initialisers test what they have drawn, and keep nothing of it.
    asker = caller_of_torch()
    if asker is not None and not is_internal(asker.file) and not _is_called_by_fxlint():
        detail = "a value read from a large tensor before the forward pass is made up"
        _gaps.value.append(Unchecked.at(asker, "scalar", detail))


def _is_called_by_fxlint() -> bool:
    """Whether the code just outside the modes that handle the running op is ours."""
    modes = ("__torch_dispatch__", "__torch_function__")
    frames = dropwhile(lambda frame: frame.f_code.co_name not in modes, outwards(sys._getframe(1)))
    caller = next((frame for frame in frames if frame.f_code.co_name not in (*modes, "__call__")), None)
    return caller is not None and module_of(caller).startswith("fxlint.")


class _Exports(TorchFunctionMode):
    """Gives a weightless tensor memory before NumPy or Python reads it, which no op would show."""

    def __init__(self, sparing: Sparing) -> None:
        super().__init__()
        self._sparing = sparing

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(func, "__name__", "") in _EXPORTS and not listener.value and is_made_up(args[0]):
            self._sparing.note_read()
            with without_modes():
                give_values(args[0])
        return func(*args, **(kwargs or {}))


def _refusing_stand_ins(save: Callable[..., None]) -> Callable[..., None]:
    @wraps(save)
    def checked(obj: Any, *args: Any, **kwargs: Any) -> None:
        tensors = owned_tensors(obj).items() if isinstance(obj, torch.nn.Module) else tensors_in(obj)
        if any(is_made_up(tensor) for _, tensor in tensors):
            raise RuntimeError(
                "fxlint keeps no values for large tensors, so torch.save would write wrong ones; "
                'move the call under `if __name__ == "__main__":`'
            )
        save(obj, *args, **kwargs)

    return checked
