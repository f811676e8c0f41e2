"""Runs workers on a Ray cluster: an actor on each node, which runs workers as a pool would."""
