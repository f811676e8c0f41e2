"""Faults of every kind, at every stage, with real processes."""
