"""`plan_precision` and `fxlint precision`, on small models with planted weights."""

import copy
import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxlint
from fxlint.cli.main import main
from fxlint.precision.text import source_of
from tests.projects import scratch_project  # noqa: F401


class RMSNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(width) + 0.5)

    def forward(self, x):
        x = x.float()
        return self.weight * (x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)).to(self.weight.dtype)


class Block(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm, self.up, self.down = norm(32), nn.Linear(32, 64), nn.Linear(64, 32)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


def network(norm=nn.LayerNorm, planted=1.0):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(50, 32), Block(norm), Block(norm), norm(32), nn.Linear(32, 50))
    with torch.no_grad():
        model[1].down.weight.mul_(planted)
    return model.eval()


def batches():
    return [torch.randint(50, (2, 7)) for _ in range(2)]


def verdicts(plan):
    return {each.module: each.verdict for each in plan.layers}


def error_of(narrow, model, batch):
    return float((narrow(batch).float() - model(batch)).norm().detach() / model(batch).norm().detach())


@pytest.mark.parametrize("norm", [nn.LayerNorm, RMSNorm])
def test_a_healthy_model_is_proven_and_keeps_nothing(norm):
    model = network(norm)
    before = copy.deepcopy(model.state_dict())
    plan = fxlint.plan_precision(model, batches())
    assert (plan.keep, set(verdicts(plan).values())) == ([], {"proven"})
    assert list(verdicts(plan))[:4] == ["0", "1.norm", "1.up", "1"]
    assert all(each.peak <= each.bound for each in plan.layers)
    assert plan.bytes_after * 2 == plan.bytes_before
    assert all(torch.equal(each, before[name]) for name, each in model.state_dict().items())
    assert all(each.requires_grad for each in model.parameters())


@pytest.mark.parametrize("norm", [nn.LayerNorm, RMSNorm])
def test_a_planted_overflow_is_named_and_repaired(norm):
    model, (unseen, _) = network(norm, planted=3e5), batches()
    plan = fxlint.plan_precision(model, batches())
    assert [each.module for each in plan.layers if each.is_start] == ["1.down"]
    assert plan.keep == ["1.down", "2.norm", "3"]
    assert not copy.deepcopy(model).half()(unseen).isfinite().all()
    planned, by_source = plan.apply(copy.deepcopy(model)), copy.deepcopy(model)
    exec(source_of(plan), {"model": by_source, "torch": torch})
    assert planned.state_dict().keys() == model.state_dict().keys()
    assert error_of(planned, model, unseen) < 5e-3
    assert plan.relative_error < 5e-3
    assert torch.equal(by_source(unseen), planned(unseen))
    assert "an overflow starts in `1.down`" in str(plan)


class Scores(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.out = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        scores = (self.query(x) * 500) @ (self.key(x) * 500).mT
        return self.out((scores.clamp(-6e4, 6e4) / 1e5).softmax(-1) @ x)


def test_an_overflow_between_layers_is_found_though_a_clamp_hides_it():
    torch.manual_seed(0)
    model, x = nn.Sequential(Scores()), torch.randn(2, 5, 8)
    plan = fxlint.plan_precision(model, [x])
    assert (plan.keep, plan.kept_share, verdicts(plan)["0"]) == (["0"], 0, "overflows")
    assert error_of(plan.apply(copy.deepcopy(model)), model, x) < 5e-3


def test_an_overflow_that_saturates_needs_nothing():
    class Gelu(nn.Module):
        def forward(self, x):
            return 0.5 * x * (1 + torch.tanh(0.8 * (x + 0.045 * x**3)))

    plan = fxlint.plan_precision(nn.Sequential(nn.Linear(4, 4), Gelu()), [200 * torch.randn(8, 4)])
    assert (plan.keep, verdicts(plan)["1"]) == ([], "fits")


def test_values_that_underflow_are_counted():
    model = nn.Linear(4, 4, bias=False)
    assert fxlint.plan_precision(model, [1e-9 * torch.randn(8, 4)]).layers[0].underflow == 1


@pytest.mark.parametrize(
    ("dtype", "kept", "tolerance"), [("bfloat16", [], 0.03), ("float8", ["1.down"], 0.15)]
)
def test_other_dtypes(dtype, kept, tolerance):
    model, (unseen, _) = network(planted=3e3), batches()
    plan = fxlint.plan_precision(model, batches(), dtype)
    planned, by_source = plan.apply(copy.deepcopy(model)), copy.deepcopy(model)
    exec(source_of(plan), namespace := {"model": by_source, "torch": torch})
    assert plan.keep == kept
    assert error_of(planned, model, unseen) < tolerance
    assert torch.equal(namespace["model"](unseen), planned(unseen))
    assert planned[4].weight.dtype is plan.casts.dtype


def test_torchs_own_transformer_layer():
    model, x = (
        nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, norm_first=True).eval(),
        torch.randn(2, 5, 16),
    )
    with torch.no_grad():
        model.self_attn.out_proj.weight.mul_(2e5)
    plan = fxlint.plan_precision(model, [x])
    assert {"self_attn", "self_attn.out_proj"} <= set(plan.keep)
    assert error_of(plan.apply(copy.deepcopy(model)), model, x) < 5e-3


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    "norm", [nn.LayerNorm, RMSNorm, lambda n: nn.LayerNorm(n, 1e-12), lambda n: nn.RMSNorm(n, 1e-6)]
)
def test_no_input_passes_a_bound_and_some_come_near(norm, dtype):
    torch.manual_seed(0)
    model = nn.Sequential(norm(96), nn.Linear(96, 24))
    for each in model.parameters():
        nn.init.normal_(each)
    model = model.to(dtype).requires_grad_(False)
    (bounds,) = fxlint.check(
        model, torch.randn(2, 96).to(dtype), inputs=f"input={str(dtype)[6:]}[2,96] in -50..50"
    ).outputs
    aligned = F.normalize((model[1].weight * model[0].weight).float(), dim=1, p=float("inf"))
    nearly_equal = torch.rand(500, 1) * 49 + torch.randn(500, 96) * torch.logspace(-7, -1, 500)[:, None]
    rows = torch.cat([*(aligned * size for size in (50, -50, 1e-2, -1e-5)), nearly_equal, 50 * torch.eye(96)])
    results = model(rows.to(dtype)).float()
    assert bounds.min <= results.min()
    assert results.max() <= bounds.max
    assert dtype is torch.float32 or getattr(model[0], "eps", 1) < 1e-9 or results.max() > 0.6 * bounds.max


def test_a_frozen_convolution_stays_within_its_bound():
    torch.manual_seed(0)
    model = nn.Conv2d(2, 3, 3, padding=1).half().requires_grad_(False)
    (bounds,) = fxlint.check(model, inputs="input=float16[1,2,3,3] in -1..1").outputs
    reached = float(model(model.weight.sign()).max())
    assert reached <= bounds.max < 1.1 * reached


def test_check_warns_of_a_frozen_model_from_its_real_sizes():
    healthy, planted = (network(planted=each).requires_grad_(False) for each in (1, 3e5))
    assert fxlint.check(healthy, batches()[0], dtype="float16", eval=True).findings == ()
    planted[1].down = nn.Sequential(planted[1].down, nn.Hardtanh(-100, 100))
    (finding,) = fxlint.check(planted, batches()[0], dtype="float16", eval=True).shown
    assert (finding.module, "on the example, but float16 ends" in finding.message) == ("1.down.0", True)


@pytest.mark.parametrize(
    ("model", "given", "message"),
    [
        (nn.Linear(3, 3), [torch.ones(3), torch.ones(4)], "batch 2 does not fit the model"),
        (nn.Linear(3, 3), torch.ones(3), "takes a list of batches"),
        (nn.Linear(3, 3), [], "no batch"),
        (nn.Linear(3, 3), ["text"], "batch 1 must be a tuple"),
        (nn.Linear(3, 3, device="meta"), [torch.ones(3)], "has no real values"),
        (nn.Linear(3, 3).half(), [torch.ones(3)], "is float16 already"),
        (torch.relu, [torch.ones(3)], "a plan is for a module"),
    ],
)
def test_a_mistake_is_explained(model, given, message):
    with pytest.raises(fxlint.FxlintError, match=message):
        fxlint.plan_precision(model, given)


def test_the_command(project, capfd):
    project.write(
        "m.py", "from tests.test_precision import network\ndef load(): return network(planted=3e5)\n"
    )
    torch.save([(each,) for each in batches()], "batches.pt")
    project.write("junk.pt", "not a batch")
    assert main(["precision", "m.py:load", "--batches", "batches.pt", "--output", "plan.json"]) == 1
    assert "on these 2 batches only" in capfd.readouterr().out
    assert json.loads(Path("plan.json").read_text())["keep"][0] == "1.down"
    assert main(["precision", "m.py:load", "--format", "html"]) == 1
    assert "made-up inputs" in capfd.readouterr().out
    assert main(["precision", "m.py:load", "--batches", "junk.pt"]) == 2
    assert "`junk.pt` is no batch" in capfd.readouterr().err


def test_a_side_that_no_batch_takes_counts_against_a_proof():
    class Rare(nn.Module):
        def forward(self, x):
            squashed = x.tanh()
            return squashed * 300 * 300 if squashed.min() > 0.9 else squashed

    assert verdicts(fxlint.plan_precision(nn.Sequential(Rare()), [torch.randn(4, 8)]))["0"] == "fits"


def test_a_batch_of_another_shape_that_passes_a_bound_voids_the_proof():
    class Total(nn.Module):
        def forward(self, x):
            return x.sigmoid().sum()

    (layer,) = fxlint.plan_precision(Total(), [torch.randn(4), torch.randn(400)]).layers
    assert (layer.verdict, layer.bound) == ("fits", None)


def test_a_frozen_weight_that_the_model_writes_to_gives_no_bound():
    class Growing(nn.Linear):
        def forward(self, x):
            result = super().forward(x.tanh())
            self.weight.mul_(2)
            return result

    model, x = Growing(4, 4).requires_grad_(False), torch.randn(8, 4)
    (bounds,) = fxlint.check(model, x).outputs
    largest = max(float(model(x).max()) for _ in range(12))
    assert bounds.max is None or largest <= bounds.max
