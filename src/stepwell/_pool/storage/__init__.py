"""Files of episodes: checkpoints, and those that reproduce a failure. docs/file-format.md."""
