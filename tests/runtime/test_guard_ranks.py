"""The guard under DDP and FSDP2, in two real processes."""

import json
import os
import subprocess
import sys

from tests.files import ROOT
from tests.runtime.two_ranks import SET_UPS


def test_a_fault_on_one_rank_is_raised_on_both_and_training_can_go_on(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    logs = [tmp_path / f"rank{rank}.log" for rank in range(2)]
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.runtime.two_ranks", str(rank), tmp_path / "store"],
            cwd=ROOT, env=environment, stdout=subprocess.PIPE, stderr=log.open("w"),
        )
        for rank, log in enumerate(logs)
    ]  # fmt: skip
    try:
        outputs = [each.communicate(timeout=600)[0] for each in processes]
    finally:
        for each in processes:
            each.kill()
    assert [each.returncode for each in processes] == [0, 0], "\n".join(log.read_text() for log in logs)
    first, second = (json.loads(each.splitlines()[-1]) for each in outputs)
    assert first == second
    for name in SET_UPS:
        steps = first[name]
        assert (steps["clean"], steps["afterwards"], steps["last"], steps["keys"]) == (
            None,
            None,
            None,
            True,
        ), name
        assert steps["forward"][:4] == ["div-by-zero", "forward", 1, 2], name
        assert steps["forward"][4].startswith("step 2, rank 1, forward pass: NaN or inf started here"), name
        assert steps["backward"][:4] == ["singular-gradient", "backward", 0, 3], name
        assert "gain`" in steps["backward"][4], name
        assert steps["input"][:4] == ["non-finite-input", "forward", 1, 4], name
        assert "fsdp" in name or steps["accumulated"][:4] == ["div-by-zero", "forward", 1, 6], name
