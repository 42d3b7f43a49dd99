"""Answers `import flash_attn` and `import xformers` where they are not installed.

Only the `import` statement gets a stand-in, and none enters `sys.modules`. So a library that looks for
the package first, as transformers does, finds nothing and uses its own fallback.
"""

from __future__ import annotations

import builtins
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, wraps
from types import ModuleType
from typing import Any

from fxlint.capture.gpu import flash_attn, usage, xformers
from fxlint.torch_compat.patches import Shared, replaced

_CONTENTS = {
    "flash_attn": flash_attn,
    "flash_attn.flash_attn_interface": flash_attn,
    "xformers": None,
    "xformers.ops": xformers,
    "xformers.ops.fmha": xformers,
    "xformers.ops.fmha.attn_bias": xformers,
}
_VERSIONS = {"flash_attn": "2.8.0", "xformers": "0.0.32"}


@cache
def _stand_in(name: str) -> ModuleType:
    module, contents = ModuleType(name, "fxlint's stand-in"), _CONTENTS[name]
    members = {each: getattr(contents, each) for each in (contents.__all__ if contents else ())}
    children = (each for each in _CONTENTS if each.rpartition(".")[0] == name)
    members |= {child.rpartition(".")[2]: _stand_in(child) for child in children}
    vars(module).update(members, __version__=_VERSIONS[name.partition(".")[0]])
    return module


@contextmanager
def _importing_stand_ins() -> Iterator[None]:
    original = builtins.__import__

    @wraps(original)
    def import_(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        try:
            return original(name, globals, locals, fromlist, level)
        except ModuleNotFoundError as error:
            if level or name not in _CONTENTS or error.name not in _VERSIONS or usage.used() is None:
                raise
        return _stand_in(name if fromlist else name.partition(".")[0])

    with replaced((builtins, "__import__", import_)):
        yield


importing_stand_ins = Shared(_importing_stand_ins)
