"""An op that raises under CUDA autocast.

## What it finds
`F.binary_cross_entropy` or `nn.BCELoss` while autocast is on, whatever the dtype of its arguments. Also
a 16-bit tensor that reaches an op which CUDA autocast does not cast and CUDA cannot run: a solve, a
factorisation, `quantile`, `polar`, or an FFT whose size is not a power of two. And a bfloat16 tensor
that reaches `addcmul`, `index_put` or the like under float16 autocast, or the other way round.

## Why it matters
CPU autocast casts most of these to float32, so a test on the CPU passes and the first step on a GPU
raises. fxlint runs the op in float32 and checks the rest.

## Example
```python
def loss(logits, labels):
    with torch.autocast("cuda"):
        return F.binary_cross_entropy(logits.sigmoid(), labels)
```

## Use instead
```python
def loss(logits, labels):
    with torch.autocast("cuda"):
        return F.binary_cross_entropy_with_logits(logits, labels)
```
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from fxlint.rules._rule import ALWAYS, Diagnosis, Rule

if TYPE_CHECKING:
    from fxlint.analysis.result import Analysis

_UPCAST = 'call it on `.float()` arguments inside `torch.autocast("cuda", enabled=False)`'
_WORDS = {
    "banned": (
        "CUDA autocast refuses `{op}`, so this raises on a GPU",
        f"pass logits to `binary_cross_entropy_with_logits` or `nn.BCEWithLogitsLoss`, or {_UPCAST}",
    ),
    "no kernel": ("`{op}` gets {dtype} under CUDA autocast and has no kernel for it, so it raises", _UPCAST),
    "size": (
        "`{op}` gets {dtype} under CUDA autocast, and raises since its size is not a power of two",
        _UPCAST,
    ),
    "mixed": (
        "`{op}` gets {dtype} while CUDA autocast is set to another dtype, so it raises on a GPU",
        "use one 16-bit dtype for the tensors and for autocast, or cast the arguments with `.float()`",
    ),
}


def search(analysis: Analysis) -> Iterator[Diagnosis]:
    recording = analysis.recording
    undecided = {each.node for each in recording.branches if not each.is_check} - analysis.decided
    always_runs = True
    for node in recording.graph.nodes:
        info = node.meta.get("fxlint")
        always_runs &= node not in undecided
        if info is not None and info.name == "fxlint::refused":
            op, reason, dtype = node.args
            message, help = _WORDS[reason]
            yield Diagnosis(
                message.format(op=op.replace("linalg_", "linalg.").replace("fft_", "fft."), dtype=dtype),
                help,
                at=info.site,
                severity="error" if always_runs else "warning",
                phase=info.phase,
            )


RULE = Rule("autocast-unsafe", __doc__, search=search, condition=ALWAYS)
