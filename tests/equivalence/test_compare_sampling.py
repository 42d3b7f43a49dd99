"""Fresh inputs keep what the example's inputs have."""

import pytest
import torch

from fxlint.capture.core.program import Declaration, Program
from fxlint.equivalence.sampling import Sampler


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def draws(example, **declared):
    sampler = Sampler(Program(lambda x: x, (example,), declared=declared))
    return [sampler.draw(seed).args[0] for seed in range(10)]


def close(a, b):
    return torch.allclose(a, torch.as_tensor(b).to(a), atol=1e-4)


KINDS = {
    "positive": (randn(5).exp(), lambda x: (x > 0).all()),
    "unit interval": (randn(40).sigmoid(), lambda x: ((x > 0) & (x <= 1)).all()),
    "offset": (randn(500) + 1000, lambda x: abs(x.mean() - 1000) < 0.3 and 0.8 < x.std() < 1.2),
    "probabilities": (randn(6, 5).softmax(-1), lambda x: close(x.sum(-1), 1)),
    "log-probabilities": (randn(6, 5, 3).log_softmax(1), lambda x: close(x.exp().sum(1), 1)),
    "unit vectors": (torch.nn.functional.normalize(randn(6, 5)), lambda x: close(x.norm(dim=-1), 1)),
    "sorted": (randn(20).sort().values, lambda x: (x.diff() >= 0).all()),
    "triangular": (randn(6, 6).tril(), lambda x: not x.triu(1).any()),
    "positive definite": (
        randn(5, 9) @ randn(5, 9).t(),
        lambda x: close(x, x.t()) and torch.linalg.eigvalsh(x).min() > 0,
    ),
    "boxes": (randn(12, 2, 2).abs().cumsum(1).flatten(1), lambda x: (x[:, 2:] > x[:, :2]).all()),
    "masked scores": (
        randn(6, 6).masked_fill(torch.eye(6) > 0, -1e9),
        lambda x: torch.equal(x < -1e3, torch.eye(6) > 0),
    ),
    "columns": (randn(50, 2) * torch.tensor([1, 1e-3]), lambda x: x[:, 1].abs().max() < 0.01 < x[:, 0].std()),
    "strides": (randn(4, 6).half().t().requires_grad_(), lambda x: x.stride() == (1, 6) and x.requires_grad),
    "complex": (torch.view_as_complex(randn(9, 2)), lambda x: x.imag.any()),
    "ids": (torch.tensor([3, 0, 7, 7, 2, 5, 1]), lambda x: sorted(x.tolist()) == [0, 1, 2, 3, 5, 7, 7]),
}


@pytest.mark.parametrize("kind", KINDS)
def test_an_input_varies_within_its_kind(kind):
    example, holds = KINDS[kind]
    for x in draws(example):
        assert (x.shape, x.dtype) == (example.shape, example.dtype)
        assert holds(x)
        assert not torch.equal(x, example)


@pytest.mark.parametrize(
    "example",
    [
        torch.ones(4, 4).tril().bool(),
        torch.ones(4, 4).tril(),
        torch.ones(4, 4).tril().log(),
        torch.ones(4, 4).triu(1) * torch.finfo().min,
        torch.tensor([[1, 1, 0], [1, 0, 0]]),
        torch.tensor([0, 2, 2, 9]),
    ],
)
def test_masks_and_offsets_stay(example):
    assert all(torch.equal(x, example) for x in draws(example))


def test_a_declared_range_holds_in_a_narrow_dtype():
    example = torch.tensor([2.11, 2.89, 2.5]).bfloat16()
    for x in draws(example, x=Declaration(low=2.1, high=2.9)):
        assert 2.1 <= x.double().min() <= x.double().max() <= 2.9
