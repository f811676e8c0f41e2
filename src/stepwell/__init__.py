"""Step many reinforcement-learning environments in parallel."""

__version__ = "0.1.0"
