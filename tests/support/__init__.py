"""Environments, comparisons and checks that the tests share."""
