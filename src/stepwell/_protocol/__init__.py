"""The typed values that a pool and its workers exchange."""
