# Packages, and whether they work away from the checkout.

.PHONY: dist test-install

## Build the wheel and the sdist into dist/.
dist: $(VENV)/.installed
	$(BIN)/maturin sdist --out dist
	$(BIN)/maturin build --release --interpreter $(BIN)/python --out dist

## Install from the wheel, the sdist and git, and run the demo from each.
test-install: $(VENV)/.installed
	$(BIN)/pytest -m slow tests/install $(ARGS)
