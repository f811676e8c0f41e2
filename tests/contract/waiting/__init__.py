"""Seeding, prefetch and first-ready stepping."""
