"""Autocast on a CPU with the cast policy of a GPU, which is the one that people train with."""

from __future__ import annotations

import ast
import inspect
import sys
import textwrap
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import wraps
from types import FrameType
from typing import Any

import torch
from torch.amp import autocast_mode

from fxlint.torch_compat.dispatch import Op, map_leaves
from fxlint.torch_compat.patches import Shared, replaced

# The lists of `ATen/autocast_mode.h`, less the ops that the CPU's policy treats alike.
_TO_LOWER = (
    "addmv addr einsum mv chain_matmul linalg_multi_dot lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell"
)
_TO_SINGLE = """
    acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow.Tensor_Scalar
    pow.Tensor_Tensor pow.Scalar softplus layer_norm native_layer_norm rms_norm group_norm frobenius_norm.dim
    nuclear_norm nuclear_norm.dim cosine_similarity dist pdist renorm logsumexp upsample_nearest1d
    upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d
    _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d _upsample_bilinear2d_aa
    upsample_trilinear3d
    upsample_bicubic2d _upsample_bicubic2d_aa softmax.int log_softmax.int cumprod cumsum linalg_vector_norm
    linalg_matrix_norm linalg_matrix_norm.str_ord sum sum.dim_IntList norm.Scalar norm.ScalarOpt_dim
"""
_TO_WIDEST = "addcdiv addcmul atan2 bilinear cross dot vdot index_put tensordot scatter_add"

_POLICY = "CUDA's autocast policy on the CPU"
_LEFT_OFF = 'that an `autocast("cuda")` from before the check is off'

_one_at_a_time = threading.RLock()
_thread = threading.local()


def _kernel(op: Op, choose: Callable[[list[torch.dtype]], torch.dtype]) -> Callable[..., Any]:
    thread = threading.get_ident()

    def is_eligible(value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value.is_floating_point() and value.dtype != torch.float64

    def kernel(*args: Any, **kwargs: Any) -> Any:
        dtypes: list[torch.dtype] = []
        map_leaves(lambda value: dtypes.append(value.dtype) if is_eligible(value) else None, args)
        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)):
            if dtypes and threading.get_ident() == thread:
                dtype = choose(dtypes)
                args = map_leaves(lambda value: value.to(dtype) if is_eligible(value) else value, args)
            return op(*args, **kwargs)

    return kernel


@contextmanager
def _cuda_policy() -> Iterator[None]:
    policies: dict[str, Callable[[list[torch.dtype]], torch.dtype]] = {
        _TO_LOWER: lambda _: torch.get_autocast_dtype("cpu"),
        _TO_SINGLE: lambda _: torch.float32,
        _TO_WIDEST: lambda dtypes: (
            torch.float32 if torch.float32 in dtypes else torch.get_autocast_dtype("cpu")
        ),
    }
    with _one_at_a_time, torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Torch warns when a kernel is replaced.
            for names, choose in policies.items():
                for name in names.split():
                    packet, _, overload = name.partition(".")
                    op = getattr(getattr(torch.ops.aten, packet), overload or "default")
                    library.impl(op, _kernel(op, choose), "AutocastCPU")
        # Not every CPU has oneDNN's float16 kernels, and its LSTM raises without them.
        uses_onednn = torch._C._get_mkldnn_enabled()
        torch._C._set_mkldnn_enabled(False)
        try:
            yield
        finally:
            torch._C._set_mkldnn_enabled(uses_onednn)


@dataclass
class _Redirection:
    note: Callable[[str], None]
    cleanup: ExitStack
    has_policy: bool = False
    remade: list[torch.autocast] = field(default_factory=list)
    cuda_before: list[tuple[bool, torch.dtype]] = field(default_factory=list)

    def use(self) -> None:
        # It stays after the block, since a checkpointed region runs again in the backward pass.
        if not self.has_policy:
            self.cleanup.enter_context(_cuda_policy())
            self.has_policy = True
        self.note(_POLICY)


def _redirection() -> _Redirection | None:
    return getattr(_thread, "redirection", None)


@contextmanager
def _redirecting_blocks() -> Iterator[None]:
    block = torch.autocast
    initialise, enter, leave, cast = block.__init__, block.__enter__, block.__exit__, autocast_mode._cast

    @wraps(initialise)
    def on_cpu(self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        self.is_for_cuda = device_type == "cuda" and _redirection() is not None
        if self.is_for_cuda:
            device_type, dtype = "cpu", dtype or torch.get_autocast_dtype("cuda")
        initialise(self, device_type, dtype, *args, **kwargs)

    @wraps(enter)
    def enter_both(self: Any) -> Any:
        """CUDA's own switches follow the CPU's, for the code that asks `torch.is_autocast_enabled()`."""
        if (redirection := _redirection()) and self.device == "cuda" and not torch.cuda.is_available():
            # It was made earlier, and torch turned it off then. Only its source says what was meant.
            is_enabled = _is_written_enabled(sys._getframe(1))
            redirection.note(_POLICY if is_enabled is not None else _LEFT_OFF)
            redirection.remade.append(block("cuda", self.fast_dtype, bool(is_enabled)))
            return enter_both(redirection.remade[-1])
        if redirection and self.device == "cpu":
            redirection.cuda_before.append(
                (torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda"))
            )
            if (is_for_cuda := getattr(self, "is_for_cuda", False)) and self._enabled:
                redirection.use()
            if is_for_cuda or torch.is_autocast_enabled("cuda"):
                _set_cuda(self._enabled, self.fast_dtype)
        return enter(self)  # type: ignore[no-untyped-call,unused-ignore]

    @wraps(leave)
    def leave_both(self: Any, *details: Any) -> Any:
        if (redirection := _redirection()) and self.device == "cuda" and redirection.remade:
            return leave_both(redirection.remade.pop(), *details)
        if redirection and self.device == "cpu" and redirection.cuda_before:
            _set_cuda(*redirection.cuda_before.pop())
        return leave(self, *details)

    def cast_inputs(value: Any, device_type: str, dtype: torch.dtype) -> Any:
        return cast(value, "cpu" if device_type == "cuda" and _redirection() else device_type, dtype)

    with replaced(
        (block, "__init__", on_cpu),
        (block, "__enter__", enter_both),
        (block, "__exit__", leave_both),
        (autocast_mode, "_cast", cast_inputs),
    ):
        yield


def _is_written_enabled(entering: FrameType) -> bool | None:
    """What the `@autocast(...)` that this frame applies says, if its source has it as a literal."""
    try:
        definition = ast.parse(textwrap.dedent(inspect.getsource(entering.f_locals["func"]))).body[0]
    except (KeyError, OSError, TypeError, SyntaxError):
        return None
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
def cuda_autocast_on_cpu(note: Callable[[str], None] = lambda _: None) -> Iterator[None]:
    """This thread's `autocast("cuda")` blocks apply to CPU tensors, with CUDA's cast policy.

    `note` is told what a report should list as assumed.
    """
    if _redirection() is not None:
        yield
        return
    with _redirected_blocks(), ExitStack() as cleanup:
        _thread.redirection = _Redirection(note, cleanup)
        try:
            yield
        finally:
            _thread.redirection = None


@contextmanager
def autocast_as_on_gpu(dtype: torch.dtype) -> Iterator[None]:
    """Autocast CPU tensors as CUDA would. The program's own `autocast("cuda", ...)` blocks apply too."""
    with cuda_autocast_on_cpu(), torch.autocast("cuda", dtype):
        yield
