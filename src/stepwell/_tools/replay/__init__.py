"""Runs the episode of a failure file again."""
