import os

import pytest

from loaderpool import Loader
from loaderpool._compat import cpus


@pytest.fixture(autouse=True)
def _sixteen_cpus(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000\n", "a/cpu.max": "650000 100000\n"}, 6.5),
        ("0::/gone", {"cpu.max": "9900000 100000\n"}, 16),
        (
            "3:memory:/x\n2:cpu,cpuacct:/x",
            {"cpu,cpuacct/cpu.cfs_quota_us": "400\n", "cpu,cpuacct/cpu.cfs_period_us": "100\n"},
            4,
        ),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100\n"}, 16),
    ],
)
def test_the_quota_of_any_enclosing_cgroup_counts(groups, files, expected, tmp_path):
    for name, text in (
        {f"sys/fs/cgroup/{name}": text for name, text in files.items()} | {"proc/self/cgroup": groups}
    ).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cpus.usable_cpus(tmp_path) == expected


@pytest.mark.parametrize(
    ("variables", "workers"),
    [
        ({}, 15),
        ({"LOCAL_WORLD_SIZE": "4"}, 3),
        ({"SLURM_STEP_TASKS_PER_NODE": "2(x3),1"}, 7),
        ({"MPI_LOCALNRANKS": "64"}, 1),
        ({"SLURM_STEP_TASKS_PER_NODE": "4", "SLURM_CPUS_PER_TASK": "16"}, 15),
        ({"LOCAL_WORLD_SIZE": "4", "SLURM_STEP_TASKS_PER_NODE": "1", "SLURM_CPUS_PER_TASK": "16"}, 3),
    ],
)
def test_auto_shares_the_cpus_among_the_machines_ranks(variables, workers, monkeypatch):
    monkeypatch.setattr(cpus, "usable_cpus", lambda: 16)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert Loader([1], num_workers="auto").num_workers == workers
    loader = Loader([1])
    loader.num_workers = "auto"
    assert loader.num_workers == workers
