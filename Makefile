# ONNX Runtime has no build for a later Python yet.
VERSION := $(shell cat .python-version)
PYTHON ?= python$(VERSION)
PORT ?= 8000
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: setup demo test lint bench lock

setup: $(INSTALLED)

$(INSTALLED): .python-version pyproject.toml requirements/server.txt requirements/dev.txt
	@command -v $(PYTHON) >/dev/null || { echo 'Motionboard needs Python $(VERSION): install it, or run make PYTHON=path/to/it'; exit 1; }
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet -r requirements/dev.txt
	$(BIN)/pip install --quiet --no-deps --no-build-isolation --editable .
	@touch $@

demo: setup
	@MOTIONBOARD_HOME="$${MOTIONBOARD_HOME:-$(CURDIR)/.demo}" exec $(BIN)/motionboard demo --port $(PORT)

# Compile first, so that the processes that the tests start do not each compile the source.
test: setup
	$(BIN)/python -m compileall -q app benchmarks evaluator migrations models motionboard store worker
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup
	$(BIN)/python -m benchmarks

# Needs uv. The Docker image installs server.txt; dev.txt holds the same versions and the tools.
# torch's CUDA libraries are not listed: it requires them itself, except in its CPU builds.
LOCK := uv pip compile --quiet --universal --upgrade --python-version $(VERSION) --no-header --no-annotate pyproject.toml
lock:
	$(LOCK) --extra server --extra models --extra mocap -o requirements/server.txt
	$(LOCK) --all-extras -c requirements/server.txt -o requirements/dev.txt
	sed -i -E '/^nvidia-curand=/!{/^(cuda-|nvidia-|triton=)/d}' requirements/*.txt
