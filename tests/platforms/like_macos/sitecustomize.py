"""With this folder on PYTHONPATH, Python on Linux lacks what it lacks on macOS.

Stepwell goes by features and not by the system's name, so it then takes the path that macOS gets.
"""

import fcntl
import os
import select

for module, names in [
    (os, "eventfd eventfd_read eventfd_write memfd_create pidfd_open posix_fallocate"),
    (os, "sched_getaffinity sched_setaffinity"),
    (fcntl, "F_SETSIG"),
    (select, "epoll"),
]:
    for name in names.split():
        vars(module).pop(name, None)
