import os

import pytest

from taskiter_runner.task import cpus

V2 = "0::/pods/one", "/ /sys/fs/cgroup rw shared:9 - cgroup2 cgroup2 rw"
V1 = "3:cpuset:/other\n2:cpu,cpuacct:/pods/one\n0::/", "/ /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct"
V1_CONTAINER = "2:cpu:/pods/a b/one", r"/pods/a\040b /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu"


def v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("system", "files", "expected"),
    [
        (None, {}, 8),
        (V2, {}, 8),
        (V2, {"cpu.max": "max 100000\n"}, 8),
        (V2, {"cpu.max": "250000 100000\n"}, 3),
        (V2, {"cpu.max": "10000 100000\n"}, 1),
        (V2, {"cpu.max": "6400000 100000\n"}, 8),
        (V2, {"pods/one/cpu.max": "200000 100000\n", "pods/two/cpu.max": "100000 100000\n"}, 2),
        (V2, {"pods/one/cpu.max": "max 100000\n", "pods/cpu.max": "300000 100000\n"}, 3),
        (V2, {"pods/one/cpu.max": "400000 100000\n", "pods/cpu.max": "200000 100000\n"}, 2),
        (V1, v1("cpu,cpuacct", -1), 8),
        (V1, v1("cpu,cpuacct", 200000), 2),
        (V1, {**v1("cpu,cpuacct", -1), **v1("cpu,cpuacct/pods/one", 300000), **v1("cpu,cpuacct/other", 100000)}, 3),
        (V1_CONTAINER, v1("cpu", 400000), 4),
        (V1_CONTAINER, {**v1("cpu", 400000), **v1("cpu/one", 200000)}, 2),
    ],
)
def test_the_default_width_is_the_lowest_of_the_affinity_and_the_quotas(system, files, expected, tmp_path, monkeypatch):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    if system:
        mounts = f"20 1 8:1 / / rw - ext4 /dev/sda rw\n37 20 0:33 {system[1]}\n"
        files |= {"proc/self/cgroup": f"{system[0]}\n", "proc/self/mountinfo": mounts}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cpus, "_ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    assert cpus.usable_cpus() == expected
