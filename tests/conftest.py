import gc

import pytest
import torch

# The tests run in parallel, and their tensors are small.
torch.set_num_threads(1)
# With torch and transformers loaded, a full collection takes most of a second.
gc.set_threshold(20_000, 20, 50)


@pytest.fixture(autouse=True)
def _no_repairs_unasked(monkeypatch):
    """Most tests ask for JSON only to read the findings, and trying repairs for it takes a second each."""
    monkeypatch.setattr("fxlint.cli.fixing.fixer.FORMATS_WITH_FIXES", ())


@pytest.fixture
def backend(monkeypatch):
    """The `torch.compile` backend as a new process finds it, running its graphs without Inductor."""
    from fxlint import backend

    torch.compiler.reset()
    monkeypatch.setattr(backend.notices, "_said", set())
    monkeypatch.setattr(backend.dynamo, "inductor", lambda mode, options: lambda module, _: module.forward)
    return backend
