"""`fxlint run`. Each script costs an interpreter, so each test asks several things of it."""

import importlib.util
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from fxlint.cli.main import main
from tests.files import ROOT
from tests.projects import scratch_project  # noqa: F401

TRAIN = """\
import atexit, multiprocessing, sys, torch
from torch import nn
from sibling import Net

assert __name__ == "__main__" and sys.argv[1:] == ["--format", "own", "--", "-x"], sys.argv
print("from the script")
atexit.register(lambda: open("checkpoint", "w").close())
model = torch.compile(Net().cuda())
data = [(torch.randn(3), 1.0)] * 8
loader = torch.utils.data.DataLoader(data, batch_size=4, num_workers=1, multiprocessing_context="fork")
with torch.no_grad():
    model(torch.randn(4, 3)).log()
try:
    for x, weight in loader:
        open("workers", "w").write(str(multiprocessing.active_children()[0].pid))
        loss = (model(x.cuda()) * weight).sum() / weight.sum()
        try:
            loss.backward()
        except BaseException:
            pass
        open("checkpoint", "w").close()
finally:
    open("checkpoint", "w").close()
"""
SIBLING = """\
import torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.empty(3))

    def forward(self, x):
        return x @ self.weight
"""


@pytest.fixture
def run(project, capfd):
    return lambda *argv: (main(["run", *argv]), *capfd.readouterr())


def is_running(pid):
    for _ in range(100):
        status = Path(f"/proc/{pid}/stat")
        if not status.exists() or status.read_text().rpartition(")")[2].split()[0] == "Z":
            return False
        time.sleep(0.05)
    return True


def test_the_first_step_is_reported_and_nothing_follows_it(project, run):
    project.write("my code/train.py", TRAIN)
    project.write("my code/sibling.py", SIBLING)
    project.write("checkpoint", "precious")
    flags = ["--format", "json", "--output", "html=report.html"]
    status, out, err = run(*flags, "my code/train.py", "--format", "own", "--", "-x")
    (entry,) = json.loads(out)["targets"]
    shown = {
        (each["rule"], Path(each["file"]).name) for each in entry["findings"] if each["severity"] != "note"
    }
    assert shown == {("div-by-zero", "train.py"), ("uninitialized-read", "sibling.py")}
    assert (status, entry["status"], entry["target"]) == (1, "complete", "my code/train.py")
    assert "from the script" in err
    assert "div-by-zero" in Path("report.html").read_text()
    assert Path("checkpoint").read_text() == "precious"
    assert not is_running(int(Path("workers").read_text()))


@pytest.mark.parametrize(("flags", "status"), [([], 1), (["--repaired"], 0)])
def test_the_example(run, flags, status):
    outcome, out, err = run(str(ROOT / "examples" / "train.py"), *flags)
    assert (outcome, "warning[div-by-zero]" in out, "epoch 0" in err) == (status, bool(status), True)


def test_a_module_that_only_infers_says_so_and_can_have_a_baseline(project, run):
    project.write("tool/__init__.py", "")
    project.write("tool/infer.py", "import torch\nprint(torch.nn.ReLU()(torch.randn(3)).log())\n")
    status, out, err = run("--write-baseline", "known.json", "-m", "tool.infer", "--help")
    assert status == 0
    assert "the script ran only inference" in out
    assert "wrote 1 finding" in err


def test_an_update_without_backward_is_not_made(project, run):
    project.write(
        "train.py",
        """\
        import torch
        model = torch.nn.Linear(3, 1)
        loss = model(torch.randn(4, 3)).sigmoid().log().sum()
        (gradient,) = torch.autograd.grad(loss, model.weight, create_graph=True)
        model.weight.data -= gradient
        open("checkpoint", "w").close()
        """,
    )
    status, out, _ = run("train.py")
    assert (status, os.path.exists("checkpoint")) == (1, False)
    assert "without `backward`" in out


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("print('done')", "ended without calling a module or `backward`"),
        ("import torch\ntorch.nn.Linear(3, 1)(torch.ones(2))", "the script raised RuntimeError"),
        ("import torch\ntorch.multiprocessing.spawn(print)", "starts processes to train in"),
    ],
)
def test_a_script_without_a_step_fails_with_the_cause(project, run, source, message):
    project.write("train.py", source)
    status, out, err = run("--exit-zero", "train.py", "--strict")
    assert (status, out) == (2, "")
    assert message in err
    assert "fxlint's options come before `train.py`" in err


def test_a_script_that_hangs_is_ended(project, run):
    project.write("train.py", "import time\ntime.sleep(600)")
    status, _, err = run("--timeout", "0.5", "train.py")
    assert status == 2
    assert "timed out" in err


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ([], "name a script"),
        (["-m"], "name a script"),
        (["mm.py"], "there is no file `mm.py`"),
        (["python", "m.py"], "leave out `python`"),
        (["m.py:unit"], "did you mean `fxlint check m.py:unit`"),
        (["tool.train"], "write `-m tool.train`"),
        (["--strcit", "m.py"], "did you mean `--strict`"),
        (["--output", "m.py", "m.py"], "would overwrite a program"),
    ],
)
def test_a_mistaken_call_is_explained(run, argv, message):
    status, out, err = run(*argv)
    assert (status, out) == (2, "")
    assert message in err


LOOP = """\
import logging, sys, torch
from torch import nn
logging.basicConfig(filename="train.log", level=logging.INFO)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
optimizer = torch.optim.Adam(model.parameters())
"""


def entry_of(run, *argv):
    _, out, err = run("--format", "json", *argv)
    return json.loads(out)["targets"][0], err


def shown_in(entry):
    return [(each["rule"], each["line"]) for each in entry["findings"] if each["severity"] != "note"]


def test_logging_goes_on_validation_is_analysed_and_a_checkpoint_ends_the_run(project, run):
    loop = """\
spare = torch.optim.SGD(nn.Linear(1, 1).parameters())
for step in range(1000):
    model(torch.randn(5, 3)).square().mean().backward()
    optimizer.step()
    logging.info("step %d", step)
    print("step", step, file=open("metrics.csv", "a"), flush=True)
    if step == 3:
        with torch.no_grad():
            found = model(torch.randn(5, 3)) > 0
            print(found.sum() / (model(torch.randn(5, 3)) > 0).sum())
    if step == 6:
        torch.save(model.state_dict(), "model.pt")
"""
    project.write("train.py", LOOP + loop)
    project.write("model.pt", "precious")
    entry, _ = entry_of(run, "train.py")
    assert Path("model.pt").read_text() == "precious"
    assert Path("metrics.csv").read_text().splitlines()[-1] == "step 6"
    assert "7 updates, until the script would write model.pt" in entry["assumptions"][-1]
    assert (entry["status"], entry["unchecked"][0]["line"]) == ("partial", 7)
    assert "never stepped" in entry["unchecked"][0]["detail"]


def test_the_last_batch_is_analysed_within_the_steps_and_a_warning_is_confirmed(project, run):
    loop = """\
for x in torch.utils.data.DataLoader(torch.randn(4001, 3), batch_size=4):
    wide = x[:, :1].abs() > 0.01
    loss = (model(x) * wide).sum() / wide.sum()
    loss = loss + model(x).var()
    loss.backward()
    optimizer.step()
    print("stepped")
"""
    project.write("train.py", LOOP + loop)
    entry, err = entry_of(run, "--steps", "5", "--confirm", "train.py")
    assert err.count("stepped") <= 5
    assert sorted(shown_in(entry)) == [("div-by-zero", 9), ("empty-reduction", 10)]
    assert all(each["confirmed"] for each in entry["findings"] if each["severity"] != "note")


@pytest.mark.parametrize("wrap", ["nn.parallel.DistributedDataParallel(model)", "fully_shard(model)"])
def test_two_ranks_give_one_report(project, wrap):
    loop = f"""\
from torch.distributed.fsdp import fully_shard
torch.distributed.init_process_group("gloo")
model = {wrap}
optimizer = torch.optim.AdamW(model.parameters())
while True:
    x = torch.randn(5, 3)
    known = x[:, :1] > -2
    ((model(x) * known).sum() / known.sum()).backward()
    optimizer.step()
"""
    project.write("train.py", LOOP + loop)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [*launcher, "--nproc-per-node", "2", "-m", "fxlint", "run", "--steps", "3", "--exit-zero"]
    done = subprocess.run([*command, "--format", "json", "train.py"], capture_output=True, timeout=300)
    (entry,) = json.loads(done.stdout)["targets"]
    assert (done.returncode, entry["status"], shown_in(entry)) == (0, "complete", [("div-by-zero", 14)])
    assert "3 updates" in entry["assumptions"][-1]


def test_a_loop_that_is_written_for_a_gpu_scales_its_loss_and_stops_though_its_set_up_used_a_weight(
    project, run
):
    loop = """\
assert torch.cuda.device_count() == 1
scaler, first = torch.amp.GradScaler("cuda"), model[0].weight.exp()
while True:
    with torch.autocast("cuda"):
        loss = model(torch.randn(5, 3).cuda()).float().square().mean()
    scaler.scale(loss).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
"""
    project.write("train.py", LOOP + loop)
    entry, _ = entry_of(run, "--steps", "3", "train.py")
    assert shown_in(entry) == [("loss-scaling", 13)]
    assert "3 updates" in entry["assumptions"][-1]


TRAINERS = {
    "lightning": """\
        import lightning, torch
        class Net(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(4, 1)
            def training_step(self, batch, _):
                self.log("loss", loss := self.layer(batch).square().mean())
                return loss
            def configure_optimizers(self):
                return torch.optim.AdamW(self.parameters())
        saving = lightning.pytorch.callbacks.ModelCheckpoint("out", "best", enable_version_counter=False)
        on_gpu = {"accelerator": "gpu", "precision": "16-mixed"}
        trainer = lightning.Trainer(**on_gpu, callbacks=saving, log_every_n_steps=1)
        trainer.fit(Net(), torch.utils.data.DataLoader(torch.randn(16, 4), batch_size=4))
        """,
    "accelerate": """\
        import torch, transformers
        class Net(torch.nn.Linear):
            def forward(self, x):
                return {"loss": super().forward(x).square().mean()}
        arguments = transformers.TrainingArguments("out", bf16=True, logging_steps=1, save_steps=4)
        transformers.Trainer(Net(4, 1), arguments, train_dataset=[{"x": torch.randn(4)}] * 64).train()
        """,
}


@pytest.mark.parametrize("library", TRAINERS)
def test_a_trainer_that_wants_a_gpu_runs_up_to_its_checkpoint(project, run, library):
    if importlib.util.find_spec(library) is None:
        pytest.skip(f"{library} is not installed")
    project.write("train.py", TRAINERS[library])
    checkpoints = ["out/best.ckpt", "out/checkpoint-4/model.safetensors"]
    for each in checkpoints:
        project.write(each, "precious")
    entry, _ = entry_of(run, "train.py")
    assert (entry["status"], shown_in(entry)) == ("complete", [])
    assert "4 backward passes" in entry["assumptions"][-1]
    assert "CUDA's autocast policy on the CPU" in entry["assumptions"]
    assert [Path(each).read_text() for each in checkpoints] == ["precious"] * 2
