.PHONY: docs

## Make the pages that come from the code again: the Python API, and what we patch.
docs: setup
	page=$$($(BIN)/python tests/docs/python_api.py) && printf '%s\n' "$$page" > docs/python-api.md
	page=$$($(BIN)/python tests/docs/patches_page.py) && printf '%s\n' "$$page" > docs/patches.md
