"""`autocast("cuda")` blocks that apply to CPU tensors too."""

from __future__ import annotations

import ast
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import wraps
from types import FrameType
from typing import Any

import torch
from torch.amp import autocast_mode

from fxlint.source.frames import line_of, module_of
from fxlint.source.syntax import definition_of
from fxlint.torch_compat.cast_policy import Refusal, cuda_cast_policy
from fxlint.torch_compat.patches import PerThread, Shared, replaced

_POLICY = "CUDA's autocast policy on the CPU"
_LEFT_OFF = 'that an `autocast("cuda")` from before the check is off'

_redirection: PerThread[_Redirection | None] = PerThread(None)


@dataclass
class _Redirection:
    note: Callable[[str], None]
    refuse: Callable[[Refusal], None]
    cleanup: ExitStack
    has_policy: bool = False
    entered: list[tuple[torch.autocast, torch.autocast, bool, torch.dtype]] = field(default_factory=list)
    """Each open block, the CPU's block that runs for it, and CUDA's two switches as they were before."""

    def use(self) -> None:
        # It stays after the block, since a checkpointed region runs again in the backward pass.
        if not self.has_policy:
            self.cleanup.enter_context(cuda_cast_policy(self.refuse))
            self.has_policy = True
        self.note(_POLICY)


@contextmanager
def _redirecting_blocks() -> Iterator[None]:
    block = torch.autocast
    initialise, enter, leave, cast = block.__init__, block.__enter__, block.__exit__, autocast_mode._cast

    @wraps(initialise)
    def keep_enabled(self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        """Torch turns a CUDA block off where there is no GPU, so it is made as the CPU's."""
        if _redirection.value is None or not _means_cuda(device_type, sys._getframe(1)):
            return initialise(self, device_type, dtype, *args, **kwargs)
        initialise(self, "cpu", torch.float16, *args, **kwargs)
        self.device, self.is_as_written = "cuda", True
        self.fast_dtype = dtype or torch.get_autocast_dtype("cuda")
        return None

    @wraps(enter)
    def enter_both(self: Any) -> Any:
        """CUDA's own switches are set too, for tensors on a GPU and for `torch.is_autocast_enabled()`."""
        redirection = _redirection.value
        if redirection is None or self.device not in ("cpu", "cuda"):
            return enter(self)  # type: ignore[no-untyped-call,unused-ignore]
        before, on_cpu = (torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")), self
        if self.device == "cuda":
            is_enabled = self._enabled
            if not (is_enabled or hasattr(self, "is_as_written")):
                # It was made earlier, and torch may have turned it off. Only its source says what was meant.
                is_enabled = _is_written_enabled(sys._getframe(1))
            if is_enabled:
                redirection.use()
            elif is_enabled is None:
                redirection.note(_LEFT_OFF)
            on_cpu = block("cpu", torch.float16, bool(is_enabled), self._cache_enabled)
            on_cpu.fast_dtype = self.fast_dtype  # Only CUDA's block accepts float32.
        # A block for the CPU may take its device from a tensor that stands for one on a GPU.
        if self.device == "cuda" or (before[0] and not torch.cuda.is_initialized()):
            _set_cuda(on_cpu._enabled, on_cpu.fast_dtype)
        redirection.entered.append((self, on_cpu, *before))
        enter(on_cpu)  # type: ignore[no-untyped-call,unused-ignore]
        return self

    @wraps(leave)
    def leave_both(self: Any, *details: Any) -> Any:
        entered = redirection.entered if (redirection := _redirection.value) else []
        for position in reversed(range(len(entered))):
            if entered[position][0] is self:
                _, on_cpu, was_enabled, dtype = entered.pop(position)
                _set_cuda(was_enabled, dtype)
                return leave(on_cpu, *details)
        return leave(self, *details)

    def cast_inputs(value: Any, device_type: str, dtype: torch.dtype) -> Any:
        if device_type == "cuda" and _redirection.value:
            value = cast(value, "cpu", dtype)
        return cast(value, device_type, dtype)

    with replaced(
        (block, "__init__", keep_enabled),
        (block, "__enter__", enter_both),
        (block, "__exit__", leave_both),
        (autocast_mode, "_cast", cast_inputs),
    ):
        yield


def _means_cuda(device_type: str, caller: FrameType) -> bool:
    """`autocast(x.device.type)` does, where the model is on a GPU."""
    if device_type != "cpu" or torch.cuda.is_initialized():
        return device_type == "cuda"
    is_library = module_of(caller).startswith(("torch.", "fxlint."))
    return not is_library and ".device.type" in line_of(caller)


def _is_written_enabled(entering: FrameType) -> bool | None:
    """What the `@autocast(...)` that this frame applies says, if its source has it as a literal."""
    definition = definition_of(entering.f_locals.get("func"))
    for call in getattr(definition, "decorator_list", ()):
        if isinstance(call, ast.Call) and ast.unparse(call.func).endswith("autocast"):
            # `torch.cuda.amp.autocast` takes it first, and `torch.autocast` third.
            names_device = isinstance(getattr(next(iter(call.args), None), "value", None), str)
            given = [each.value for each in call.keywords if each.arg in ("enabled", None)]
            flag = next(iter(given + (call.args[2:] if names_device else call.args)), ast.Constant(True))
            return bool(flag.value) if isinstance(flag, ast.Constant) else None
    return None


def _set_cuda(is_enabled: bool, dtype: torch.dtype) -> None:
    torch.set_autocast_enabled("cuda", is_enabled)
    torch.set_autocast_dtype("cuda", dtype)


_redirected_blocks = Shared(_redirecting_blocks)


@contextmanager
def cuda_autocast_on_cpu(note: Callable[[str], None], refuse: Callable[[Refusal], None]) -> Iterator[None]:
    """This thread's `autocast("cuda")` blocks apply to CPU tensors, with CUDA's cast policy.

    `note` is told what a report should list as assumed, and `refuse` of each op that CUDA would not run.
    """
    if _redirection.value is not None:
        yield
        return
    with (
        _redirected_blocks(),
        ExitStack() as cleanup,
        _redirection.set_to(_Redirection(note, refuse, cleanup)),
    ):
        yield
