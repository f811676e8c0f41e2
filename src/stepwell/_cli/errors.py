class CommandError(Exception):
    """Ends the command with its message, which says what went wrong and what to do."""
