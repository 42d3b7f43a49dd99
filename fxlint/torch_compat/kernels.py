"""Running an op's own kernel, and choosing kernels that exist in float64."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from fxlint.torch_compat.dispatch import Op


def run_kernel(op: Op, device: torch.device, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Skip the dispatch modes for this op alone, so that they see the ops that its kernel calls."""
    key = getattr(torch._C.DispatchKey, torch._C._dispatch_key_for_device(device.type))
    return op.redispatch(torch._C.DispatchKeySet(key), *args, **kwargs)


def argument_names(op: Op) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


@contextmanager
def unfused_kernels(devices: set[str]) -> Iterator[None]:
    """Have composite ops avoid the fused kernels that lack float64: oneDNN's, and attention on a GPU."""
    uses_onednn = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        if devices <= {"cpu"}:
            yield
        else:
            with sdpa_kernel(SDPBackend.MATH):
                yield
    finally:
        torch._C._set_mkldnn_enabled(uses_onednn)


def without_function_modes() -> AbstractContextManager[Any]:
    """Run torch calls that no `__torch_function__` sees."""
    return torch._C.DisableTorchFunction()  # type: ignore[no-any-return,unused-ignore]


def is_zero_tensor(tensor: torch.Tensor) -> bool:
    """Whether this is autograd's tensor of zeros that has no memory."""
    return bool(tensor._is_zerotensor())
