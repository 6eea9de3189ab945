import pytest
from pools.test_contract import *  # noqa: F403

from loaderpool.ray import RayCluster


@pytest.fixture
def row():
    return RayCluster()._make_pool, {"num_workers": 2}
