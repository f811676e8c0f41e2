"""Decides failures, deadlines and shutdown. Events and times go in; there is no I/O."""
