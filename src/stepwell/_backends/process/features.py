"""Finds out by trial whether this system can run the fast link."""

import errno
import os
from functools import cache

from stepwell._errors import log


@cache
def has_fast_link() -> bool:
    """Return whether the ring's system calls work here. If not, the portable link is used."""
    try:
        os.close(os.eventfd(0))
        from stepwell._backends.process import libc

        os.close(libc.memfd_create("stepwell-probe"))
    except AttributeError:
        return False
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.EPERM, errno.EACCES):
            raise  # A shortage, which may pass, and which the portable link would meet too.
        log.warning("This system refuses shared memory (%s), so workers use slower pipes.", error)
        return False
    return True
