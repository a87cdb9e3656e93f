.PHONY: test-trainers

## Install Hugging Face's Trainer, Lightning, Optuna and their like, and run them unchanged.
test-trainers: setup
	$(BIN)/uv pip install --quiet --python $(BIN)/python -r requirements/trainers.txt
	$(BIN)/pytest -m trainers tests/unedited
