"""A backward pass that raises on the example.

## What it finds
An error from the derivative of the loss, or of the outputs if none is a scalar: most often a tensor that
autograd had saved and that an in-place op has overwritten, or an op that has no derivative. It is reported
only where a weight or an input requires gradient, and the inputs are your own.

## Why it matters
The forward pass runs, so the model passes every test of inference, and fails on the first training step.

## Example
```python
def gate(x):
    return x.sigmoid().mul_(2)
```

## Use instead
```python
def gate(x):
    return x.sigmoid() * 2
```
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from fxlint.analysis.match import unmoved
from fxlint.rules._rule import Diagnosis, Rule
from fxlint.rules._words import op_name

if TYPE_CHECKING:
    from fxlint.analysis.ir import Value
    from fxlint.analysis.result import Analysis
    from fxlint.capture.core.graph import BackwardError
    from fxlint.rules._rule import Link


def diagnosis_of(error: BackwardError, analysis: Analysis) -> Diagnosis:
    value = analysis.by_node.get(error.node)
    name = op_name(value) if value and not value.info.site.in_custom_function else "function"
    help = "if the model is only for inference, check it with `requires_grad_(False)`"
    message = f"the derivative of this {name} raises {error.kind}: {error.message.partition('. ')[0]}"
    causes: tuple[Link, ...] = ()
    if "modified by an inplace operation" in error.message:
        message = (
            f"the derivative of this {name} needs a tensor that an in-place op has overwritten, and raises"
        )
        help = "use the form that makes a new tensor, such as `x = x + y` or `inplace=False`"
        causes = _overwrite_after(value, error, analysis) if value else ()
    return Diagnosis(message, help, at=error.site, severity="error", phase="backward", causes=causes)


def _overwrite_after(value: Value, error: BackwardError, analysis: Analysis) -> tuple[Link, ...]:
    """Autograd saves an op's result or its operands, or the tensors of which they are views."""
    saved = {value, *value.inputs, *map(unmoved, value.inputs)}
    for old, new in error.overwritten_by.items():
        writer = analysis.by_node.get(new)
        if writer and writer.index > value.index and analysis.by_node.get(old) in saved:
            return ((writer, f"this {op_name(writer)} works in place"),)
    return ()


RULE = Rule("backward-error", __doc__)
