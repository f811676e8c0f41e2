"""Builds, resets and replaces the instances of one environment."""
