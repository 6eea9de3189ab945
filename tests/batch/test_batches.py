"""What arrives, and that it stays as it arrived."""

import dataclasses
import os
import pickle
import random
import threading
from collections import OrderedDict, UserDict, deque
from types import MappingProxyType

import numpy as np
import pytest
from support import Batched, Made, Pair, assert_same, check_images, flat, image, kilobytes, mappings, slab_bytes

from loaderpool import Loader, default_collate

WORKERS = pytest.mark.parametrize("workers", [0, 2])


@dataclasses.dataclass
class Record:
    name: str
    values: list


def send(value):
    """By fork, so that the worker has the value as it is here, and not what pickle makes of it."""
    (received,) = Loader([value], None, num_workers=1, multiprocessing_context="fork")
    return received


def arrays(side):
    base = np.arange(side**3, dtype=np.float32).reshape(side, side, side)
    frozen = base.copy()
    frozen.flags.writeable = False
    return {
        "c": base,
        "fortran": np.asfortranarray(base),
        "permuted": base.transpose(1, 2, 0),
        "strided": base[::2, :, 1::3],
        "reversed": base[::-1, :, ::-1],
        "broadcast": np.broadcast_to(base[0], (3, side, side)),
        "frozen": frozen,
        "empty": base[:0],
        "scalar": np.array(2.5),
        "big-endian": base.astype(">f4")[::2],
        "dates": base.astype("datetime64[s]"),
        "text": base.astype("U7"),
        "structured": np.ones(side**3, [("a", "u1"), ("b", "<f8", (2,))]),
        "objects": np.array([{"a": 1}, None]),
        "masked": np.ma.masked_less(base, 3),
        "half": base.astype(np.uint8).astype(np.float16),
    }


@pytest.mark.parametrize("side", [3, 32])
def test_arrays_arrive_whole_and_writable(side):
    sent = arrays(side)
    received = send(sent)
    assert_same(received, sent)
    assert all(array.flags.writeable and array.flags.aligned for array in received.values())
    for name in "c", "fortran", "permuted":
        assert received[name].strides == sent[name].strides
    for name in "strided", "reversed", "broadcast":
        assert received[name].flags.c_contiguous
    assert_same(received["masked"].mask, sent["masked"].mask)


def test_random_views_arrive_equal():
    rng, views = random.Random(0), []
    for _ in range(300):
        shape = [rng.randint(1, 6) for _ in range(rng.randint(0, 5))]
        array = np.arange(int(np.prod(shape))).astype(rng.choice(["u1", "i2", "f4", "f8", "c16", "S3"])).reshape(shape)
        array = array.transpose(rng.sample(range(len(shape)), len(shape)))
        views.append(array[(*(slice(None, None, rng.choice([1, 1, 2, -1])) for _ in shape), ...)])
    assert_same(send(views), views)
    for view in views:
        assert_same(default_collate([view, view]), np.stack([view, view]))


def test_large_batches_of_unaligned_samples_are_copied_exactly():
    data = np.random.default_rng(0).integers(0, 256, (9, 500_003), np.uint8)
    assert_same(next(iter(Loader(data, 9, num_workers=1))), data)


def test_other_things_keep_their_class_and_identity():
    array, loop = np.zeros(9000), []
    loop.append(loop)
    sent = [Record("é\udc80", [1]), Pair(None, 2**80), {1: b"x" * 10**6}, {3}, bytearray(b"ab"), np.float32(2)]
    received = send([sent, array, array, loop])
    assert_same(received[0], sent)
    assert received[1] is received[2] and received[3][0] is received[3]


@WORKERS
@pytest.mark.parametrize(
    ("samples", "expected"),
    [
        ([1, 2], np.array([1, 2])),
        ([True, False], np.array([True, False])),
        ([1, 2.5], np.array([1, 2.5])),
        ([np.float32(1), np.float32(2)], np.array([1, 2], np.float32)),
        ([np.ones(1, "i2"), np.ones(1, "i2"), np.ones(1, "f4")], np.ones((3, 1), "f4")),
        ([np.array(["a"]), np.array(["bc"])], np.array([["a"], ["bc"]])),
        (["a", "b"], ["a", "b"]),
        ([(1, "a"), (2, "b")], [np.array([1, 2]), ("a", "b")]),
        ([(1, "a"), [2, "b"]], [np.array([1, 2]), ("a", "b")]),
        ([{"s": "a"}, {"s": "b"}], {"s": ["a", "b"]}),
        ([Pair(1, [2.0]), Pair(3, [4.0])], Pair(np.array([1, 3]), [np.array([2.0, 4.0])])),
        ([OrderedDict(a=1), OrderedDict(a=2)], OrderedDict(a=np.array([1, 2]))),
        ([UserDict(a=1), UserDict(a=2)], UserDict(a=np.array([1, 2]))),
        ([{"a": 1}, MappingProxyType({"a": 2})], {"a": np.array([1, 2])}),
        ([range(1), range(1, 2)], [np.array([0, 1])]),
    ],
)
def test_default_collate(samples, expected, workers):
    assert_same(default_collate(samples), expected)
    assert_same(next(iter(Loader(samples, len(samples), num_workers=workers))), expected)


def test_default_collate_keeps_masks_and_sequence_types():
    assert default_collate([np.ma.masked_equal([1, 2], 2)] * 2).mask.tolist() == [[False, True]] * 2
    assert default_collate([np.ones(1), np.ma.masked_all(1)]).mask.tolist() == [[False], [True]]
    assert type(default_collate([deque([1]), deque([2])])) is deque


@pytest.mark.parametrize(
    "samples",
    [[None, None], [1, None], [1, "a"], [1, 2**63], [np.uint64(1), np.int64(1)], [(1,), {2: 3}], [Record("", [])]],
)
def test_default_collate_refuses_what_it_would_have_to_guess(samples):
    with pytest.raises((TypeError, ValueError, OverflowError), match="Can't collate"):
        default_collate(samples)


def test_rows_of_a_memmap_are_stacked(tmp_path):
    rows = np.memmap(tmp_path / "rows", np.int32, "w+", shape=(6, 4))
    rows[:] = np.arange(24).reshape(6, 4)
    assert_same(next(iter(Loader(rows, 6, num_workers=1))), np.array(rows))


def test_a_batch_that_outgrows_its_slab_after_stacking_is_moved():
    def make(index):
        return {"pixels": np.full(9000, index), "text": "x" * (40_000 * index)}

    for number, batch in enumerate(Loader(Made(24, make), 2, num_workers=1)):
        assert_same(batch, default_collate([make(2 * number), make(2 * number + 1)]))


@WORKERS
@pytest.mark.parametrize("size", [4, 20_000])
@pytest.mark.parametrize("mode", ["dataset", "dataset and collate_fn", "unbatched", "collate"])
def test_reused_buffers_are_safe(workers, size, mode):
    shared = {"x": np.zeros(size)}

    def overwrite(index):
        shared["x"][:] = index
        return shared

    loader = {
        "dataset": Loader(Made(12, overwrite), 3, num_workers=workers),
        "dataset and collate_fn": Loader(
            Made(12, overwrite), 3, num_workers=workers, collate_fn=lambda b: default_collate(b)
        ),
        "unbatched": Loader(Made(12, overwrite), None, num_workers=workers),
        "collate": Loader(Made(12), collate_fn=lambda batch: overwrite(batch[0]), num_workers=workers),
    }[mode]
    values = np.concatenate([batch["x"].reshape(-1, size) for batch in list(loader)])
    assert (values == np.arange(12)[:, None]).all()


@pytest.mark.parametrize("keep", [lambda x: x, lambda x: x[1:][:, ::2].T, memoryview, np.from_dlpack, lambda x: x.flat])
def test_a_kept_batch_never_changes(keep):
    with Loader(Made(200, image), 2, num_workers=2, persistent_workers=True) as loader:
        kept = [keep(pixels) for number, (pixels, _) in enumerate(loader) if number % 10 == 0]
        copies = [np.array(view) for view in kept]
        assert sum(len(check_images(batch)) for batch in loader) == 200
    assert [int(copy.max()) for copy in copies] == list(range(1, 200, 20))
    assert_same([np.array(view) for view in kept], copies)


def test_slabs_are_recycled_and_a_hoard_is_copied():
    loader = Loader(Batched(800, image), 2, num_workers=1)
    assert len(set().union(*(mappings("loaderpool-slab") for _ in loader))) <= 4
    hoard = list(loader)
    assert sum(type(pixels.base).__name__ == "Lease" for pixels, _ in hoard) == 32
    assert [label for batch in hoard for label in check_images(batch)] == list(range(800))


@pytest.mark.parametrize("label_size", [1, 4000])
def test_kept_labels_keep_no_image(label_size):
    loader = Loader(Made(800, lambda i: (np.zeros(100_000), np.full(label_size, i))), 2, num_workers=2)
    labels = [label for _, label in loader]
    loader.close()
    assert slab_bytes() == 0 and flat(label[:, 0] for label in labels) == list(range(800))


def test_a_batch_held_across_a_fork_stays_right_in_both():
    iterator = iter(Loader(Made(200, image), 2, num_workers=2))
    held, kept = next(iterator), next(iterator)
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            del kept
            os.read(reader, 1)
            os._exit(0 if check_images(held) == [0, 1] else 1)
        finally:
            os._exit(2)
    del held
    assert sum(len(check_images(batch)) for batch in iterator) == 196
    os.write(writer, b"x")
    os.close(reader), os.close(writer)
    assert os.waitpid(child, 0)[1] == 0 and check_images(kept) == [2, 3]


def test_batches_may_be_freed_by_other_threads_and_by_the_collector():
    queue, checked = deque(), []

    def drain():
        while len(checked) < 600:
            if queue:
                cycle = [queue.popleft()]
                cycle.append(cycle)
                checked.extend(check_images(cycle[0]))

    thread = threading.Thread(target=drain, daemon=True)
    thread.start()
    for batch in Loader(Made(600, image), 2, num_workers=2):
        queue.append(batch)
    thread.join(60)
    assert checked == list(range(600))


@pytest.mark.parametrize("where", [0, 30, 59])
def test_the_memory_of_an_outsize_batch_is_given_back(where):
    def make(index):
        return np.full(100_000 * (100 if index == where else 1), index), os.getpid()

    with Loader(Made(60, make), None, num_workers=1, persistent_workers=True) as loader:
        seen = [(batch.size, int(batch.min()), int(batch.max()), pid) for batch, pid in loader]
        assert seen[where][:3] == (10**7, where, where)
        assert slab_bytes() < 75e6 and sum(mappings("loaderpool-slab", seen[0][3]).values()) < 75e6


def test_a_workers_heap_stays_bounded():
    def collate(samples):
        return np.stack([np.ones(random.randrange(500_000, 2_000_000))] * 2), kilobytes("RssAnon")

    sizes = [size for _, size in Loader(Made(150), collate_fn=collate, num_workers=1)]
    assert max(sizes) - sizes[0] < 150_000


def test_huge_tasks_and_replies_cross_without_deadlock():
    keys = [[f"{number}" * 4_000_000] for number in range(8)]
    loader = Loader(Made(0, str), batch_sampler=keys, collate_fn=pickle.dumps, num_workers=2, prefetch_factor=4)
    assert [pickle.loads(batch) for batch in loader] == keys


@pytest.mark.slow
def test_a_batch_over_four_gibibytes_is_whole():
    def make(index):
        sample = np.zeros(2**31 + 4096, np.uint8)  # untouched, so it takes no memory
        sample[[0, -1]] = index + 1
        return sample, index

    with Loader(Made(2, make), 2, num_workers=1) as loader:
        pixels, labels = next(iter(loader))
    assert pixels.nbytes > 2**32 and pixels[:, [0, -1]].tolist() == [[1, 1], [2, 2]] and labels.tolist() == [0, 1]


class Both(tuple):
    def __new__(cls, left, right):
        return super().__new__(cls, (left, right))


def test_without_workers_a_tuple_subclass_keeps_its_class():
    assert_same(next(iter(Loader([1], collate_fn=lambda _: Both(np.ones(2), 1)))), Both(np.ones(2), 1))
