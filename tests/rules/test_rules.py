"""Each rule's documented example fails on real torch and is flagged; its repair does neither."""

import re
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import ones, rand, randn, tensor, zeros

import fxlint
from fxlint.rules import all_rules
from tests.sandbox.test_gpu_autocast import runs_on_fake_cuda


def finite(function, *args):
    """Whether the result and its gradients are finite, with nothing raised."""
    args = [each.clone().requires_grad_(each.is_floating_point()) for each in args]
    try:
        result = function(*args)
        if result.requires_grad:
            result.sum().backward()
    except (IndexError, RuntimeError):
        return False
    return all(
        each.isfinite().all() for each in (result, *(arg.grad for arg in args if arg.grad is not None))
    )


def survives_loss_scaling(attend):
    q, k, v = (100 * randn(1, 2, 16, 8) for _ in range(3))
    return finite(lambda *args: attend(*args) * 2**16, q, k, v)


def edge_term_trains(edge_loss):
    logits = randn(2, 2, 9, requires_grad=True)
    with_term, without = (
        torch.autograd.grad(loss, logits)[0] for loss in (edge_loss(logits), logits.logsumexp(1).mean())
    )
    return not torch.equal(with_term, without)


def writes_everything(shifted):
    torch.use_deterministic_algorithms(True)  # Fills fresh memory with NaN.
    try:
        return finite(shifted, ones(4))
    finally:
        torch.use_deterministic_algorithms(False)


def slots(*values):
    return tensor(values)


torch.manual_seed(0)
FLAT_ROWS = torch.linspace(200, 900, 64)[:, None].expand(64, 7)

# For each rule: an ordinary batch to lint with, and whether a function behaves on a hard one.
TRIALS = {
    "autocast-unsafe": ((randn(4), rand(4)), runs_on_fake_cuda),
    "backward-error": ((randn(4).requires_grad_(),), lambda f: finite(f, randn(4))),
    "blocked-gradient": ((randn(2, 2, 9).requires_grad_(),), edge_term_trains),
    "cancellation": ((randn(4, 7),), lambda f: finite(f, FLAT_ROWS)),
    "div-by-zero": ((randn(32), torch.arange(32) % 16), lambda f: finite(f, randn(2), slots(0, 1))),
    "domain": ((randn(2, 5),), lambda f: finite(f, tensor([0.0, 200.0]))),
    "empty-reduction": ((randn(8), ones(8).bool()), lambda f: finite(f, randn(8), zeros(8).bool())),
    "exp-overflow": ((randn(2, 5),), lambda f: finite(f, tensor([0.0, 100.0]))),
    "float-to-int": ((randn(4),), lambda f: f(tensor(50.0)) == 255),
    "fp16-attention": (tuple(randn(3, 1, 2, 16, 8)), survives_loss_scaling),
    "half-overflow": ((randn(2, 8),), lambda f: f(300 * ones(8)).min() > 0.9),
    "index-out-of-bounds": ((randn(13), rand(4)), lambda f: finite(f, randn(13), ones(1))),
    "inexact-integer": ((randn(512).bfloat16(),), lambda f: f(zeros(512))[256] != f(zeros(512))[257]),
    "inf-arithmetic": (
        (randn(2, 3), zeros(2, 3).bool()),
        lambda f: finite(f, randn(1, 3), tensor([[False, True, False]])),
    ),
    "int-overflow": ((slots(0, 3), slots(2, 3)), lambda f: f(slots(18), slots(0)) == 18 * 19),
    "lossy-accumulation": (
        (randn(4096), torch.arange(4096) % 4),
        lambda f: f(ones(4096), zeros(4096).long())[0] == 4096,
    ),
    "masked-nan-gradient": ((randn(8),), lambda f: finite(f, zeros(8))),
    "masked-softmax": (
        (randn(2, 5), zeros(2, 5).bool()),
        lambda f: finite(f, randn(2, 5), ones(2, 5).bool()),
    ),
    "non-finite-input": ((tensor([1.0, torch.nan]),), lambda f: finite(f, tensor([1.0, torch.nan]))),
    "non-finite-result": ((zeros(3, 3).requires_grad_(),), lambda f: finite(f, zeros(3, 3))),
    "non-finite-weight": ((randn(2),), lambda f: finite(f, randn(2))),
    "nonzero-in-grad-path": (
        (rand(5).requires_grad_(), rand(5).requires_grad_()),
        lambda f: finite(f, zeros(5), zeros(5)),
    ),
    "singular-gradient": ((randn(6, 3),), lambda f: finite(f, randn(6, 3))),
    "uninitialized-read": ((randn(4),), writes_everything),
    "vanishing-epsilon": ((tensor([-1.5, 0.5, 2.0]),), lambda f: finite(f, tensor([30.0]))),
}


def documented(name, tmp_path):
    """The example and the repair, each loaded from a file of its own."""
    functions = []
    for position, code in enumerate(
        re.findall(r"```python\n(.*?)```", all_rules()[name].explanation, re.DOTALL)
    ):
        file = tmp_path / f"snippet_{position}.py"
        file.write_text(code)
        namespace = {"torch": torch, "F": F}
        exec(compile(code, file, "exec"), namespace)
        functions.append(namespace[re.match(r"def (\w+)", code)[1]])
    return functions


def test_each_rule_has_a_trial():
    assert list(all_rules()) == sorted([*TRIALS, "loss-scaling"])


@pytest.mark.parametrize("is_repaired", [False, True])
def test_the_example_of_loss_scaling(is_repaired, tmp_path):
    train_step = documented("loss-scaling", tmp_path)[is_repaired]
    weight = ones(4, requires_grad=True)
    with fxlint.watch() as report:
        train_step(weight.square().sum(), torch.optim.SGD([weight], 0.1), torch.GradScaler("cpu"), [weight])
    assert (weight.max() < 0.99) == is_repaired
    assert [each.rule for each in report.shown] == ["loss-scaling"] * (not is_repaired)


@pytest.mark.parametrize("name", TRIALS)
def test_the_example_fails_and_is_flagged(name, tmp_path):
    example, _ = documented(name, tmp_path)
    batch, behaves = TRIALS[name]
    torch.manual_seed(0)
    assert not behaves(example)
    findings = [each for each in fxlint.check(example, batch).shown if each.rule == name]
    assert findings
    # A NaN that was there before the first op has no line of its own, only a first use.
    is_source = name in ("non-finite-input", "non-finite-weight")
    places = [each.steps[0].location if is_source else each.location for each in findings]
    assert all(each.help for each in findings)
    assert all(place.line and place.column for place in places)


@pytest.mark.parametrize("name", TRIALS)
def test_the_repair_works_and_is_quiet(name, tmp_path):
    _, repair = documented(name, tmp_path)
    batch, behaves = TRIALS[name]
    torch.manual_seed(0)
    assert behaves(repair)
    report = fxlint.check(repair, batch)
    assert (report.status, report.shown) == ("complete", ())


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x / x.abs().sum(),
        lambda x: x.abs().log(),
        lambda x: x.abs().sqrt(),
        lambda x: F.normalize(x, dim=0),
    ],
)
def test_help_in_float16_never_suggests_an_epsilon_that_rounds_away(function):
    (finding,) = fxlint.check(function, (rand(4).half(),)).shown
    epsilons = re.findall(r"1e-\d+", finding.help)
    assert epsilons or "== 0, 1," in finding.help
    assert all(tensor(float(each)).half() > 0 for each in epsilons)


def test_rules_are_readable_without_torch():
    code = "import sys; from fxlint.rules import all_rules; all_rules(); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
