"""Runs a pool's commands on one block of environments."""
