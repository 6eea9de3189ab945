import dataclasses
import os
import re
import threading
import time
from functools import partial

import pytest
from support import At, Made, Stream, image

from loaderpool import Loader, Stats


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "threads_per_worker": 2}])
def test_stats_describe_the_newest_iterator(options):
    loader = Loader(Made(21, At(13, lambda: time.sleep(0.3), make=image)), 4, True, **options)
    assert loader.stats() == Stats(0, 0, 0, 0, (), (), 0, (), 0) and "No batch" in str(loader.stats())
    list(loader), list(loader)
    stats = loader.stats()
    assert (stats.batches, stats.samples, stats.restarts, stats.skipped) == (6, 21, 0, ())
    assert stats.slowest[0][0] == 13 and stats.slowest[0][1] >= 0.3 and len(stats.slowest) == 5
    assert 0.1 < stats.wait_seconds <= stats.elapsed_seconds == loader.stats().elapsed_seconds
    assert len(stats.worker_busy) == loader.num_workers and all(0 < share <= 1 for share in stats.worker_busy)
    assert (stats.shared_bytes > 0) == (loader.num_workers > 0)
    assert f"13 ({1000 * stats.slowest[0][1]:.3g} ms)" in str(stats)
    assert len(str(stats).splitlines()) == 8 + bool(stats.shortcut_hint)
    with pytest.raises(dataclasses.FrozenInstanceError):
        stats.batches = 0


def test_a_streams_samples_are_counted():
    loader = Loader(Stream(9), 2, num_workers=2)
    list(loader)
    assert (loader.stats().batches, loader.stats().samples) == (5, 9)


@pytest.mark.parametrize(
    ("waited", "busy", "slowest", "advice"),
    [
        (0.5, (0.9,), (), "not the bottleneck"),
        (5, (), (), "set num_workers"),
        (5, (0.9, 0.8), (), "add workers"),
        (5, (0.3,) * 9, ((7, 2.0),), "Slow samples"),
        (5, (0.3, 0.3), ((7, 0.01),), "time to spare"),
    ],
)
def test_the_advice_follows_the_figures(waited, busy, slowest, advice):
    assert advice in str(Stats(100, 800, 10.0, waited, busy, slowest, 0, (), 0)).splitlines()[-1]


@pytest.mark.parametrize("slow", ["fetching", "collating", "handing over"])
def test_the_workers_time_is_split(slow):
    def nap(where, value):
        time.sleep(0.1 * (where == slow))
        return value

    class Sent:
        def __reduce__(self):
            return nap("handing over", (int, ()))

    loader = Loader(Made(9, partial(nap, "fetching")), num_workers=1, collate_fn=lambda _: nap("collating", Sent()))
    list(loader)
    assert int(re.search(rf"(\d+)% {slow}", str(loader.stats()))[1]) > 70


@pytest.mark.alone
def test_thread_pools_inside_the_workers_get_advice(monkeypatch):
    def make(index):
        thread = threading.Thread(target=sum, args=(range(10**6),))
        thread.start(), thread.join()
        return index

    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    loader = Loader(Made(60, make), num_workers=2)
    list(loader)
    assert "OMP_NUM_THREADS" in str(loader.stats())


def slow_indices():
    for index in range(20):
        time.sleep(0.02)
        yield index


class Mined:
    __iter__ = staticmethod(slow_indices)


class MinedAtOnce:
    def __iter__(self):
        return iter(list(slow_indices()))


@pytest.mark.parametrize("kind", [Mined, MinedAtOnce])
@pytest.mark.parametrize("workers", [0, 1])
def test_the_advice_names_a_slow_sampler(kind, workers):
    with Loader(Made(20), 2, sampler=kind(), num_workers=workers, persistent_workers=workers > 0) as loader:
        list(loader), list(loader)
        assert kind.__name__ in str(loader.stats()).splitlines()[-1]


@pytest.mark.parametrize(("busy", "slowest"), [((0.9,), ()), ((0.3,), ((7, 2.0),)), ((0.3,), ())])
def test_the_advice_names_no_option_that_is_set(busy, slowest):
    options = {"persistent_workers": True, "prefetch_factor": 8, "seed": 0, "threads_per_worker": 2}
    with Loader(Made(2), num_workers=1, **options) as loader:
        list(loader)
    figures = {"batches": 100, "elapsed_seconds": 10.0, "wait_seconds": 5, "worker_busy": busy, "slowest": slowest}
    advice = str(dataclasses.replace(loader.stats(), **figures, _hint="")).splitlines()[-1]
    assert ": " in advice and not any(name in advice for name in options)
