"""With this folder on PYTHONPATH, the ring's Python uses the fences that it needs on Arm.

Only Stepwell's modules are misled, and only while they are imported, so that other libraries and
the numbers of system calls stay right.
"""

import platform
import sys

_machine = platform.machine


def machine():
    caller = sys._getframe(1)
    is_ours = caller.f_globals.get("__name__", "").startswith("stepwell.")
    return "aarch64" if is_ours and caller.f_code.co_name == "<module>" else _machine()


platform.machine = machine
