"""This worker: its place in the run, its card, and what it shows and says."""
