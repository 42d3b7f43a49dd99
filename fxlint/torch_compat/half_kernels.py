"""The 16-bit kernels that CUDA has and the CPU lacks, computed in float32 and then rounded."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from fxlint.torch_compat.dispatch import map_leaves
from fxlint.torch_compat.kernels import Intercepted, intercepting
from fxlint.torch_compat.patches import Shared

_WIDER = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.complex32: torch.complex64}
_TOTALS = "avg_pool3d avg_pool3d_backward trace"
_ON_SPECTRA = "angle cos div.Tensor exp log pow.Tensor_Scalar rsqrt sigmoid sin sqrt sum.dim_IntList tanh"


def half_dtypes_in(call: Intercepted) -> list[torch.dtype]:
    return [each.dtype for each in call.tensors if each.dtype in _WIDER]


def widened(args: Any) -> Any:
    def widen(value: Any) -> Any:
        is_half = isinstance(value, torch.Tensor) and value.dtype in _WIDER
        return value.to(_WIDER[value.dtype]) if is_half else value

    return map_leaves(widen, args)


def rounded(result: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """In the precision of `dtype`, whether real or complex. There is no complex bfloat16."""
    if result.is_complex():
        return result if dtype is torch.bfloat16 else result.to(torch.complex32)
    return result.to(dtype.to_real())


def _total(call: Intercepted) -> Any:
    if not (dtypes := half_dtypes_in(call)):
        return call.as_before()
    return rounded(call.op(*widened(call.args), **call.kwargs), dtypes[0])


def _with_tensor_divisor(call: Intercepted) -> Intercepted:
    """The number in `x / 2` arrives as a number, and the kernel that was replaced takes only tensors."""
    if call.op is not torch.ops.aten.div.Tensor or len(call.tensors) != 1:
        return call
    dtype = torch.result_type(*call.args)
    dtype = _WIDER.get(dtype, dtype) if call.tensors[0].dim() else dtype
    args = [each if isinstance(each, torch.Tensor) else torch.tensor(each, dtype=dtype) for each in call.args]
    return replace(call, args=tuple(args))


def _on_spectrum(call: Intercepted) -> Any:
    if torch.complex32 not in half_dtypes_in(call):
        return _with_tensor_divisor(call).as_before()
    asked = call.kwargs.get("dtype")
    kwargs = call.kwargs | {"dtype": _WIDER.get(asked, asked)} if asked else call.kwargs
    result = call.op(*widened(call.args), **kwargs)
    dtype = asked or torch.result_type(call.args[0], call.args[len(call.tensors) - 1])
    return rounded(result, dtype) if dtype in _WIDER else result


half_totals = Shared(partial(intercepting, "CPU", dict.fromkeys(_TOTALS.split(), _total)))
half_spectra = Shared(partial(intercepting, "CPU", dict.fromkeys(_ON_SPECTRA.split(), _on_spectrum)))
"""Arithmetic on complex32, which is what an FFT of float16 gives."""
