# The whole suite, from the wheel, on the oldest and the newest versions that are supported.

.PHONY: test-matrix test-oldest test-newest wheel

OLDEST_TORCH := $(shell sed -n 's/.*"torch>=\([0-9.]*\)".*/\1/p' pyproject.toml)
WHEELS := $(VENV)/wheels

.venv-oldest: MATRIX_PYTHON := 3.10
.venv-oldest: MATRIX_PACKAGES := -r requirements/dev.in 'torch==$(OLDEST_TORCH).*'
.venv-newest: MATRIX_PYTHON := 3.15
.venv-newest: MATRIX_PACKAGES := -r requirements/dev.txt

## Run both. For one: make test-oldest ARGS=tests/corpus
test-matrix: test-oldest test-newest

test-oldest test-newest: test-%: wheel | .venv-%
	$(BIN)/uv pip install --quiet --compile-bytecode --python .venv-$*/bin/python \
		--reinstall --no-deps $(WHEELS)/*.whl
	.venv-$*/bin/pytest --numprocesses 2 --dist loadfile $(ARGS)

wheel: $(VENV)/.installed
	rm -rf $(WHEELS)
	$(BIN)/maturin build --quiet --release --interpreter $(BIN)/python --out $(WHEELS)

.venv-oldest .venv-newest: | $(BIN)/uv
	rm -rf $@.part
	$(BIN)/uv venv --quiet --relocatable --python $(MATRIX_PYTHON) $@.part
	$(BIN)/uv pip install --quiet --compile-bytecode --python $@.part/bin/python $(MATRIX_PACKAGES)
	mv $@.part $@
