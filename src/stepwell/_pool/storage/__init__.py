"""Writes and reads checkpoints, and files that reproduce a failure. See docs/replay.md."""
