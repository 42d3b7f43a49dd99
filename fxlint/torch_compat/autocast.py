"""Autocast on a CPU with the cast policy of a GPU, which is the one that people train with."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch

from fxlint.torch_compat.dispatch import Op, map_leaves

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

_one_at_a_time = threading.RLock()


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
def autocast_as_on_gpu(dtype: torch.dtype) -> Iterator[None]:
    """Autocast CPU tensors as CUDA would. The program's own `autocast("cuda", ...)` blocks apply too."""
    policies: dict[str, Callable[[list[torch.dtype]], torch.dtype]] = {
        _TO_LOWER: lambda _: torch.get_autocast_dtype("cpu"),
        _TO_SINGLE: lambda _: torch.float32,
        _TO_WIDEST: lambda dtypes: (
            torch.float32 if torch.float32 in dtypes else torch.get_autocast_dtype("cpu")
        ),
    }
    initialise, thread = torch.autocast.__init__, threading.get_ident()

    def on_cpu(self: torch.autocast, device_type: str, *args: Any, **kwargs: Any) -> None:
        is_redirected = device_type == "cuda" and threading.get_ident() == thread
        initialise(self, "cpu" if is_redirected else device_type, *args, **kwargs)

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
            with mock.patch.object(torch.autocast, "__init__", on_cpu), torch.autocast("cpu", dtype):
                yield
        finally:
            torch._C._set_mkldnn_enabled(uses_onednn)
