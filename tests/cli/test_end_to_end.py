"""The examples, through the command line and the real linter, and on real torch."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from fxlint.cli.main import main
from tests.files import ROOT

EXAMPLES = ROOT / "examples"
EDGES = ["--input", "row=int32[E] in 0..N-1", "--input", "col=int32[E] in 0..N-1", "--input", "n=N"]


@pytest.fixture
def warnings_of(capfd):
    def warnings_of(target, *flags):
        status = main(["check", str(EXAMPLES / target), "--format", "json", *flags])
        (entry,) = json.loads(capfd.readouterr().out)["targets"]
        assert entry["status"] == "complete", entry
        shown = [finding for finding in entry["findings"] if finding["severity"] != "note"]
        assert status == (1 if shown else 0)
        return shown

    return warnings_of


def story(finding):
    """The source of every line that a finding points at."""
    places = [place for place in (finding, *finding["steps"]) if place["file"]]
    return "\n".join(Path(place["file"]).read_text().splitlines()[place["line"] - 1] for place in places)


def example(name):
    torch.manual_seed(0)
    return runpy.run_path(str(EXAMPLES / name))


@pytest.mark.parametrize(
    ("target", "rules"),
    [
        ("scatter_mean.py:VoxelPool", {"div-by-zero"}),
        ("scatter_mean.py:FixedVoxelPool", set()),
        ("half_attention.py:TwoViewAttention", {"fp16-attention"}),
        ("half_attention.py:FixedTwoViewAttention", set()),
        ("full_attention.py:Fused", set()),
        ("full_attention.py:WrittenOut", set()),
        ("iou_loss.py:present_classes", {"nonzero-in-grad-path", "empty-reduction"}),
        ("iou_loss.py:all_classes", {"div-by-zero"}),
        ("iou_loss.py:fixed", set()),
        ("nan_index.py:PeakReader", {"div-by-zero"}),
        ("nan_index.py:FixedPeakReader", set()),
        ("packed_key.py:event_order", {"int-overflow"}),
        ("packed_key.py:fixed_event_order", set()),
    ],
)
def test_examples(warnings_of, target, rules):
    assert {finding["rule"] for finding in warnings_of(target)} == rules


def test_scatter_is_named_as_the_cause(warnings_of):
    (finding,) = warnings_of("scatter_mean.py:VoxelPool")
    assert "count = torch.zeros(VOXELS).scatter_add" in story(finding)


def test_nan_is_followed_to_the_index(warnings_of):
    (finding,) = warnings_of("nan_index.py:PeakReader")
    assert all(code in story(finding) for code in ("moment / weight", ".long()", ".gather("))


def test_size_from_which_int32_wraps(warnings_of):
    (finding,) = warnings_of("edge_ids.py:edge_ids", *EDGES, "--dim", "N=1..100000")
    assert finding["rule"] == "int-overflow"
    assert "46,341" in json.dumps(finding)
    assert warnings_of("edge_ids.py:edge_ids", *EDGES, "--dim", "N=1..40000") == []
    assert warnings_of("edge_ids.py:fixed_edge_ids", *EDGES, "--dim", "N=1..100000") == []


def test_ranges(capfd):
    assert main(["ranges", str(EXAMPLES / "scatter_mean.py:VoxelPool")]) == 0
    assert "[0, 108]" in capfd.readouterr().out


def test_model_that_raises_shows_its_line(capfd):
    assert (
        main(["check", str(EXAMPLES / "scatter_mean.py:VoxelPool"), "--input", "points=float32[108,4]"]) == 2
    )
    err = capfd.readouterr().err
    assert "features = self.encode(points)" in err
    assert "Traceback" not in err


def test_standard_output_holds_only_the_report(tmp_path):
    noise = "import atexit, ctypes\natexit.register(print, 'bye')\nctypes.CDLL(None).puts(b'from C')\n"
    (tmp_path / "noisy.py").write_text(noise + "def f(x):\n    print(x)\n    return x.tanh()\n")
    argv = [
        sys.executable,
        "-m",
        "fxlint",
        "check",
        "noisy.py:f",
        "--input",
        "x=float32[3]",
        "--format",
        "json",
    ]
    done = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert json.loads(done.stdout)["targets"][0]["status"] == "complete"


def test_on_torch_an_empty_voxel_is_nan():
    names = example("scatter_mean.py")
    points, voxel = names["get_inputs"]()
    assert names["VoxelPool"]()(points, voxel).isfinite().all()
    assert names["VoxelPool"]()(points, voxel // 2).isnan().any()
    assert names["FixedVoxelPool"]()(points, voxel // 2).isfinite().all()


@pytest.mark.parametrize(("name", "survives"), [("TwoViewAttention", False), ("FixedTwoViewAttention", True)])
def test_on_torch_half_attention_overflows_backward_only(name, survives):
    names = example("half_attention.py")
    model = names[name]()
    out = model(names["get_inputs"]()[0] * 100)
    (out.sum() * 2**16).backward()
    assert out.isfinite().all()
    assert model.qkv.weight.grad.isfinite().all() == survives


def test_on_torch_both_iou_losses_are_nan():
    names = example("iou_loss.py")
    logits, labels, annotated = names["get_inputs"]()
    unannotated = logits, labels, torch.zeros_like(annotated)
    class_absent = logits - torch.tensor([120, 0, 0, 0]), labels.clamp(min=1), annotated
    assert names["present_classes"](*unannotated).isnan()
    assert names["all_classes"](*class_absent).isnan()
    assert names["fixed"](*unannotated).isfinite()
    assert names["fixed"](*class_absent).isfinite()


def test_on_torch_a_silent_clip_has_no_centre():
    names = example("nan_index.py")
    pitch, voiced = names["get_inputs"]()
    voiced[0] = False
    assert names["PeakReader"]().centre(voiced.float()).isnan().any()
    assert names["FixedPeakReader"]()(pitch, voiced).isfinite().all()


def test_on_torch_the_keys_wrap():
    names = example("packed_key.py") | example("edge_ids.py")
    sensor, tick = torch.tensor([0, 2**15]), torch.tensor([0, 0])
    assert names["event_order"](sensor, tick).tolist() == [1, 0]
    assert names["fixed_event_order"](sensor, tick).tolist() == [0, 1]
    last = torch.tensor([46_340], dtype=torch.int32)
    assert names["edge_ids"](last - 1, last - 1, 46_340) > 0
    assert names["edge_ids"](last, last, 46_341) < 0
    assert names["fixed_edge_ids"](last, last, 46_341) > 0
