"""ATen kernels: running one directly, and putting Python functions in their place."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from fxlint.torch_compat.dispatch import Op


def run_kernel(op: Op, device: torch.device, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Skip the dispatch modes for this op alone, so that they see the ops that its kernel calls."""
    key = getattr(torch._C.DispatchKey, torch._C._dispatch_key_for_device(device.type))
    return op.redispatch(torch._C.DispatchKeySet(key), *args, **kwargs)


@contextmanager
def without_onednn() -> Iterator[None]:
    """`torch.backends.mkldnn.flags` would reset the other switches too."""
    was_enabled = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_mkldnn_enabled(was_enabled)


def is_zero_tensor(tensor: torch.Tensor) -> bool:
    """Whether this is autograd's tensor of zeros that has no memory."""
    return bool(tensor._is_zerotensor())


@dataclass(frozen=True)
class Intercepted:
    """One call of an op, caught at a dispatch key."""

    op: Op
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    _key: Any
    _keys: Any
    _original: Any

    @property
    def tensors(self) -> list[torch.Tensor]:
        items = (each for arg in self.args for each in (arg if isinstance(arg, list | tuple) else [arg]))
        return [each for each in items if isinstance(each, torch.Tensor)]

    def argument(self, name: str) -> Any:
        """Its value or its default, or None if the op has no such argument."""
        for position, each in enumerate(self.op._schema.arguments):
            if each.name == name:
                is_positional = position < len(self.args)
                return self.args[position] if is_positional else self.kwargs.get(name, each.default_value)
        return None

    def as_before(self) -> Any:
        """Run the kernel that was replaced."""
        if self._original is None:
            return self.fall_through()
        return self._original.call_boxed(self._keys, *self.args, **self.kwargs)

    def fall_through(self) -> Any:
        """Go on as if the op had no kernel for this key. The ops that it calls still meet theirs."""
        return self.op.redispatch(self._keys.remove(self._key), *self.args, **self.kwargs)

    def again_with(self, args: Any) -> Any:
        """Call the op on other arguments, with this key off."""
        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(self._key)):
            return self.op(*args, **self.kwargs)


Kernel = Callable[[Intercepted], Any]


def op_named(name: str) -> Op:
    packet, _, overload = name.partition(".")
    op: Op = getattr(getattr(torch.ops.aten, packet), overload or "default")
    return op


def registered_for(key: str) -> set[str]:
    """The ATen ops that have a kernel for a dispatch key, such as `sum.dim_IntList`."""
    names = torch._C._dispatch_get_registrations_for_dispatch_key(key)
    return {name.removeprefix("aten::") for name in names if name.startswith("aten::")}


@contextmanager
def intercepting(key: str, kernels: Mapping[str, Kernel]) -> Iterator[None]:
    """Replace the kernels of some ops for a dispatch key. This holds for the whole process."""
    dispatch_key = getattr(torch._C.DispatchKey, key)

    def bound(op: Op, kernel: Kernel) -> Callable[..., Any]:
        has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)
        original = torch.library.get_kernel(op, key) if has_kernel else None
        return lambda keys, *args, **kwargs: kernel(
            Intercepted(op, args, kwargs, dispatch_key, keys, original)
        )

    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Torch warns when a kernel is replaced.
            for name, kernel in kernels.items():
                library.impl(op := op_named(name), bound(op, kernel), key, with_keyset=True)
        yield
