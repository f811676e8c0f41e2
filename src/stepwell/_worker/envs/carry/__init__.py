"""Takes the state that outlives an episode from one instance, and gives it to another."""
