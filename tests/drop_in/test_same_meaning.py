"""Random programs mean the same with workers as without, also with torch's random numbers."""

import pytest
import torch.utils.data as stock
from ingredients import Whole, assert_workers_change_nothing

from loaderpool.torch import DataLoader

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:This DataLoader will create")

stock.IterableDataset.register(Whole)


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.sweep(6)
def test_forked(seed, tmp_path):
    assert_workers_change_nothing(DataLoader, seed, "fork", tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("method, seed", [("spawn", 1), ("forkserver", 2)])
def test_not_forked(method, seed, tmp_path):
    assert_workers_change_nothing(DataLoader, seed, method, tmp_path)


def test_torchs_own_loader_fails_the_comparison(tmp_path):
    with pytest.raises(AssertionError):
        assert_workers_change_nothing(stock.DataLoader, 0, "fork", tmp_path)
