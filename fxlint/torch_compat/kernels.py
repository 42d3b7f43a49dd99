"""Running an op's own kernel, and switching off what would stand in for it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from fxlint.torch_compat.dispatch import Op


def run_kernel(op: Op, device: torch.device, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Skip the dispatch modes for this op alone, so that they see the ops that its kernel calls."""
    key = getattr(torch._C.DispatchKey, torch._C._dispatch_key_for_device(device.type))
    return op.redispatch(torch._C.DispatchKeySet(key), *args, **kwargs)


def argument_names(op: Op) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


@contextmanager
def without_onednn() -> Iterator[None]:
    """`torch.backends.mkldnn.flags` would reset the other switches too."""
    was_enabled = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_mkldnn_enabled(was_enabled)


def without_function_modes() -> AbstractContextManager[Any]:
    """Run torch calls that no `__torch_function__` sees."""
    return torch._C.DisableTorchFunction()  # type: ignore[no-any-return,unused-ignore]


def is_zero_tensor(tensor: torch.Tensor) -> bool:
    """Whether this is autograd's tensor of zeros that has no memory."""
    return bool(tensor._is_zerotensor())
