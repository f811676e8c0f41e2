"""Steps a block of environments, with the features that are on."""
