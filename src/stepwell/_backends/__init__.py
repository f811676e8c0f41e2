"""Runs workers in this process, in child processes, on threads or on Ray."""
