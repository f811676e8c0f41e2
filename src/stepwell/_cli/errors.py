"""The exit statuses of the commands, and the error that ends one."""

FAILED = 1
"""The environment failed. For `replay`, in the way that was recorded."""
MISUSED = 2
"""The command could not begin, because of what it was given or what is installed."""
FAILED_OTHERWISE = 3
"""`replay` met another failure than the recorded one."""


class CommandError(Exception):
    """Ends the command with its message, which says what went wrong and what to do.

    Attributes:
        where: A traceback or a stack, to be shown before the message.
    """

    def __init__(self, message: str, *, status: int = MISUSED, where: str = "") -> None:
        super().__init__(message)
        self.status = status
        self.where = where
