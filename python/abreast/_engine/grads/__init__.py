"""Gradients: where they cross between rows and whole tensors, and how they are summed."""
