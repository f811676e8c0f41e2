"""Checkpoints, and files that reproduce a failure. See docs/replay.md."""
