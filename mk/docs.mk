.PHONY: docs

## Make docs/python-api.md again, after a change to a public signature or docstring.
docs: setup
	page=$$($(BIN)/python tests/docs/python_api.py) && printf '%s\n' "$$page" > docs/python-api.md
