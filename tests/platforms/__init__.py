"""The short tests that run on every Python and system."""
