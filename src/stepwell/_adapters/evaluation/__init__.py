"""Runs a policy for a fixed set of episodes."""
