"""Runs shards somewhere, and reports their replies or their deaths."""
