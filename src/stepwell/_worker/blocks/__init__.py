"""Steps a block of environments, and the wrappers that add features to that."""
