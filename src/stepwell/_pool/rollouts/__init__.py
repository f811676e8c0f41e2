"""Checks, runs and presents rollouts, for `Pool.collect` and its relatives."""
