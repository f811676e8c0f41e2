"""The pool for asyncio programs."""
