"""A vector environment for RockRL. It does not need RockRL itself."""

from stepwell._adapters.rockrl import VectorizedEnv

__all__ = ["VectorizedEnv"]
