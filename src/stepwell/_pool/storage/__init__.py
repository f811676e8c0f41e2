"""Writes and reads checkpoints and failure files. See docs/reference/formats.md."""
