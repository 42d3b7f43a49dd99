"""CUDA autocast's cast policy, as kernels for CPU tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch

from fxlint.torch_compat.dispatch import describe, map_leaves, plain_torch
from fxlint.torch_compat.half_kernels import half_dtypes_in, half_spectra, half_totals, rounded, widened
from fxlint.torch_compat.kernels import Intercepted, Kernel, intercepting, registered_for, without_onednn
from fxlint.torch_compat.patches import PerThread, Shared

# The lists of `ATen/autocast_mode.h`, less the ops that the CPU's policy treats alike.
_TO_LOWER = """
    _convolution convolution addmv addr einsum mv chain_matmul linalg_multi_dot lstm_cell gru_cell
    rnn_tanh_cell rnn_relu_cell _thnn_fused_lstm_cell _thnn_fused_gru_cell cudnn_convolution
    cudnn_convolution_transpose _scaled_dot_product_flash_attention
"""
_TO_SINGLE = """
    acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow.Tensor_Scalar
    pow.Tensor_Tensor pow.Scalar softplus layer_norm native_layer_norm rms_norm group_norm frobenius_norm.dim
    nuclear_norm nuclear_norm.dim cosine_similarity dist pdist renorm logsumexp upsample_nearest1d
    upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d
    _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d _upsample_bilinear2d_aa
    upsample_trilinear3d upsample_bicubic2d _upsample_bicubic2d_aa norm.Scalar norm.ScalarOpt_dim
"""
_TO_SINGLE_UNLESS_TOLD = """
    prod prod.dim_int softmax.int log_softmax.int cumprod cumsum linalg_vector_norm linalg_matrix_norm
    linalg_matrix_norm.str_ord sum sum.dim_IntList
"""
_TO_WIDEST = "addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add"
_BANNED = "binary_cross_entropy"

# CUDA autocast leaves these alone. The first have no 16-bit kernel there, and the second only at some sizes.
_WITHOUT_HALF_KERNEL = """
    _lu_with_info cholesky cholesky_inverse cholesky_solve ctc_loss.IntList ctc_loss.Tensor geqrf inverse
    linalg_cholesky linalg_cholesky_ex linalg_cond linalg_cond.p_str linalg_det linalg_eig linalg_eigh
    linalg_eigvals linalg_eigvalsh linalg_householder_product linalg_inv linalg_inv_ex linalg_lstsq
    linalg_lu_factor linalg_matrix_rank linalg_matrix_rank.atol_rtol_float linalg_matrix_rank.atol_rtol_tensor
    linalg_matrix_rank.tol_tensor linalg_pinv linalg_pinv.atol_rtol_float linalg_pinv.atol_rtol_tensor
    linalg_qr linalg_slogdet linalg_solve linalg_solve_ex linalg_solve_triangular linalg_svd linalg_svdvals
    linalg_tensorinv linalg_tensorsolve logdet lu_solve nanquantile nanquantile.scalar orgqr ormqr pinverse
    polar qr quantile quantile.scalar svd triangular_solve
"""
_TRANSFORMS = [
    *(f"fft_{kind}fft{axes}" for kind in ("", "i", "r", "ir", "h", "ih") for axes in ("", "2", "n")),
    "stft",
    "stft.center",
]

_user: PerThread[_User | None] = PerThread(None)


@dataclass(frozen=True)
class Refusal:
    """An op that raises under CUDA autocast."""

    op: str
    reason: str
    """`banned`, `no kernel`, `size` (of an FFT) or `mixed` (16-bit dtypes)."""
    dtype: str


@dataclass(frozen=True)
class _User:
    refuse: Callable[[Refusal], None]
    cleanup: ExitStack


def _is_eligible(value: Any) -> bool:
    if not isinstance(value, torch.Tensor):
        return False
    return value.is_cpu and value.is_floating_point() and value.dtype != torch.float64


def _cast(call: Intercepted, dtype: torch.dtype) -> Any:
    return call.again_with(map_leaves(lambda each: each.to(dtype) if _is_eligible(each) else each, call.args))


def _refuse(call: Intercepted, reason: str, dtype: torch.dtype) -> Any:
    """Report the op, and run it in float32 as a repair would, so that what follows is still seen."""
    if torch.is_autocast_enabled("cuda"):  # Or else the block is one that the program wrote for the CPU.
        _this_user().refuse(Refusal(describe(call.op).name, reason, str(dtype).removeprefix("torch.")))
    return call.again_with(widened(call.args))


def _to_lower(call: Intercepted) -> Any:
    return _cast(call, torch.get_autocast_dtype("cpu"))


def _to_single(call: Intercepted) -> Any:
    return _cast(call, torch.float32)


def _to_single_unless_told(call: Intercepted) -> Any:
    return _to_single(call) if call.argument("dtype") is None else call.again_with(call.args)


def _to_widest(call: Intercepted) -> Any:
    """Torch goes through the arguments in order, and raises at the other 16-bit dtype before a float32."""
    lower = torch.get_autocast_dtype("cpu")
    required = call.args[:3] if describe(call.op).name == "bilinear" else call.args  # Less its bias.
    other = next((each.dtype for each in required if _is_eligible(each) and each.dtype != lower), lower)
    if torch.float32 in (lower, other):
        return _to_single(call)
    return _cast(call, lower) if other == lower else _refuse(call, "mixed", other)


def _banned(call: Intercepted) -> Any:
    return _refuse(call, "banned", call.args[0].dtype)


def _without_half_kernel(call: Intercepted) -> Any:
    dtypes = half_dtypes_in(call)
    return _refuse(call, "no kernel", dtypes[0]) if dtypes else call.fall_through()


def _transform(call: Intercepted) -> Any:
    dtypes = half_dtypes_in(call)
    if len(dtypes) < len(call.tensors):  # A float32 window takes the signal up with it.
        return call.fall_through()
    if not _has_transform(dtypes[0]):
        return _refuse(call, "no kernel", dtypes[0])
    if any(isinstance(size, int) and size & (size - 1) for size in _signal_sizes(call)):
        return _refuse(call, "size", dtypes[0])
    _this_user().cleanup.enter_context(half_spectra())
    return rounded(call.again_with(widened(call.args)), dtypes[0])


@cache
def _has_transform(dtype: torch.dtype) -> bool:
    """Meta tensors pass the same test of their dtype as CUDA's."""
    try:
        with plain_torch(), torch._C._DisableAutocast():
            torch.fft.fft(torch.empty(2, dtype=dtype, device="meta"))
    except RuntimeError:
        return False
    return True


def _signal_sizes(call: Intercepted) -> list[Any]:
    if n_fft := call.argument("n_fft"):
        return [n_fft]
    shape, axes, asked = call.args[0].shape, call.argument("dim"), call.argument("s")
    if isinstance(axes, int):
        axes, asked = [axes], [call.argument("n")]
    axes = axes or range(-len(asked or shape), 0)
    sizes = [shape[axis] for axis in axes]
    if sizes and describe(call.op).name.startswith(("fft_irfft", "fft_hfft")):
        sizes[-1] = 2 * (sizes[-1] - 1)
    pairs = zip(sizes, asked or [None] * len(sizes), strict=False)
    return [own if size in (None, -1) else size for own, size in pairs]


def _this_user() -> _User:
    assert _user.value is not None
    return _user.value


def _for_users(kernel: Kernel, call: Intercepted) -> Any:
    return kernel(call) if _user.value else call.as_before()


@cache
def _kernels() -> dict[str, Kernel]:
    on_cpu, on_cuda = registered_for("AutocastCPU"), registered_for("AutocastCUDA")
    kernels: dict[str, Kernel] = dict.fromkeys(on_cpu - on_cuda, Intercepted.fall_through)
    kernels |= dict.fromkeys(_WITHOUT_HALF_KERNEL.split(), _without_half_kernel)
    kernels |= dict.fromkeys(_TRANSFORMS, _transform)
    for names, kernel in (
        (_TO_LOWER, _to_lower),
        (_TO_SINGLE, _to_single),
        (_TO_SINGLE_UNLESS_TOLD, _to_single_unless_told),
        (_TO_WIDEST, _to_widest),
        (_BANNED, _banned),
    ):
        kernels |= dict.fromkeys(on_cuda.intersection(names.split()), kernel)
    return {name: partial(_for_users, kernel) for name, kernel in kernels.items() if _exists(name)}


def _exists(name: str) -> bool:
    """Releases of torch drop deprecated ops."""
    return bool(torch._C._dispatch_has_kernel(f"aten::{name}"))


@contextmanager
def _installing() -> Iterator[None]:
    with (
        intercepting("AutocastCPU", _kernels()),
        intercepting("AutocastCUDA", {_BANNED: partial(_for_users, _banned)}),
        half_totals(),
        without_onednn(),  # Not every CPU has oneDNN's float16 kernels, and its LSTM raises without them.
    ):
        yield


_installed = Shared(_installing)


@contextmanager
def cuda_cast_policy(refuse: Callable[[Refusal], None]) -> Iterator[None]:
    """On this thread, CPU autocast casts as CUDA's does. `refuse` is told where that one would raise."""
    with _installed(), ExitStack() as cleanup, _user.set_to(_User(refuse, cleanup)):
        yield
