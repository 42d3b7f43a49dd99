import pytest
import torch

# The tests run in parallel, and their tensors are small.
torch.set_num_threads(1)


@pytest.fixture
def backend(monkeypatch):
    """The `torch.compile` backend as a new process finds it, running its graphs without Inductor."""
    from fxlint import backend

    torch.compiler.reset()
    monkeypatch.setattr(backend.notices, "_said", set())
    monkeypatch.setattr(backend.dynamo, "inductor", lambda mode, options: lambda module, _: module.forward)
    return backend
