"""Runs workers in this process, in child processes or on Ray."""
