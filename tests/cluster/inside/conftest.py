"""These tests share one cluster. They run under bench/local_ray.py, which test_cluster.py starts."""

import gc
import sys
import threading

import pytest
import ray
from nodes import CPUS, workers
from support import eventually, mappings

from bench.local_ray import local_cluster


@pytest.fixture(scope="session", autouse=True)
def nodes():
    with local_cluster([CPUS // 2] * 2) as cluster:
        yield cluster


@pytest.fixture(autouse=True)
def _no_leaks(nodes):
    """In place of the general check, since Ray's own processes, threads and sockets come and go."""
    yield
    sys.last_value = sys.last_traceback = sys.last_exc = None
    gc.collect()

    def left():
        return {
            "threads": [thread.name for thread in threading.enumerate() if thread.name.startswith("loaderpool")],
            "workers": workers(),
            "slabs": mappings(),
            "CPUs": ray.cluster_resources()["CPU"] - ray.available_resources().get("CPU", 0),
        }

    assert eventually(lambda: not any(left().values()), 30), left()
