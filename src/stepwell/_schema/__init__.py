"""Maps spaces and infos to batch arrays and back. Knows nothing of stepping or processes."""
