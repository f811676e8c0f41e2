"""Runs workers in processes on this machine, over shared memory."""
