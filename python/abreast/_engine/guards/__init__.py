"""Checks that the workers still compute the same."""
