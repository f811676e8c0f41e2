"""Decides deadlines and restarts. Events and the time go in, decisions come out; no I/O."""
