"""Decides what follows each failure, and keeps the journal from which episodes are replayed."""
