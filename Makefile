PYTHON ?= python3
BIN := .venv/bin

.PHONY: install run test wheel-check bench gpu-check

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@

run: install
	$(BIN)/attnfield analyze

test: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile

wheel-check: install
	bash .ci/wheel-check

# TransformerLens needs an older transformers, so it gets an environment of its own.
.venv-lens/installed:
	$(PYTHON) -m venv .venv-lens
	.venv-lens/bin/pip install --quiet torch==2.13.0 transformer_lens==4.5.0
	touch $@

bench: install .venv-lens/installed
	$(BIN)/python -m benchmarks.suite $(CORPUS)
	$(BIN)/python -m benchmarks.fit $(CORPUS)
	$(BIN)/python -m benchmarks.synthetic
	$(BIN)/python -m benchmarks.particles

gpu-check: install
	$(BIN)/python -m benchmarks.gpu_check
