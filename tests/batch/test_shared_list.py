import copy
import gc
import pickle
import threading

import numpy as np
import pytest
from support import METHODS, assert_same, kilobytes, mappings

from loaderpool import Loader, SharedList


def test_it_reads_like_a_list():
    items = [{"path": "é.jpg", "box": np.arange(4)}, None, "", (1, 2.5)]
    shared = SharedList(iter(items))
    assert len(shared) == 4 and shared.count(None) == 1 and list(SharedList([])) == []
    for index in 0, -1, np.int64(2), slice(None, None, -2):
        assert_same(shared[index], items[index])
    assert_same(list(pickle.loads(pickle.dumps(shared))), items)
    assert copy.deepcopy(shared) is shared
    shared[0]["box"][:] = 0
    assert_same(shared[0], items[0])
    for index, error in (4, IndexError), (-5, IndexError), (1.0, TypeError):
        with pytest.raises(error):
            shared[index]
    with pytest.raises(TypeError):
        shared[0] = 1


def test_an_unpicklable_item_is_named():
    with pytest.raises(pickle.PicklingError, match=r"items\[1\]\['lock'\]"):
        SharedList([{}, {"lock": threading.Lock()}])


def measure(samples):
    gc.collect()
    private = kilobytes("Private_Dirty", file="smaps_rollup")
    return sum(sample["label"] for sample in samples), private, set(mappings("loaderpool-list"))


@pytest.fixture(scope="module")
def annotations():
    return SharedList({"path": f"images/{i:08}.jpg", "label": i, "box": [i, i, 64, 64]} for i in range(600_000))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.sweep(3)
def test_workers_share_one_copy(annotations, method):
    loader = Loader(annotations, 10_000, True, num_workers=4, collate_fn=measure, multiprocessing_context=method)
    labels, private, files = zip(*loader)
    assert sum(labels) == sum(range(600_000))
    assert max(private) < 50 * 1024 and set.union(*files) == set(mappings("loaderpool-list"))


def test_a_workers_collector_leaves_inherited_objects_alone():
    ballast = [[i] for i in range(1_000_000)]
    ((_, private, _),) = Loader(
        [{"label": len(ballast)}], num_workers=1, collate_fn=measure, multiprocessing_context="fork"
    )
    assert private < 30 * 1024
