"""What holds only for environments in worker processes."""
