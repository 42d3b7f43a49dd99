"""Whatever a target does costs that target alone, and no process is left behind."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.projects import MODEL, scratch_project  # noqa: F401

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

TROUBLE = (
    MODEL
    + """
import ctypes, os, re, signal, subprocess
def hangs(x):
    re.match(r"(a+)+$", "a" * 99 + "b")
def crashes(x):
    ctypes.string_at(0)
def exits(x):
    os._exit(0)
def is_killed(x):
    os.kill(os.getpid(), signal.SIGKILL)
def lacks_memory(x):
    bytearray(1 << 60)
def is_interrupted(x):
    raise KeyboardInterrupt
def starts_a_child(x):
    child = subprocess.Popen(["sleep", "600"])
    with open("draft", "w") as file:
        file.write(f"{os.getpid()} {child.pid}")
    os.rename("draft", "pids")
    return x
def starts_a_child_and_hangs(x):
    hangs(starts_a_child(x))
def breaks_torch(x):
    torch.Tensor.tanh = None
    return x
"""
)


def line_of(text):
    return TROUBLE[: TROUBLE.index(text)].count("\n") + 1


def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def assert_all_end(pids):
    assert len(pids) == 2
    eventually(lambda: not any(map(is_running, pids)))


@pytest.mark.parametrize("jobs", ["1", "3"])
def test_each_failure_is_named_and_the_rest_are_checked(project, jobs):
    project.write("modèle.py", TROUBLE)
    expected = {
        "crashes": ("crashed the interpreter with SIGSEGV", line_of("string_at")),
        "exits": ("exit status 0", None),
        "is_killed": ("running out of memory", None),
        "lacks_memory": ("ran out of memory", line_of("bytearray")),
        "is_interrupted": ("raised KeyboardInterrupt", line_of("raise Key")),
    }
    names = ["unit", *expected, "breaks_torch", "safe"]
    first, *failed, _, last = project.entries(*(f"modèle.py:{name}" for name in names), "--jobs", jobs)
    assert (len(first["findings"]), last["status"]) == (1, "complete")
    for entry, (message, line) in zip(failed, expected.values(), strict=True):
        assert message in entry["error"]
        assert line is None or (entry["error_location"]["file"], entry["error_location"]["line"]) == (
            "modèle.py",
            line,
        )


def test_hang_is_shown_at_its_line(project):
    project.write("t.py", TROUBLE)
    project.configure('targets = [{ target = "t.py:starts_a_child_and_hangs", timeout = 3 }, "t.py:unit"]')
    status, out, err = project.check("--jobs", "1")
    assert status == 2
    assert "timed out after 3 s" in err
    assert f"t.py:{line_of('re.match')} in hangs" in err
    assert "t.py:unit: 1 warning" in out
    assert_all_end(Path("pids").read_text().split())


def test_what_a_target_started_ends_with_it(project):
    project.write("t.py", TROUBLE)
    assert project.check("t.py:starts_a_child")[0] == 0
    assert_all_end(Path("pids").read_text().split())


def test_output_does_not_depend_on_jobs(project):
    project.write("slow.py", "import time\ntime.sleep(0.3)\n" + MODEL)
    project.write("t.py", TROUBLE)
    targets = ["slow.py:unit", "t.py:safe", "t.py:exits", "gone.py:f", "t.py:unit", "m.py:unit"]
    assert project.check(*targets, "--jobs", "1") == project.check(*targets, "--jobs", "4")


def test_targets_run_side_by_side(project):
    meet = (
        "def {0}(x):\n    open('{0}', 'w').close()\n    while not os.path.exists('{1}'): pass\n    return x\n"
    )
    project.write("p.py", "import os\n" + MODEL + meet.format("a", "b") + meet.format("b", "a"))
    assert project.check("p.py:a", "p.py:b", "p.py:safe", "--jobs", "2", "--timeout", "60")[0] == 0


@pytest.mark.parametrize(("library", "imports"), [("", 2), ("assert sys.ready", 5)])
def test_libraries_are_not_imported_for_every_target(project, monkeypatch, library, imports):
    """One that cannot do without the user's code is, after one try."""
    packages = Path("packages").resolve()
    project.write(
        packages / "heavy.py", f"import os, sys\nopen(os.environ['LOG'], 'a').write('x')\n{library}"
    )
    monkeypatch.syspath_prepend(packages)
    monkeypatch.setattr("fxlint.cli.process.libraries.is_installed", lambda file: "packages" in file)
    project.write(
        "h.py", "import os, sys\nos.environ['LOG'] = 'log'\nsys.ready = True\nimport heavy\n" + MODEL
    )
    assert project.check(*["h.py:safe"] * 4, "--jobs", "1")[0] == 0
    assert len(Path("log").read_text()) == imports


def test_source_that_is_in_no_file_reaches_the_report(project):
    project.write(
        "g.py",
        f"""
        import linecache
        text = {MODEL!r}
        linecache.cache["<made>"] = (0, None, text.splitlines(True), "<made>")
        exec(compile(text, "<made>", "exec"))
        """,
    )
    assert "return x / x.sum()" in project.check("g.py:unit")[1]


def test_where_forking_is_not_safe(project, monkeypatch):
    monkeypatch.setattr("fxlint.cli.process.pool.can_fork", lambda: False)
    assert project.shown("m.py:unit") == [("div-by-zero", 5)]


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_no_process_survives_the_parent(project, number, status):
    """On a terminal, so that this also sees the progress line."""
    project.write("t.py", TROUBLE)
    screen, terminal = os.openpty()
    argv = [
        sys.executable,
        "-m",
        "fxlint",
        "check",
        "t.py:safe",
        "t.py:unit",
        "t.py:starts_a_child_and_hangs",
    ]
    with subprocess.Popen(
        [*argv, "--jobs", "1"],
        stderr=terminal,
        env={**os.environ, "TERM": "xterm"},
        # If the tests are a shell's background job, the command would inherit that Ctrl-C is ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as run:
        try:
            eventually(Path("pids").exists)
            run.send_signal(number)
            assert run.wait(60) == status
        finally:
            run.kill()
    assert_all_end(Path("pids").read_text().split())
    shown = os.read(screen, 1 << 16).decode()
    os.close(screen)
    os.close(terminal)
    assert "] 1/3" in shown
    assert "Traceback" not in shown
