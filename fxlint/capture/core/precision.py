"""Reading torch's settings for reduced-precision float32 products."""

from __future__ import annotations

import os
from functools import cache

import torch

_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")


def matmul_precision(called_as: str | None = None) -> str:
    """The coarsest format that a float32 matrix product may round its factors to: `bf16`, `tf32` or `ieee`.

    Only `fp32_precision` is read. It reflects the older switches and whatever it inherits, and it never
    raises, as they do once both kinds have been set.
    """
    backends = torch.backends
    on_cpu = backends.mkldnn.matmul.fp32_precision  # type: ignore[attr-defined,unused-ignore]
    if on_cpu == "bf16":
        return "bf16"
    is_tf32 = (
        backends.cuda.matmul.fp32_precision == "tf32"
        or os.environ.get("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE") == "1"
        or (on_cpu == "tf32" and _cpu_has_tf32())
        # On a GPU, cuDNN runs the whole layer, and has a switch of its own that is on by default.
        or (called_as in _RECURRENT and backends.cudnn.rnn.fp32_precision == "tf32")  # type: ignore[attr-defined,unused-ignore]
    )
    return "tf32" if is_tf32 else "ieee"


@cache
def _cpu_has_tf32() -> bool:
    """oneDNN needs AMX-FP16 for it. A release of torch that cannot tell is taken to have that."""
    capabilities = getattr(torch.cpu, "get_capabilities", None)
    return capabilities is None or bool(capabilities().get("amx_fp16"))
