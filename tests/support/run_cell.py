"""A program that runs its argument as a cell of a notebook, and prints the output."""

import sys

from jupyter_client import KernelManager

kernel = KernelManager(transport="ipc")
kernel.start_kernel()
client = kernel.client()
try:
    client.start_channels()
    client.wait_for_ready(timeout=25)
    reply = client.execute_interactive(sys.argv[1], timeout=25)
finally:
    client.stop_channels()
    kernel.shutdown_kernel(now=True)
sys.exit(reply["content"]["status"] != "ok")
