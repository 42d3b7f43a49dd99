"""Constructor arguments that nobody gave, and the better guesses at inputs."""

import enum
from dataclasses import dataclass
from typing import Literal

import pytest
import torch
from torch import nn

import fxlint
from fxlint.errors import UsageError
from fxlint.targets.recipes import Recipe, evaluated, parse_argument


class Pool(nn.Module):
    def __init__(self, dim, heads):
        super().__init__()
        self.attend = nn.MultiheadAttention(dim, heads, batch_first=True)

    def forward(self, x):
        return self.attend(x, x, x)[0].mean(1)


class InSevens(nn.Linear):
    def __init__(self, width):
        if width % 7:
            raise ValueError("width must be a multiple of 7")
        super().__init__(width, 2)


ACTIVATIONS = {"soft": nn.Softplus, "hard": nn.ReLU}


class Looked(nn.Sequential):
    def __init__(self, flavour):
        super().__init__(ACTIVATIONS[flavour]())


class Kind(enum.Enum):
    PLAIN = 1


class Typed(nn.Tanh):
    def __init__(self, a: Literal["x", "y"], b: Kind, c: bool, d: list[int], e: tuple[int, int]):
        super().__init__()


class Residual(nn.Module):
    def __init__(self, in_channels, out_channels):
        super().__init__()
        self.conv = nn.Conv2d(in_channels, out_channels, 1)

    def forward(self, x):
        return x + self.conv(x)


class Wrapper(nn.Module):
    def __init__(self, inner, pool: Pool):
        super().__init__()
        self.inner, self.pool = inner, pool

    def forward(self, x):
        return self.pool(self.inner(x))


@dataclass
class Settings:
    hidden_size: int
    vocab_size: int = -1


class Configured(nn.Embedding):
    def __init__(self, config: Settings):
        super().__init__(config.vocab_size, config.hidden_size)


class Loose(nn.Sequential):
    def __init__(self, args):
        super().__init__(nn.Linear(args.dim, 2), _dropout(args))


def _dropout(args):
    return nn.Dropout(args.dropout)


class Passing(Pool):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)


@pytest.mark.parametrize(
    ("cls", "flags"),
    [
        (Pool, "dim=32 heads=4"),
        (InSevens, "width=35"),
        (Looked, "flavour=soft"),
        (Typed, "a=x b=(Kind.PLAIN) c=False d=[32, 64] e=(48, 48)"),
        (Residual, "in_channels=32 out_channels=32"),
        (Wrapper, "inner=torch.nn.Identity() pool.dim=32 pool.heads=4"),
        (Configured, "config.hidden_size=32 config.vocab_size=50"),
        (Loose, "args=SimpleNamespace() args.dim=32 args.dropout=0.1"),
        (Passing, "dim=32 heads=4"),
    ],
)
def test_arguments(cls, flags):
    state = torch.get_rng_state()
    report = fxlint.check(cls)
    assert (" ".join(report.inferred_init), report.status) == (flags, "complete")
    assert torch.equal(state, torch.get_rng_state())


def test_arguments_fit_the_given_example():
    assert fxlint.check(Pool, torch.randn(2, 5, 12)).inferred_init == ("dim=12", "heads=4")


def test_nothing_stands_in_for_a_file():
    class Reader(nn.Tanh):
        def __init__(self, path):
            raise AssertionError

    with pytest.raises(fxlint.FxlintError, match="needs `path`"):
        fxlint.check(Reader)


def test_invented_arguments_change_no_file(tmp_path):
    class Logging(nn.Tanh):
        def __init__(self, dim):
            (tmp_path / "log").write_text("built")

    with pytest.raises(fxlint.FxlintError, match="writes a file"):
        fxlint.check(Logging)
    assert not list(tmp_path.iterdir())


def test_a_finding_that_rests_on_a_guess_is_a_note():
    class Powered(nn.Module):
        def __init__(self, alpha):
            super().__init__()
            self.alpha, self.layer = alpha, nn.Linear(4, 4)

        def forward(self, x, mask):
            powers = (self.layer(x) * mask[..., None]).abs().pow(self.alpha)
            return powers.sum() / mask.sum()

    levels = {each.rule: (each.severity, each.notes[-1:]) for each in fxlint.check(Powered).findings}
    assert levels["div-by-zero"][0] == "warning"
    doubt = "it rests on guessed constructor arguments, and goes away with `alpha=2.0`"
    assert levels["singular-gradient"] == ("note", (doubt,))
    assert {each.rule for each in fxlint.check(Powered(0.5)).shown} == {"div-by-zero", "singular-gradient"}


def test_pairs_get_rows_and_mixed_labels():
    def contrast(embeddings, labels):
        same = labels[:, None] == labels[None]
        return (embeddings @ embeddings.T * same).sum()

    assert fxlint.check(contrast).inferred == ("embeddings=float32[12,24]", "labels=int64[12] in 0..11")


def test_optional_tensors_are_tried_both_ways():
    def pooled(x, mask=None):
        if mask is None:
            return x / x.relu().sum()
        return (x * mask).sum() / mask.sum()

    report = fxlint.check(pooled)
    plain, masked = report.shown
    assert (plain.line + 1, plain.notes) == (masked.line, ())
    assert masked.notes[-1].startswith("this is with the optional `mask=bool[")
    assert not any("not passed" in each for each in report.assumptions)


def test_no_guess_that_torch_rejects():
    def far(x):
        return x[:, torch.full((200_000,), 40)]

    (spec,) = fxlint.check(far).inferred
    shape = [int(each) for each in spec.partition("[")[2].rstrip("]").split(",")]
    assert far(torch.ones(shape)).shape[1] == 200_000


def test_recipes():
    made = evaluated(parse_argument("nn.Sequential(nn.Linear(3, 2, bias=False))"), torch)
    assert (made[0].in_features, made[0].bias) == (3, None)
    assert [parse_argument(each) for each in ("(Block)", "Block", "(1, 2)")] == [
        Recipe("(Block)"),
        "Block",
        (1, 2),
    ]
    with pytest.raises(UsageError):
        parse_argument("__import__('os').getcwd()")
    with pytest.raises(fxlint.FxlintError, match="is not a class"):
        evaluated(parse_argument("os.getcwd()"), torch)
