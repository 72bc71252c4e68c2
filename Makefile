PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-lowest lint bench

demo: .venv/installed-core
	$(BIN)/bigfkc demo

test: .venv/installed-dev
	$(BIN)/pytest -n 2 --dist loadfile

# A short test on the lowest versions that pyproject.toml allows, in an environment of their own.
# Beside anndata's array_api_compat, scikit-learn 1.6 imports its estimator checks only with SCIPY_ARRAY_API set.
LOWEST_TESTS := tests/released tests/storage tests/numerics tests/neighbours tests/estimators tests/runtime/test_cluster.py

test-lowest: $(BIN)/python
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv-lowest
	$(BIN)/uv pip compile --quiet --python .venv-lowest --resolution lowest-direct --no-deps --extra all pyproject.toml \
		--output-file .venv-lowest/lowest.txt
	$(BIN)/uv pip install --quiet --python .venv-lowest --constraint .venv-lowest/lowest.txt --editable ".[dev]"
	SCIPY_ARRAY_API=1 NUMBA_CACHE_DIR=$(CURDIR)/.venv-lowest/numba \
		.venv-lowest/bin/pytest -n 2 --dist loadfile $(LOWEST_TESTS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed-bench
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".$(if $(filter core,$*),,[$*])"
	touch $@
