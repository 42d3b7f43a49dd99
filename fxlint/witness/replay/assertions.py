"""The part of a test that runs the model, and fails on the symptom."""

from __future__ import annotations

import textwrap
from typing import NamedTuple

import torch

from fxlint.witness.observer import SHIFTS
from fxlint.witness.proof import Symptom
from fxlint.witness.suspects import Sign

_TENSORS = """\
def tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [value]
    items = value if isinstance(value, (list, tuple)) else ()
    if isinstance(value, dict) or dataclasses.is_dataclass(value):
        items = (value if isinstance(value, dict) else vars(value)).values()
    return [tensor for item in items for tensor in tensors_in(item)]
"""

_FINITE_OUTPUTS = """\
for output in outputs:
    assert {is_clean}.all(), "an output is not finite"
"""

_FINITE_GRADIENTS = """\
if roots := [output.sum() for output in outputs if output.requires_grad]:
    sum(roots).backward()
for name, leaf in leaves.items():
    assert leaf.grad is None or leaf.grad.isfinite().all(), f"the gradient of {name} is not finite"
"""

_LEARNS = """\
if roots := [(output * torch.rand_like(output)).sum() for output in outputs if output.requires_grad]:
    sum(roots).backward()
gradient = leaves[{name!r}].grad
assert gradient is not None and gradient.any(), "{name} gets no gradient"
"""

_AGAINST_FLOAT64 = '''\
class AgainstFloat64(TorchDispatchMode):
    """Repeats each `{op}` that gives {dtype} in float64."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {{}}
        if op.overloadpacket.__name__.strip("_") not in {names!r}:
            return op(*args, **kwargs)
        wide = tree_map_only(torch.Tensor, lambda x: x.to(torch.float64, copy=True), list(args)){keep_index}
        result = op(*args, **kwargs)
        if result.dtype == {dtype}:
            exact = {exact}
            if not {is_right}.all():
                raise ArithmeticError("{problem}")
        return result
'''
_REPEATED = 'op(*wide, **kwargs | ({"dtype": torch.float64} if "dtype" in kwargs else {}))'


class Assertions(NamedTuple):
    helpers: str
    around: str | None
    """A context to call the model in."""
    checks: str
    """They see `outputs` and `leaves`."""


def assertions_for(symptom: Symptom, has_mask: bool, is_narrow: bool) -> Assertions:
    """`has_mask` says that the outputs hold -inf on purpose, and `is_narrow` that gradients are float16."""
    if symptom.sign is Sign.NO_GRADIENT:
        return Assertions(_TENSORS, None, _LEARNS.format(name=symptom.parameter))
    checks = _FINITE_OUTPUTS.format(is_clean="(output < torch.inf)" if has_mask else "output.isfinite()")
    # A repair must not just hide a NaN from the output. But float16 gradients overflow on their own.
    if symptom.is_in_gradient or not is_narrow:
        checks += _FINITE_GRADIENTS
    if symptom.op is None or symptom.dtype is None:
        return Assertions(_TENSORS, None, checks)
    helper = _against_float64(symptom.sign, symptom.op, symptom.dtype)
    return Assertions(f"{_TENSORS}\n\n{helper}", "AgainstFloat64()", checks)


def _against_float64(sign: Sign, op: str, dtype: torch.dtype) -> str:
    name = op.strip("_")
    if sign is Sign.WRAPS:
        is_right, problem = f"((exact - result).abs() <= 2.0**{8 * dtype.itemsize - 1})", "wraps around"
    elif sign is Sign.ROUNDS:
        is_right, problem = "((exact == result) | (exact != exact.round()))", "rounds a whole number"
    else:
        is_right, problem = "(result.isfinite() | ~exact.isfinite())", "overflows"
    has_index = name.startswith(("scatter", "index"))
    position = 1 if name == "index_put" else 2
    return _AGAINST_FLOAT64.format(
        op=name,
        names=(name, f"i{name}") if op.startswith("__") else (name,),
        dtype=dtype,
        keep_index=textwrap.indent(f"\nwide[{position}] = args[{position}]", " " * 8) * has_index,
        exact="wide[0] * 2.0 ** wide[1]" if op in SHIFTS else _REPEATED,
        is_right=is_right,
        problem=f"{'a cast' if name == 'to_copy' else name} {problem} in {str(dtype).removeprefix('torch.')}",
    )
