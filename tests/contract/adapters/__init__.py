"""Each adapter against the interface that it replaces."""
