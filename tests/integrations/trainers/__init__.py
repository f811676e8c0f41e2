"""Real trainers, and the simulators that come with them."""
