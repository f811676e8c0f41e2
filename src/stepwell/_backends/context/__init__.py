"""Gives a fresh worker what a forked one would have seen of its caller, or says what is missing."""
