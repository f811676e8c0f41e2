"""Gives each environment a subworker: a thread or a task of its own within its worker."""
