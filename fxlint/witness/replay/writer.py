"""Writing the test for a witness, once it has been seen to fail."""

from __future__ import annotations

import itertools
import os
import re
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fxlint.capture.core.program import Construction
from fxlint.config import Options
from fxlint.report.source import display_path, position, printable
from fxlint.targets.address import Address, package_root
from fxlint.witness.replay.script import Detail, Script
from fxlint.witness.result import Witness
from fxlint.witness.search import really_running

_LARGEST_FILE = 5 << 20

_FROM_FILE = """\
FILE = (Path(__file__).parent / {path!r}).resolve()
sys.path.insert(0, str(FILE.parent))
spec = importlib.util.spec_from_file_location({name!r}, FILE)
code = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
{seed}spec.loader.exec_module(code)
"""
_FROM_PACKAGE = """\
sys.path.insert(0, str((Path(__file__).parent / {path!r}).resolve()))
{seed}code = importlib.import_module({name!r})
"""


@dataclass(frozen=True)
class TestWriter:
    __test__ = False  # Not for pytest to collect.

    directory: Path
    address: Address
    made: Construction | None
    options: Options

    def __call__(self, witness: Witness) -> str:
        """Returns a note for the finding, which says where the test is or why there is none."""
        if self.made is None:
            return "no test was written, since an exported program has no code to repair"
        try:
            script = self._failing_script(witness, self.made)
            if script is None:
                return "no test was written, since none that needs only torch fails in the same way"
            text = self._source(witness, script, self.made)
            if len(text) > _LARGEST_FILE:
                return "no test was written, since the tensors that it needs are too large"
            return (
                f"{display_path(str(self._saved(witness, text)))} is a test that fails until this is repaired"
            )
        except Exception as error:  # The finding stands all the same.
            return f"no test was written: {type(error).__name__}: {error}"

    def _failing_script(self, witness: Witness, made: Construction) -> Script | None:
        runner = witness.runner
        with really_running():
            raised = runner.run(witness.changed).error
            for detail in Detail:
                script = Script(witness, made, self.options, detail)
                names: dict[str, Any] = {"code": made.module}
                exec("\n".join([*script.standard_imports, *script.torch_imports, script.body]), names)
                try:
                    with runner.lent():
                        names[script.name]()
                except Exception as error:
                    if type(error) is (
                        type(raised) if raised else ArithmeticError if witness.symptom.op else AssertionError
                    ):
                        return script
        return None

    def _source(self, witness: Witness, script: Script, made: Construction) -> str:
        finding = witness.finding
        where = f" at {position(finding.location)}" if finding.location else ""
        paragraphs = [
            f"{finding.rule}{where}: {finding.message}.",
            f"It {witness.sentence}.",
            f"Help: {finding.help}.",
        ]
        story = "\n\n".join(textwrap.fill(printable(each), 100) for each in paragraphs)
        docstring = story.replace("\\", "\\\\").replace('"', '\\"')
        importing = self._importing(made)
        util = "import importlib.util" if "importlib.util" in importing else "import importlib"
        standard = [*sorted([*script.standard_imports, util, "import sys"]), "from pathlib import Path"]
        parts = [
            f'"""{docstring}\n"""',
            "\n".join(standard),
            "\n".join(script.torch_imports),
            importing,
            script.body,
        ]
        return "\n\n".join(parts)

    def _importing(self, made: Construction) -> str:
        file, module = self.address.file, made.module.__name__
        seed = "torch.manual_seed(0)\n" * (made.args is None)  # The import builds the model.
        if file is None:
            return _FROM_PACKAGE.format(path=self._from_here(Path.cwd()), name=module, seed=seed)
        root = package_root(file)
        if root == file.parent and made.module.__package__:  # Its relative imports need a package around it.
            root = file.parents[made.module.__package__.count(".") + 1]
        if root == file.parent:
            return _FROM_FILE.format(path=self._from_here(file), name=module, seed=seed)
        name = ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
        return _FROM_PACKAGE.format(path=self._from_here(root), name=name, seed=seed)

    def _from_here(self, path: Path) -> str:
        return Path(os.path.relpath(path.resolve(), self.directory.resolve())).as_posix()

    def _saved(self, witness: Witness, text: str) -> Path:
        """A file that is there already is kept, since its owner may have edited it."""
        address, finding = self.address, witness.finding
        words = (address.file.stem if address.file else address.container, address.name, finding.rule)
        stem = re.sub(r"[^a-z0-9]+", "_", "_".join(("test", *words)).lower())
        self.directory.mkdir(parents=True, exist_ok=True)
        for attempt in itertools.count(1):
            path = self.directory / f"{stem}{f'_{attempt}' * (attempt > 1)}.py"
            try:
                with path.open("xb") as file:
                    file.write(text.encode())
                break
            except FileExistsError:
                if path.is_file() and path.read_bytes() == text.encode():
                    break
        return path
