"""Running an FX graph under the recorder, with the source lines that its nodes remember."""

from __future__ import annotations

import re
from typing import Any

from torch import fx

from fxlint.capture.core.sites import SiteFinder
from fxlint.finding import Location
from fxlint.source.sites import Site, is_internal
from fxlint.torch_compat.patches import replaced

_FRAME = re.compile(r'^\s*File "(.+)", line (\d+), in (.+)$', re.MULTILINE)
_ROOT = re.compile(r"^L\['\w+'\]\.?")


class Replay(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, sites: SiteFinder) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._sites = sites

    def run_node(self, n: fx.Node) -> Any:
        with replaced((self._sites, "fixed", site_of(n) or self._sites.fixed)):
            return super().run_node(n)

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        value = super().get_attr(target, args, kwargs)
        # The body of a higher-order op, such as a checkpointed region.
        return Replay(value, self._sites).run if isinstance(value, fx.GraphModule) else value


def site_of(node: fx.Node) -> Site | None:
    frames = [
        Location(file, int(line), function=function)
        for file, line, function in reversed(_FRAME.findall(node.meta.get("stack_trace") or ""))
        if not is_internal(file)
    ]
    paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    return Site(tuple(frames), _ROOT.sub("", paths[-1]) or None if paths else None) if frames else None
