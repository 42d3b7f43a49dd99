"""Reading torch's settings for reduced-precision float32 products."""

from __future__ import annotations

import torch


def matmul_precision() -> str:
    """What float32 matrix products may round their factors to on a GPU: `tf32`, or else `ieee`."""
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"
