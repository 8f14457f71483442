PYTHON ?= python3
BIN := .venv/bin
KERNEL_TESTS := tests/theory/backends/triton

.PHONY: install run test reference kernel-check wheel-check bench gpu-check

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
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile --ignore $(KERNEL_TESTS)

reference: install
	$(BIN)/python docs/make_reference.py

# Triton reads TRITON_INTERPRET when it is imported, so compiling needs a process of its own.
kernel-check: install
	TRITON_INTERPRET=1 OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 \
		tests/theory/backends/test_every_backend.py $(KERNEL_TESTS)/test_interpreted.py
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 $(KERNEL_TESTS)/test_compilation.py

wheel-check: install
	bash .ci/wheel-check

# TransformerLens needs an older transformers, so it gets an environment of its own.
.venv-lens/installed:
	$(PYTHON) -m venv .venv-lens
	.venv-lens/bin/pip install --quiet torch==2.16.0 transformer_lens==4.5.0
	touch $@

# ONLY is a row of the suite or a pattern, as in make bench ONLY=attribute.
ifdef ONLY
bench: install
	$(BIN)/python -m benchmarks.suite $(CORPUS) --only "$(ONLY)"
else
bench: install .venv-lens/installed
	$(BIN)/python -m benchmarks.suite $(CORPUS)
	$(BIN)/python -m benchmarks.fit $(CORPUS)
	$(BIN)/python -m benchmarks.synthetic
	$(BIN)/python -m benchmarks.particles
endif

# It installs nothing: without .venv it takes the machine's own Python, and its build of torch.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu
