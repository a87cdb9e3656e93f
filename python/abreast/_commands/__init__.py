"""What the commands run inside Python. `worker` is where `abreast run` begins."""
