"""A narrow copy of a model that takes no memory: each op gets its weights cast as it runs."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from fxlint.errors import TargetError
from fxlint.precision.plan import Casts, narrowed_tensors
from fxlint.torch_compat.dispatch import DispatchMode, Op, map_leaves, tensors_among


class Shell:
    """A narrow weight is a placeholder with its dtype and shape, since models read those."""

    def __init__(self, model: nn.Module, casts: Casts) -> None:
        self.casts = casts
        self._sources: dict[int, nn.Parameter] = {}
        frozen = {
            id(each): nn.Parameter(each.detach(), requires_grad=False)
            for each in torch.nn.Module.parameters(model)
        }
        try:
            self.model = copy.deepcopy(model, frozen).eval()
        except (TypeError, RuntimeError) as error:
            raise TargetError(
                f"a plan is tried on a copy of the model, which cannot be made: {error}"
            ) from error
        self.modules = dict(self.model.named_modules())
        for path in casts.narrow:
            for tensor in narrowed_tensors(self.modules[path], casts):
                self._narrow(tensor)
        casts.hook(self.model)

    @property
    def sources(self) -> list[nn.Parameter]:
        return list(self._sources.values())

    def widen(self, path: str, original: nn.Module) -> None:
        module = self.modules[path]
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            self._sources.pop(id(tensor), None)
            given = getattr(original, name).detach()
            tensor.data = given if isinstance(tensor, nn.Parameter) else given.clone()

    @contextmanager
    def running(self) -> Iterator[None]:
        # The fused transformer layers would hide their parts.
        was_fast = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            with torch.no_grad(), _Filling(self):
                yield
        finally:
            torch.backends.mha.set_fastpath_enabled(was_fast)

    def filled(self, func: Op, args: Any, kwargs: dict[str, Any]) -> Any:
        dtype = self.casts.dtype
        if not any(id(each) in self._sources for each in tensors_among(*args, *kwargs.values())):
            return func(*args, **kwargs)
        if func is torch.ops.aten.embedding.default:  # Only the rows that are looked up need the cast.
            return func(self._sources[id(args[0])], *args[1:], **kwargs).to(args[0].dtype)

        def real(leaf: Any) -> Any:
            return self._sources[id(leaf)].to(dtype).to(leaf.dtype) if id(leaf) in self._sources else leaf

        args, kwargs = map_leaves(real, (args, kwargs))
        return func(*args, **kwargs)

    def _narrow(self, tensor: torch.Tensor) -> None:
        dtype = torch.float32 if self.casts.is_for_storage else self.casts.dtype
        if not isinstance(tensor, nn.Parameter):
            tensor.data = tensor.data.to(dtype)
        elif id(tensor) not in self._sources:
            self._sources[id(tensor)] = nn.Parameter(tensor.detach(), requires_grad=False)
            tensor.data = torch.zeros((), dtype=dtype, device=tensor.device).expand(tensor.shape)


class _Filling(DispatchMode):
    def __init__(self, shell: Shell) -> None:
        super().__init__()
        self._shell = shell

    def __torch_dispatch__(self, func: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._shell.filled(func, args, kwargs or {})
