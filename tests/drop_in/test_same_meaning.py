"""Random programs mean the same with workers as without, also with torch's random numbers."""

import pytest
import torch.utils.data as stock
from ingredients import Whole, assert_workers_change_nothing
from support import flat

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


class Mock(stock.IterableDataset):
    def __iter__(self):
        return iter([7] * (80 // stock.get_worker_info().num_workers))


class AsksLate(stock.IterableDataset):
    def __iter__(self):
        me = stock.get_worker_info()
        yield from [-1] * 200
        yield from range(me.id, 40, me.num_workers)


def test_a_stream_that_only_divides_its_length_or_holds_its_worker_for_later_loses_nothing():
    assert flat(DataLoader(Mock(), 4, num_workers=2)) == [7] * 80
    assert flat(DataLoader(AsksLate(), 4, num_workers=2)) == [-1] * 200 + list(range(40))
