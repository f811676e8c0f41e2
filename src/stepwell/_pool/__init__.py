"""The public engine: which environments are in flight, and assembling their results."""
