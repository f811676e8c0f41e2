"""Stepwell's algorithms, with stock SB3 as the oracle."""
