"""The journal, and its three uses."""
