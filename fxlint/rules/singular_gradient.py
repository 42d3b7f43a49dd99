"""A finite result with an infinite or NaN slope.

## What it finds
`sqrt` or a fractional power at 0, `acos` and `asin` at ±1, and `logsumexp` of only -inf, where a
special value reaches that point and the gradient reaches something trainable. Also the vectors of
`svd` or `eigh`, if the matrix can be 0 or the identity, and a learned target of `binary_cross_entropy`,
if the prediction can be 0 or 1. Under a gradient penalty or in a force field, the second derivative
of a norm or distance of 0, and of the `std` of equal elements.

## Why it matters
The loss is finite, so nothing looks wrong until the weights are NaN. An epsilon outside the root
protects the value only. So does `clamp(min=0)` in torch 2.13; in 2.16 it stops the gradient at its
bound, and is safe. `torch.linalg.vector_norm` has slope 0 at 0, but its second derivative
is NaN there. The slope of `atan2` and `angle` is 0 at the origin, and overflows just beside it.

## Example
```python
def distances(points):
    return (points[:, None] - points[None]).pow(2).sum(-1).sqrt()
```

## Use instead
```python
def distances(points):
    return torch.linalg.vector_norm(points[:, None] - points[None], dim=-1)
```
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from fxlint.analysis import match
from fxlint.analysis.alarms.matrices import equal_eigenvalues_when
from fxlint.analysis.relations.derivatives import KINKED, origin_of
from fxlint.rules._rule import Condition, Diagnosis, Rule
from fxlint.rules._words import can, epsilon, margin, off_the_pole, op_name, operand_code, subject
from fxlint.spelling import number

if TYPE_CHECKING:
    from fxlint.analysis.ir import Alarm, Value
    from fxlint.analysis.result import Analysis

_VECTORS = {"_linalg_svd": (0, 2), "_linalg_eigh": (1,)}
"""The results whose derivative divides by the gaps between the values."""


def diagnose(alarm: Alarm, analysis: Analysis) -> Diagnosis | None:
    forward = alarm.slope_of
    if forward is None:
        return None
    message, help = _kink(alarm, forward) if forward.name in KINKED else _pole(alarm, forward)
    # These slopes fail for the target alone, which nobody trains without saying so.
    is_target = forward.info.called_as == "kl_div" or forward.name == "binary_cross_entropy"
    is_unlikely = is_target and analysis.gradient_flow.is_assumed
    return Diagnosis(message, help, at=forward, severity="note" if is_unlikely else None)


def _kink(alarm: Alarm, forward: Value) -> tuple[str, str]:
    is_std, tiny = forward.name.startswith("std"), epsilon(forward.dtype)
    name = "std" if is_std else "distance" if forward.name.endswith("dist") else "norm"
    squares = "x.var(dim)" if is_std else "x.square().sum(dim)"
    return (
        f"this {name} {can(alarm)} 0, where its gradient is finite but its second derivative is NaN",
        f"write it with an epsilon inside the root, as in `({squares} + {tiny}).sqrt()`",
    )


def _pole(alarm: Alarm, forward: Value) -> tuple[str, str]:
    name, dtype = op_name(forward), forward.dtype
    if name.startswith("log"):
        return (
            f"all terms of this {name} {can(alarm, plural=True)} -inf, where its gradient is NaN",
            "mark what is impossible with a large finite value instead of -inf",
        )
    if name == "binary_cross_entropy":
        return (
            f"the prediction {can(alarm)} 0 or 1, where this loss is finite but its target's gradient is not",
            "use `binary_cross_entropy_with_logits`, or detach the target",
        )
    if name in ("acos", "asin"):
        point, bounds = "±1", f"-1 + {margin(dtype)}, 1 - {margin(dtype)}"
    else:
        point, bounds = (
            ("1", f"min=1 + {margin(dtype)}") if name == "acosh" else ("0", f"min={epsilon(dtype)}")
        )
    code = operand_code(forward)
    help = f"use `{code}.clamp({bounds})`" if code else f"apply `.clamp({bounds})` to the argument"
    if dtype.kind == "complex":
        help = off_the_pole(code)
    elif name == "sqrt":
        help += ", add the epsilon inside the root, or use `torch.linalg.vector_norm`"
    who = subject(code, f"the argument of this {name}")
    function = "the power" if name == "power" else name
    slope = "slope" if origin_of(alarm.value)[1] < 2 else "second derivative"
    return f"{who} {can(alarm)} {point}, where {function} is finite but its {slope} is not", help


def search(analysis: Analysis) -> Iterator[Diagnosis]:
    yield from _repeated_eigenvalues(analysis)
    yield from _angles_of_tiny_vectors(analysis)


def _angles_of_tiny_vectors(analysis: Analysis) -> Iterator[Diagnosis]:
    """Torch masks the slope at the origin itself, but not where the squared length is subnormal."""
    for value in analysis.values:
        if value.name not in ("atan2", "angle") or value.info.phase != "forward":
            continue
        flow, dtype = analysis.gradient_flow, value.dtype
        zeros = [{each.causes for each in part.fact.specials if each.value == 0} for part in value.inputs]
        # In 32 bits a vector gets that small only by fading out, as a silent input or an underflow does.
        fading = [
            cause
            for cause, *others in set.intersection(*zeros)
            if not others
            and (dtype.is_narrow or cause.is_underflow or analysis.values[cause.origin].info.source)
        ]
        # Coordinates that are only assumed to need gradient mostly do not.
        is_bare = flow.is_assumed and all(
            each.dtype.kind != "complex" for each in match.producers([value], lambda _: True)
        )
        if (
            fading
            and not is_bare
            and value.node in flow.carrying
            and value.node in flow.receiving
            and len(value.inputs) == len(value.args)
        ):
            cause, length = min(fading, key=lambda each: each.origin), number(float(f"{dtype.max**-0.5:.1g}"))
            yield Diagnosis(
                f"the slope of {op_name(value)} is 0 at the origin, but inf or NaN just beside it",
                f"move short vectors away first, "
                f"as in `torch.where(x.abs() < {epsilon(dtype)}, {epsilon(dtype)}, x)`",
                at=value,
                phase="backward",
                causes=((analysis.values[cause.origin], cause.text),),
                condition=Condition("input", f"when a vector is shorter than {length}, but not 0"),
            )


def _repeated_eigenvalues(analysis: Analysis) -> Iterator[Diagnosis]:
    for node, value in analysis.by_node.items():
        if value.position not in _VECTORS.get(value.name, ()) or node.meta["fxlint"].name != "getitem":
            continue
        flow = analysis.gradient_flow
        if (
            node in flow.carrying
            and node in flow.receiving
            and (special := equal_eigenvalues_when(value.args[0]))
        ):
            causes = sorted(special.causes, key=lambda cause: (cause.origin, cause.text))
            yield Diagnosis(
                "this matrix can have two equal singular values, and the gradient of its vectors is then NaN",
                "use only the values, as `svdvals` and `eigvalsh` give them, or detach the matrix",
                at=value,
                phase="backward",
                causes=tuple((analysis.values[cause.origin], cause.text) for cause in causes),
                condition=Condition("input", "when the matrix is 0 or a multiple of the identity"),
            )


RULE = Rule("singular-gradient", __doc__, diagnose, search, precedence=1)
