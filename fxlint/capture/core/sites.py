"""Finding the site of the running op."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from itertools import takewhile
from types import FrameType

from fxlint.source.frames import file_of, outwards
from fxlint.source.sites import Site, is_internal
from fxlint.torch_compat.dispatch import in_custom_forward, is_autograd_engine

_MODULE_CALL = "_call_impl"


class SiteFinder:
    """Finds the site of the running op, looking no further out than the frame that made the finder."""

    def __init__(self, module_paths: Mapping[int, str], outermost: FrameType | None) -> None:
        self._module_paths = module_paths
        self._outermost = outermost
        self.fixed: Site | None = None
        """Overrides the Python stack while a graph that has its own source lines is running."""

    def here(self) -> Site:
        if self.fixed is not None:
            return self.fixed
        frames = []
        module = None
        for frame in outwards(sys._getframe(1), self._outermost):
            code = frame.f_code
            if not is_internal(code.co_filename):
                frames.append((code, frame.f_lasti))
            elif module is None and code.co_name == _MODULE_CALL:
                module = self._module_paths.get(id(frame.f_locals.get("self")))
        return Site(tuple(frames), module or None, in_custom_forward())

    def module(self) -> str | None:
        """The module of `here`, which is faster to find alone."""
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame is not self._outermost:
            module = frame.f_locals.get("self") if frame.f_code.co_name == _MODULE_CALL else None
            if id(module) in self._module_paths:
                return self._module_paths[id(module)] or None
            frame = frame.f_back
        return None


def is_called_back_by_autograd() -> bool:
    """In a backward pass, whether the program's own code is running, as a tensor's hook does."""
    frames = takewhile(lambda frame: not is_autograd_engine(frame), outwards(sys._getframe(1)))
    return not all(is_internal(file_of(frame)) for frame in frames)
