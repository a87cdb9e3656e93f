"""The share: its geometry, its memory, and how it becomes a whole tensor."""
