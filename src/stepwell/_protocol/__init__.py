"""What a pool and its workers agree on: their messages, and the rules for failures."""
