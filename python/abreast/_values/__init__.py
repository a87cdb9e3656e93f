"""Tools for what a script holds: tensors, random generators, and values nested in containers."""
