"""Tests for a machine with a GPU. `make test-cuda` runs them, in processes of their own.

Once a process has started CUDA, fxlint leaves programs on the GPU, which the other tests do not expect.
"""

import pytest
import torch


@pytest.fixture(autouse=True)
def _on_a_gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    torch.cuda.init()
    torch.compiler.reset()
    torch.manual_seed(0)
