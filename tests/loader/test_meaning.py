"""Random programs mean the same with 1 and 3 workers as with none, under each start method."""

import pytest
from ingredients import assert_workers_change_nothing

from loaderpool import Loader

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize("seed", range(24, 48))
@pytest.mark.sweep(4)
def test_forked(seed, tmp_path):
    assert_workers_change_nothing(Loader, seed, "fork", tmp_path)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
@pytest.mark.sweep(8)
def test_not_forked(method, seed, tmp_path):
    assert_workers_change_nothing(Loader, seed, method, tmp_path)
