"""Brings failed environments back, as the pool has decided."""
