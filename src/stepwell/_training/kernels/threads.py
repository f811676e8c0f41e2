"""The threads that help with the kernels. The twins have none."""


def rest_threads() -> None:
    """Have the threads sleep at once, and not spin for more work, as others need their cores."""
