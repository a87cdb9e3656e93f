# The checks that `make test` leaves out, as they need GPUs, or root and cluster software.

.PHONY: gpu-check test-cluster

RAY := $(VENV)/ray

## Run the GPU tests and benchmarks on whatever cards are free.
gpu-check: setup
	$(BIN)/abreast doctor --devices gpu --share-devices --trial gpu-check.json
	$(BIN)/pytest -m gpu -rs --capture=no tests/gpu

## As root on Debian: install Slurm, MPICH and Ray, and test under them and across two hosts.
test-cluster: setup $(RAY)/.installed
	command -v slurmctld && command -v mpiexec.mpich && command -v ip || { apt-get update -qq && \
		DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
		slurm-wlm mpich openmpi-bin iproute2; }
	RAY_PACKAGES=$(abspath $(RAY)) $(BIN)/pytest -m cluster tests/launchers

# Apart from the other packages, whose pinned versions it would change.
$(RAY)/.installed: | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --target $(RAY) "ray[train]>=2.50"
	touch $@
