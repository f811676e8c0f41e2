"""Finds environments that would go wrong if they shared a process, and separates them."""
