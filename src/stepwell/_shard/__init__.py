"""Steps a block of environments: the only layer that knows autoreset, seeding and prefetch."""
