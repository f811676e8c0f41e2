"""Chooses the actions of a rollout and records its steps, in a worker or in the caller."""
