import os

import pytest

from jaxgrad._base import machine

GIB = 2**30
LAYOUTS = {
    "version 1, in a container": {
        "proc/self/cgroup": "5:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n",
        "cgroup/memory/memory.limit_in_bytes": f"{4 * GIB}\n",
        "cgroup/memory/memory.stat": f"cache 9\ntotal_rss_huge 7\ntotal_rss {GIB}\n",
        "cgroup/cpu/cpu.cfs_quota_us": "250000\n",
        "cgroup/cpu/cpu.cfs_period_us": "100000\n",
    },
    "version 2, in a container": {
        "proc/self/cgroup": "0::/\n",
        "cgroup/memory.max": f"{4 * GIB}\n",
        "cgroup/memory.stat": f"inactive_anon 5\nanon {GIB}\n",
        "cgroup/cpu.max": "300000 100000\n",
    },
    "version 2, under a limited parent": {
        "proc/self/cgroup": "0::/jobs/one\n",
        "cgroup/jobs/one/memory.max": "max\n",
        "cgroup/jobs/one/cpu.max": "max 100000\n",
        "cgroup/jobs/memory.max": f"{3 * GIB}\n",
        "cgroup/jobs/cpu.max": "150000 50000\n",
    },
    "no limits": {
        "proc/self/cgroup": "5:memory:/\n3:cpu:/\n",
        "cgroup/memory/memory.limit_in_bytes": "9223372036854771712\n",
        "cgroup/cpu/cpu.cfs_quota_us": "-1\n",
        "cgroup/cpu/cpu.cfs_period_us": "100000\n",
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_containers_limits_count(layout, tmp_path, monkeypatch):
    for name, text in (LAYOUTS[layout] | {"proc/meminfo": f"MemAvailable: {2**26} kB\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "_PROC", tmp_path / "proc")
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(machine, "_cpu_quota", machine._cpu_quota.__wrapped__)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    expected = (64, 64 * GIB) if layout == "no limits" else (3, 3 * GIB)
    assert (machine.cores(), machine.free_bytes()) == expected
