"""What it takes to look on while a program trains."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import torch

from fxlint.torch_compat.dispatch import DispatchMode


class Onlooker(DispatchMode):
    """A dispatch mode that is also given higher-order ops, which would raise under any other."""

    supports_higher_order_operators = True


def is_plain_op(op: Any) -> bool:
    return isinstance(op, torch._ops.OpOverload)


def sequence_number_of(node: Any) -> int | None:
    """When an autograd node was made. None for no node, and for the one that stands for a leaf."""
    return None if node is None or type(node).__name__ == "AccumulateGrad" else int(node._sequence_nr())


def without_function_modes() -> AbstractContextManager[Any]:
    return torch._C.DisableTorchFunction()
