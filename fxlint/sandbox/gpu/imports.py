"""Answers `import flash_attn` and `import xformers` where they are not installed, or cannot be loaded.

Only the `import` statement gets a stand-in, and none enters `sys.modules`. So a library that looks for
the package first, as transformers does, finds nothing and uses its own fallback. A package that does load
keeps its own code, and only its kernels are replaced.
"""

from __future__ import annotations

import builtins
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, wraps
from types import FunctionType, ModuleType
from typing import Any

import torch

from fxlint.sandbox.gpu import flash_attn, flash_attn_3, padding, rotary, usage, xformers
from fxlint.torch_compat.dispatch import plain_torch
from fxlint.torch_compat.patches import Shared, replaced

_CONTENTS = {
    "flash_attn": flash_attn,
    "flash_attn.bert_padding": padding,
    "flash_attn.flash_attn_interface": flash_attn,
    "flash_attn.layers": None,
    "flash_attn.layers.rotary": rotary,
    "flash_attn.ops": None,
    "flash_attn.ops.triton": None,
    "flash_attn.ops.triton.rotary": rotary,
    "flash_attn_interface": flash_attn_3,
    "xformers": None,
    "xformers.ops": xformers,
    "xformers.ops.fmha": xformers,
    "xformers.ops.fmha.attn_bias": xformers,
}
_VERSIONS = {"flash_attn": "2.8.0", "flash_attn_interface": "3.0.0", "xformers": "0.0.32"}
_KERNELS = ("flash_attn_", "apply_rotary", "memory_efficient_attention", "index_select_", "scaled_index_")


@cache
def _stand_in(name: str) -> ModuleType:
    module, contents = ModuleType(name, "fxlint's stand-in"), _CONTENTS[name]
    members = {each: getattr(contents, each) for each in (contents.__all__ if contents else ())}
    children = (each for each in _CONTENTS if each.rpartition(".")[0] == name)
    members |= {child.rpartition(".")[2]: _stand_in(child) for child in children}
    vars(module).update(members, __version__=_VERSIONS[_package(name)])
    return module


def _package(name: str) -> str:
    return name.partition(".")[0]


def _loaded_kernels() -> Iterator[tuple[FunctionType, Callable[..., Any]]]:
    """Each function of an installed package that needs a GPU, with its stand-in."""
    for name, contents in _CONTENTS.items():
        members = getattr(sys.modules.get(name), "__dict__", {})
        for each in contents.__all__ if contents else ():
            function = inspect.unwrap(members[each]) if each in members else None
            if isinstance(function, FunctionType) and each.startswith(_KERNELS):
                is_own = _package(str(function.__module__)).startswith(_package(name))
                if is_own and function.__closure__ is None:
                    yield function, getattr(contents, each)


def _forget(package: str, kept: set[str]) -> None:
    for name in [each for each in sys.modules if _package(each) == package and each not in kept]:
        del sys.modules[name]


@contextmanager
def _importing_stand_ins() -> Iterator[None]:
    original, done, undo = builtins.__import__, set[FunctionType](), ExitStack()
    loaded_before = {each for each in list(sys.modules) if each.startswith(tuple(_VERSIONS))}

    def divert() -> None:
        for function, instead in _loaded_kernels():
            if function not in done:
                done.add(function)
                undo.enter_context(_diverted(function, instead))

    @wraps(original)
    def import_(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        if level or _package(name) not in _VERSIONS or usage.used() is None:
            return original(name, globals, locals, fromlist, level)
        try:
            return original(name, globals, locals, fromlist, level)
        except (ImportError, OSError, RuntimeError, AssertionError):  # Each may mean a missing driver.
            if name not in _CONTENTS:
                raise
        finally:
            divert()
        if _package(name) in sys.modules:  # Its own modules may now hold stand-ins.
            undo.callback(_forget, _package(name), loaded_before)
        return _stand_in(name if fromlist else _package(name))

    with undo, replaced((builtins, "__import__", import_)):
        divert()
        yield


importing_stand_ins = Shared(_importing_stand_ins)


def _diverted(function: FunctionType, instead: Callable[..., Any]) -> AbstractContextManager[None]:
    """Send an installed kernel's calls to its stand-in, by whatever name the program holds it.

    The function must have no closure, as a function at the top of a module has none.
    """
    original = FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    original.__kwdefaults__ = function.__kwdefaults__

    def call(*args: Any, **kwargs: Any) -> Any:
        with plain_torch():
            is_on_gpu = any(isinstance(x, torch.Tensor) and x.is_cuda for x in (*args, *kwargs.values()))
        return (original if is_on_gpu or usage.used() is None else instead)(*args, **kwargs)

    return replaced(
        (function, "__dict__", vars(function) | {"__signature__": inspect.signature(function)}),
        (function, "__kwdefaults__", {"_fxlint_call": call}),
        (function, "__code__", _forward.__code__),
    )


def _forward(*args: Any, _fxlint_call: Callable[..., Any], **kwargs: Any) -> Any:
    return _fxlint_call(*args, **kwargs)
