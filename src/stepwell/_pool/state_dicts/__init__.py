"""Saves and loads a pool together with the vector wrappers around it."""
