"""What the pool keeps between calls, and what it hands out."""
