"""Adapters, each of which translates a pool, or a batched simulator, for one library."""
