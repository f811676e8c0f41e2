"""Detects environments that go wrong, or run slowly, when they share a process."""
