"""Environments for asyncio programs: tasks lease them from a pool, and await their steps."""

from stepwell._adapters.aio.lease import Lease
from stepwell._adapters.aio.pool import Pool
from stepwell._adapters.aio.requests import EpisodeLostError

__all__ = ["EpisodeLostError", "Lease", "Pool"]
