"""Stepwell's tests. A package, so that workers can import what the tests define."""
