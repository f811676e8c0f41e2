"""Finds out whether an environment gives the same numbers in parallel, and if not, why."""
