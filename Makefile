PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: demo test test-cuda snapshots soundness lint format docs

demo: $(INSTALLED)
	$(BIN)/fxlint check examples/scatter_mean.py:VoxelPool --exit-zero

# Where Python is told to write no bytecode, each of the tests' many processes would compile the package again.
test: $(INSTALLED)
	$(BIN)/python -m compileall -q fxlint
	$(BIN)/pytest -q -n auto --maxprocesses 4

test-cuda: $(INSTALLED)
	$(BIN)/pytest -q -n auto --maxprocesses 4 tests/cuda

snapshots: $(INSTALLED)
	UPDATE_SNAPSHOTS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 tests/test_snapshots.py

# To shard or resume a sweep, pass SWEEP="--shard 1/4 --log sweep.jsonl", or the same as DERIVATIVES.
soundness: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.soundness.sweep $(SWEEP)
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.soundness.derivatives $(DERIVATIVES)
	OMP_NUM_THREADS=1 SOUNDNESS_CHAINS=1200 $(BIN)/pytest -q tests/soundness/test_chains.py tests/soundness/test_invariant.py

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(INSTALLED)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

docs: $(INSTALLED)
	$(BIN)/python docs/make_rules.py

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
