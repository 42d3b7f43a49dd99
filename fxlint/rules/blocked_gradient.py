"""A step without slope that cuts a parameter or a loss term off from learning.

## What it finds
`argmax`, rounding, a comparison, a cast to an integer, `.item()` or a softmax over one element,
where a parameter affects the result only through that step, or where a whole term of the loss lies
behind it. Also a normal draw that is not reparameterised before a layer takes it. A straight-through
estimator, `no_grad` and `.detach()` are taken as meant, unless a whole added term is detached.

## Why it matters
Training runs and the loss falls, because the other terms learn. The blocked part adds nothing, and no
error says so.

## Example
```python
def edge_loss(logits):
    mask = logits.argmax(1).float()
    return logits.logsumexp(1).mean() + mask.diff().square().mean()
```

## Use instead
```python
def edge_loss(logits):
    mask = logits.softmax(1)[:, 1]
    return logits.logsumexp(1).mean() + mask.diff().square().mean()
```
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from fxlint.analysis.ir import Value
from fxlint.ops.traits import Trait
from fxlint.rules._rule import ALWAYS, Diagnosis, Rule
from fxlint.rules._words import op_name
from fxlint.spelling import quoted

if TYPE_CHECKING:
    from fxlint.analysis.result import Analysis


def search(analysis: Analysis) -> Iterator[Diagnosis]:
    if not analysis.recording.gradients:
        return
    flow = analysis.gradient_flow
    blamed: set[str] = set()
    for node in flow.cuts:
        value, site = analysis.by_node[node], flow.info(node).site
        step, help = _describe(value)
        if starved := [name for name in flow.starved_by(node) if name not in blamed]:
            blamed.update(starved)
            verb = "gets" if len(starved) == 1 else "get"
            message = f"{step} has no slope, so {quoted(starved, limit=3)} {verb} no gradient"
            yield Diagnosis(message, help, at=site, phase="backward")
        elif term := flow.loss_term_behind(node):
            effects = ((flow.info(term).site, "this term trains nothing"),)
            message = f"{step} has no slope, so the loss term built on it gives no gradient"
            yield Diagnosis(message, help, at=site, phase="backward", effects=effects)
    if term := flow.detached_loss_term():
        yield Diagnosis(
            "a term that is added here is made from detached tensors alone, so it gives no gradient",
            "drop the `detach` or `no_grad`, or leave the term out of the loss and only log it",
            at=flow.info(term).site,
            phase="backward",
        )
    for node in flow.draws_without_slope():
        yield Diagnosis(
            "this draw has no slope, so nothing after it trains its mean or its deviation",
            "draw as `mean + std * torch.randn_like(mean)`, or with `rsample()`",
            at=flow.info(node).site,
            phase="backward",
        )


def _describe(value: Value) -> tuple[str, str]:
    if value.name == "clone":
        return (
            "a copy through Python",
            "keep the tensor itself: drop `.item()`, and use `torch.stack` in place of `torch.tensor`",
        )
    if "layer_norm" in value.name:
        return (
            "a layer norm over one element gives its bias and",
            "remove the norm, or put it before the last layer",
        )
    if value.has(Trait.TOTAL):
        return (
            f"the {op_name(value)} of a softmax along its own axis is constant and",
            "reduce along another axis",
        )
    if "softmax" in value.name:
        return (
            "a softmax over one element is constant and",
            "take the softmax before choosing, over all candidates",
        )
    if value.name == "div" and not value.kwargs:
        return (
            "one element over its own sum is constant and",
            "normalise before choosing, over all candidates",
        )
    if value.has(Trait.ADDITION):
        return "a sum whose slopes cancel", "detach the correction, as in `x + (x.round() - x).detach()`"
    if value.fact.is_constant:
        return (
            f"this {op_name(value)} is always at its limit and",
            "move the limit, or scale the value into range",
        )
    if value.dtype.kind == "bool":
        return (
            "a comparison",
            "use a soft threshold such as `sigmoid`, or `.detach()` its argument if this is meant",
        )
    if value.dtype.is_float or value.is_cast:
        return (
            f"this {op_name(value)}",
            "pass the gradient straight through, as in `x + (x.round() - x).detach()`",
        )
    return (
        f"the index from {op_name(value)}",
        "use `softmax` probabilities in place of the index, or `.detach()` its argument if this is meant",
    )


RULE = Rule("blocked-gradient", __doc__, search=search, condition=ALWAYS)
