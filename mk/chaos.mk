.PHONY: chaos

## Throw 1,000 seeded faults at training runs. For others: make chaos CHAOS="--faults 20 --seed 7"
chaos: setup
	PYTHONPATH=tests $(BIN)/python tests/run/chaos.py $(CHAOS)
