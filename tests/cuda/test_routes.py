"""Models that are on a GPU get the reports that they get on the CPU."""

import json
import runpy
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import fxlint
from tests.files import CASES
from tests.runtime.guarding import BAD, GOOD, Pooled, rows
from tests.test_cases import MENDED_BY_TORCH, markers
from tests.test_precision import batches, network


def on_gpu(case, name):
    with torch.device("cuda"):
        module = runpy.run_path(str(case))
        model = module[name](*module.get("get_init_inputs", list)())
        return fxlint.check(model, tuple(module["get_inputs"]()))


@pytest.mark.parametrize("case", sorted(CASES.glob("*.py")), ids=lambda path: path.stem)
def test_the_fault_is_reported_and_its_repair_is_quiet(case):
    faulty, fixed = on_gpu(case, "Model"), on_gpu(case, "Fixed")
    assert (fixed.status, fixed.shown) == ("complete", ()), fixed
    assert bool(faulty.shown) == (case.stem not in MENDED_BY_TORCH), faulty
    assert {each.line for each in faulty.shown} <= set(markers(case)), faulty


@pytest.mark.parametrize("autocast", [None, "float16", "bfloat16"])
def test_torchs_own_layers_are_analysed_in_full(autocast):
    sequence, image = torch.randn(2, 16, 64), torch.randn(2, 4, 8, 8)
    nn = torch.nn
    for model, x in (
        (nn.TransformerEncoderLayer(64, 2, 32, batch_first=True), sequence),
        (nn.LSTM(64, 8, 2, dropout=0.1), sequence),
        (nn.GRU(64, 8, bidirectional=True), sequence),
        (nn.RNN(64, 8), sequence),
        (nn.LSTMCell(64, 8), sequence[0]),
        (nn.GRUCell(64, 8), sequence[0]),
        (nn.Sequential(nn.Linear(64, 64), nn.RMSNorm(64), nn.Dropout(), nn.LayerNorm(64)), sequence),
        (nn.Sequential(nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.MaxPool2d(2), nn.GroupNorm(2, 4)), image),
        (
            nn.Sequential(nn.Conv2d(4, 4, 3, groups=4), nn.InstanceNorm2d(4), nn.Upsample(scale_factor=2)),
            image,
        ),
    ):
        expected = fxlint.check(model, (x,), autocast=autocast)
        report = fxlint.check(model.cuda(), (x.cuda(),), autocast=autocast)
        assert (report.status, report.shown) == (expected.status, expected.shown), (model, report)


def test_a_failing_batch_is_confirmed():
    (finding,) = fxlint.check(Pooled().cuda(), (rows().cuda(), BAD.cuda())).shown
    assert (finding.rule, finding.severity) == ("div-by-zero", "error")


def test_a_failing_input_is_found():
    (finding,) = fxlint.check(Pooled().cuda(), (rows().cuda(), GOOD.cuda()), confirm=True).shown
    assert finding.confirmed


@pytest.mark.parametrize("options", [{}, {"fused": True}, {"foreach": False}], ids=str)
def test_a_training_loop_is_watched(options):
    model, scaler = Pooled().cuda(), torch.amp.GradScaler()
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    with fxlint.watch() as report:
        for _ in range(3):
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.float16):
                loss = model(rows().cuda(), GOOD.cuda()).float().mean()
            scaler.scale(loss / 1024).backward()
            scaler.step(optimizer)
            scaler.update()
    assert (report.status, [each.rule for each in report.shown]) == ("complete", ["div-by-zero"]), report


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_two_attentions_are_compared(dtype):
    def manual(q, k, v, scale=0.125):
        return (q @ k.mT * scale).softmax(-1) @ v

    inputs = tuple(torch.randn(3, 2, 2, 32, 64, device="cuda"))
    same = fxlint.compare(manual, F.scaled_dot_product_attention, inputs, dtype=dtype)
    assert same.equivalent, same
    assert not fxlint.compare(lambda q, k, v: manual(q, k, v, 0.126), manual, inputs, dtype=dtype).equivalent


def test_a_precision_plan_is_that_of_the_cpu():
    ids = batches()
    expected = fxlint.plan_precision(network(planted=1e6), ids)
    model = network(planted=1e6).cuda()
    plan = fxlint.plan_precision(model, [each.cuda() for each in ids])
    assert plan.keep == expected.keep != ()
    assert plan.apply(model)(ids[0].cuda()).isfinite().all()


SCRIPT = """
import torch
device = "cuda" if torch.cuda.is_available() else "cpu"

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 3).to(device)

    def forward(self, x, mask):
        return (self.layer(x.to(device)) * mask.to(device)).sum() / mask.sum()

def get_inputs():
    return [torch.randn(4, 3), torch.ones(4, 1, dtype=torch.bool)]

if __name__ == "__main__":
    model = Model()
    assert model.layer.weight.is_cuda
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(5):
        optimizer.zero_grad()
        model(*get_inputs()).backward()
        optimizer.step()
"""


@pytest.mark.parametrize(
    "command", [["run", "train.py"], ["check", "train.py:Model"], ["check", "."]], ids=str
)
def test_the_command_line_takes_code_that_finds_the_gpu(tmp_path, command):
    (tmp_path / "train.py").write_text(SCRIPT)
    argv = [sys.executable, "-m", "fxlint", command[0], "--format", "json", command[1]]
    run = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 1, run.stderr
    entry = json.loads(run.stdout)["targets"][0]
    assert entry["status"] == "complete", entry
    assert [each["rule"] for each in entry["findings"] if each["severity"] != "note"] == ["div-by-zero"]
