"""Running op by op what torch would compile, trace or fuse, so that each op in it is seen."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, wraps
from typing import Any

import torch

from fxlint.capture.core.higher_order import inlining_higher_order_ops
from fxlint.capture.core.torchscript import following_scripts
from fxlint.torch_compat.dispatch import plain_torch
from fxlint.torch_compat.interop import load_dynamo
from fxlint.torch_compat.patches import PerThread, Shared, replaced

_is_on = PerThread(False)


@contextmanager
def without_compiling() -> Iterator[None]:
    """Covers `torch.compile`, higher-order ops such as `torch.cond`, and TorchScript."""
    # If dynamo is not loaded, nothing is compiled yet, and loading it would take seconds.
    is_loaded = "torch._dynamo" in sys.modules
    with _eager() if is_loaded else _eager_on_demand(), _patched(), _is_on.set_to(True):
        yield


@contextmanager
def _eager() -> Iterator[None]:
    # The shared stance outlasts blocks that overlap. This one holds even inside a block that has set another.
    with _eager_stance(), torch.compiler.set_stance("force_eager"):
        yield


@contextmanager
def _patching() -> Iterator[None]:
    with inlining_higher_order_ops(), following_scripts(lambda: _is_on.value):
        yield


@contextmanager
def _eager_from_first_compile() -> Iterator[None]:
    """Most higher-order ops start with `torch.compile`, which may be the first thing to load dynamo."""
    original = torch.compile
    with ExitStack() as undo:

        @cache
        def force_eager() -> None:
            with plain_torch():
                load_dynamo()
            undo.enter_context(_eager())

        @wraps(original)
        def compile_(*args: Any, **kwargs: Any) -> Any:
            if _is_on.value:
                force_eager()
            return original(*args, **kwargs)

        undo.enter_context(replaced((torch, "compile", compile_)))
        yield


_patched, _eager_on_demand = Shared(_patching), Shared(_eager_from_first_compile)
_eager_stance = Shared(lambda: torch.compiler.set_stance("force_eager"))
