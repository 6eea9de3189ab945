"""The Ray pool. Whatever starts Ray runs in a network of its own: the tests in inside/."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from launching import ROOT

from loaderpool import Loader
from loaderpool.ray import RayCluster
from loaderpool.torch import DataLoader, adopt

INSIDE = Path(__file__).parent / "inside"


@pytest.mark.timeout(1800)
def test_on_a_cluster_of_several_nodes(start, pytestconfig):
    search = os.pathsep.join(map(str, [ROOT, ROOT / "tests", INSIDE, os.environ.get("PYTHONPATH", "")]))
    sample = [] if pytestconfig.option.sample is None else ["--sample", pytestconfig.option.sample]
    script = start(
        "import pytest\nif __name__ == '__main__': raise SystemExit(pytest.main())",
        *("-v", "-p", "no:cacheprovider", INSIDE, *sample),
        launcher=(sys.executable, ROOT / "bench/local_ray.py"),
        env={"PYTHONPATH": search},
    )
    assert " passed" in script.finish(quiet=False, seconds=1700).output.splitlines()[-1]


@pytest.mark.parametrize("kind", [Loader, DataLoader])
@pytest.mark.sweep(2)
def test_without_a_connection_it_says_to_make_one(kind, run):
    run(
        f"""
        import pytest, ray
        from loaderpool.ray import RayCluster
        from {kind.__module__} import {kind.__name__}
        with pytest.raises(RuntimeError, match="Call ray.init"):
            iter({kind.__name__}(range(4), num_workers=64, cluster=RayCluster()))
        assert not ray.is_initialized()
        """,
        env={"RAY_ENABLE_AUTO_CONNECT": "0"},
    )


@pytest.mark.parametrize("kind", [Loader, DataLoader])
def test_bad_arguments_are_refused_at_once(kind):
    with pytest.raises(TypeError, match="cluster should be a loaderpool.ray.RayCluster, but got cluster='auto'"):
        kind(range(4), num_workers=2, cluster="auto")
    for workers in 0, "auto":
        with pytest.raises(ValueError, match="cluster needs the number of workers"):
            kind(range(4), num_workers=workers, cluster=RayCluster())


def test_actor_options_are_checked_and_shown():
    with pytest.raises(ValueError, match="doesn't take max_restarts: the loader's own"):
        RayCluster(max_restarts=1)
    with pytest.raises(ValueError, match="doesn't take lifetime"):
        RayCluster(lifetime="detached")
    with pytest.raises(ValueError, match="num_cpu"):
        RayCluster(num_cpu=1)
    cluster = RayCluster(num_cpus=np.int64(2), resources={"disk": np.float32(0.5)})
    assert "cluster=RayCluster(num_cpus=2, resources={'disk': 0.5})" in repr(
        Loader([1], num_workers=1, cluster=cluster)
    )


@pytest.mark.parametrize("kind", [Loader, DataLoader])
@pytest.mark.parametrize("first", [True, False])
def test_a_subclass_keeps_a_cluster_attribute_of_its_own(kind, first):
    class Mine(kind):
        def __init__(self):
            if first:
                self.cluster = 3
            super().__init__(range(4), 4)
            if not first:
                self.cluster = 3

    assert [batch.tolist() for batch in Mine()] == [[0, 1, 2, 3]] and Mine().cluster == 3


def test_an_adopted_loader_takes_a_cluster():
    loader = adopt(torch.utils.data.DataLoader(range(4), num_workers=1), cluster=RayCluster())
    assert "cluster=RayCluster(num_cpus=1)" in repr(adopt(loader, max_skips=1))


def test_without_ray_the_import_names_the_extra(run):
    run("""
        import pytest, sys
        sys.modules["ray"] = None
        with pytest.raises(ModuleNotFoundError, match=r"its extra, \\[ray\\]"):
            import loaderpool.ray
    """)
