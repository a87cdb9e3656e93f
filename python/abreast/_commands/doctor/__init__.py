"""The parts of `abreast doctor` that need torch."""
