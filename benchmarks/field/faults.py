"""Run a target on real tensors, and find the operations at which NaN, inf or an exception arises."""

import os
import re
import traceback
from dataclasses import dataclass

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

OWN_CODE = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(os.path.abspath(__file__)) + os.sep)
FRAME = re.compile(r'File "(.+)", line (\d+)')


@dataclass(frozen=True)
class Fault:
    """One operation that went wrong. A backward operation has the line of its forward one."""

    what: str
    op: str
    phase: str
    file: str | None
    line: int | None

    def __str__(self):
        return f"{self.what} from {self.op} in the {self.phase} pass"


def _floats(tree):
    return [leaf for leaf in tree_leaves(tree) if torch.is_tensor(leaf) and leaf.is_floating_point()]


def _badness(tree):
    """0 if every value is finite, 1 if the worst is infinite, and 2 if it is NaN."""
    values = _floats(tree) + [torch.tensor(leaf) for leaf in tree_leaves(tree) if isinstance(leaf, float)]
    return max((2 if value.isnan().any() else int(value.isinf().any()) for value in values), default=0)


class _Watcher(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.faults = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        before = _badness((args, kwargs))
        try:
            result = func(*args, **(kwargs or {}))
        except (RuntimeError, IndexError) as error:
            self._note(type(error).__name__, func)
            raise
        after = 0 if "empty" in str(func) else _badness(result)
        if after > before:
            self._note("NaN" if after == 2 else "inf", func)
        return result

    def _note(self, what, func):
        node = torch._C._current_autograd_node()
        if node is None:
            op, phase, stack = str(func), "forward", traceback.format_stack()
        else:
            op, phase, stack = node.name(), "backward", node.metadata.get("traceback_", [])
        frames = [FRAME.search(entry).groups() for entry in stack]
        outside = [(file, int(line)) for file, line in frames if not file.startswith((*OWN_CODE, "<"))]
        self.faults.append(Fault(what, op, phase, *(outside[-1] if outside else (None, None))))


def find_faults(model, inputs):
    """The faults of one forward and backward pass; none if its outputs and gradients are all finite."""
    weights = list(model.parameters()) if isinstance(model, torch.nn.Module) else []
    if _badness((inputs, weights)):
        raise ValueError("the inputs and weights must be finite")
    sources = [tensor for tensor in _floats((inputs, weights)) if tensor.requires_grad]
    watcher = _Watcher()
    try:
        # Anomaly mode is on only to keep the forward stack of each autograd node.
        with torch.autograd.set_detect_anomaly(True, check_nan=False), watcher:
            outputs = _floats(model(**inputs) if isinstance(inputs, dict) else model(*inputs))
            losses = [output.sum() for output in outputs if output.requires_grad]
            gradients = torch.autograd.grad(losses, sources, allow_unused=True) if losses else ()
    except (RuntimeError, IndexError):
        if not watcher.faults:
            raise
        return watcher.faults
    return watcher.faults if _badness((outputs, gradients)) else []
