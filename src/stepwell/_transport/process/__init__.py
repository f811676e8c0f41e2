"""Runs shards in processes on this machine, over shared memory."""
