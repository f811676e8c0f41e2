"""The limits of a container count, at any depth and in both versions of control groups."""

import pytest

from stepwell._backends.process import allowance

VERSION_2 = (
    "0::/job/step",
    {
        "job/cpu.max": "50000 100000",
        "job/step/cpu.max": "max 100000",
        "job/memory.max": "1000",
        "job/memory.current": "700",
        "job/memory.stat": "anon 500\ninactive_file 200",
        "job/step/memory.max": "max",
    },
)
VERSION_1 = (
    "4:cpu,cpuacct:/job/step\n5:memory:/hidden/by/the/container",
    {
        "cpu,cpuacct/job/cpu.cfs_quota_us": "100000",
        "cpu,cpuacct/job/cpu.cfs_period_us": "100000",
        "cpu,cpuacct/job/step/cpu.cfs_quota_us": "-1",
        "cpu,cpuacct/job/step/cpu.cfs_period_us": "100000",
        "memory/memory.limit_in_bytes": "1000",
        "memory/memory.usage_in_bytes": "700",
        "memory/memory.stat": "inactive_file 0\ntotal_inactive_file 200",
    },
)


@pytest.mark.parametrize(("membership", "files"), [VERSION_1, VERSION_2], ids=["1", "2"])
def test_the_tightest_limit_counts(membership, files, tmp_path, monkeypatch):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(allowance, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(allowance, "_GROUPS", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(64), raising=False)
    assert (allowance.usable_cores(), allowance.available_memory()) == (1, 500)
