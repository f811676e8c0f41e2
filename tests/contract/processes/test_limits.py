"""Pools under `ulimit`, and on systems that lack a call."""

import pytest

from tests.support.scripts import run_python

LIMITED = """
import os, resource, sys
if len(sys.argv) == 3:  # Started again under the limit, as by a shell's ulimit.
    resource.setrlimit(getattr(resource, sys.argv[1]), (int(sys.argv[2]),) * 2)
    os.execv(sys.executable, [sys.executable, sys.argv[0]])
from gymnasium.spaces import MultiBinary
from stepwell import Pool
from stepwell._backends.process.features import has_fast_link
from tests.support.envs import counters, noop

assert has_fast_link()
"""

LARGE_MESSAGES = """
env_fns = counters(length=99, inform=lambda env: {"blob": bytes([env.t]) * 700_000})
with Pool(env_fns, workers=2) as pool:
    pool.reset()
    pool.send(noop(1), [0])
    for t in range(1, 30):  # A worker always has a reply that is unread.
        pool.send(noop(1), [t % 2])
        (info,) = pool.recv(env_ids=[1 - t % 2]).info_list
        assert info["blob"] == bytes([(t + 1) // 2]) * 700_000
    pool.recv()
    blobs = [bytes([n]) * 50_000 * n for n in range(1, 6)]
    calls = [pool.send_call("run", (lambda env, x: x, blob)) for blob in blobs]
    print([set(call.result()) == {blob} for blob, call in zip(blobs, calls)])
"""

TOO_LARGE = """
with Pool(counters(2), workers=1) as pool:
    pool.reset()
    for arguments in [(lambda env: bytes(5 << 20),), (len, bytes(9 << 20))]:
        try:
            pool.call("run", arguments)
        except OSError as error:
            print("ulimit -f" in str(error))
    print(pool.step(noop(2)).rewards.tolist())
"""

HUGE_TABLE = """
try:
    Pool(counters(observation_space=MultiBinary(600 << 20)), workers=1)
except MemoryError as error:
    print(error)
"""


def run_limited(name, limit, code, folder):
    (folder / "limited.py").write_text(LIMITED + code)
    return run_python("limited.py", name, limit, cwd=folder, variables={"OMP_NUM_THREADS": "1"})


@pytest.mark.parametrize(
    ("name", "limit"),
    [
        ("RLIMIT_FSIZE", 10 << 30),
        ("RLIMIT_FSIZE", 8 << 20),
        ("RLIMIT_AS", 1 << 30),
        ("RLIMIT_NOFILE", 24),
    ],
)
def test_large_messages_arrive_whole_on_the_fast_link(name, limit, tmp_path):
    assert run_limited(name, limit, LARGE_MESSAGES, tmp_path) == [str([True] * 5)]


def test_a_message_beyond_the_limit_is_an_error_and_the_pool_goes_on(tmp_path):
    assert run_limited("RLIMIT_FSIZE", 8 << 20, TOO_LARGE, tmp_path) == [
        "True",
        "True",
        "[1.0, 1.0]",
    ]


@pytest.mark.parametrize(("name", "flag"), [("RLIMIT_FSIZE", "-f"), ("RLIMIT_AS", "-v")])
def test_a_table_beyond_the_limit_names_it(name, flag, tmp_path):
    (line,) = run_limited(name, 1 << 30, HUGE_TABLE, tmp_path)
    assert f"ulimit {flag}" in line


def test_a_libc_without_memfd_create_gets_the_fast_link(tmp_path):
    code = """
import os
from stepwell._backends.process import libc
libc._blocking.memfd_create = None
print(os.readlink(f"/proc/self/fd/{libc.memfd_create('old')}"))
"""
    assert run_python("-c", code, cwd=tmp_path) == ["/memfd:old (deleted)"]
