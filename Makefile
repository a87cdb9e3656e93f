PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

.PHONY: setup test build-rust-tests test-rust test-python soak
.PHONY: lint lint-rust lint-python format lock clean

## Build an optimised install in .venv.
setup: $(VENV)/.installed
	VIRTUAL_ENV=$(abspath $(VENV)) PATH="$(abspath $(BIN)):$$PATH" maturin develop --quiet --release --uv
	$(BIN)/python -m compileall -q python

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet uv

# Without bytecode, `import torch` takes twice as long wherever Python may not write it.
$(VENV)/.installed: requirements/dev.txt | $(BIN)/uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python -r $<
	touch $@

## Run every test that needs no GPU and no cluster.
test: test-rust test-python

build-rust-tests:
	cargo test --quiet --no-run

test-rust:
	cargo test --quiet

test-python: setup
	$(BIN)/pytest --numprocesses 2 --dist loadfile

## Run the long forms of the sameness tests: 5 workers, 4,000 random models, all torch's samples.
soak: setup
	$(BIN)/pytest -m slow tests/corpus tests/split tests/compiled tests/devices tests/unedited \
		tests/checkpoints tests/optim

lint: lint-rust lint-python

lint-rust: $(VENV)/.installed
	cargo fmt --check
	PYO3_PYTHON=$(abspath $(BIN))/python cargo clippy --quiet --workspace --all-targets -- -D warnings

lint-python: setup
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/python tests/lint/outside_compat.py python
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy
	$(BIN)/python -m mypy.stubtest --concise --mypy-config-file tests/install/stubtest.ini \
		--allowlist tests/install/stubtest.allow abreast._native

format: $(VENV)/.installed
	cargo fmt
	$(BIN)/ruff check --fix --exit-zero --quiet
	$(BIN)/ruff format

## Pin the development packages again, after a change to a list in requirements/.
lock: | $(BIN)/uv
	for set in dev trainers; do \
		$(BIN)/uv pip compile --quiet --universal --python-version 3.10 --no-header --no-annotate \
			requirements/$$set.in -o requirements/$$set.txt || exit; \
	done

clean:
	cargo clean
	rm -rf $(VENV) dist python/abreast/*.so

include mk/*.mk
