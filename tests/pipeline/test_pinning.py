import os
import sys
import threading
import time
import types

import numpy as np
import pytest
from support import (
    Made,
    Pair,
    assert_same,
    check_images,
    eventually,
    full_text,
    image,
    is_locked,
    kilobytes,
    slab_bytes,
)

from loaderpool import Loader, WorkerTimeoutError
from loaderpool._native.leaves import copy_into
from loaderpool._pipeline import LockStage, Stage

WORKERS = pytest.mark.parametrize("workers", [0, 2])


def staged(convert, *arguments, **options):
    """A loader whose stage does `convert` to each whole batch."""
    loader = Loader(*arguments, pin_memory=True, **options)
    loader._loaderpool.stage = type("Injected", (Stage,), {"convert": staticmethod(convert)})()
    return loader


def pin_threads():
    return [thread for thread in threading.enumerate() if thread.name == "loaderpool-pin"]


@WORKERS
def test_batches_are_locked_and_right(workers):
    sample = {"a": Pair(np.arange(60_000.0).reshape(200, -1).T, [np.ones(3)[::2], "text"]), "b": np.zeros(0)}
    (batch,) = Loader([sample], None, num_workers=workers, pin_memory=True)
    assert_same(batch, sample)
    assert batch["a"].left.flags.f_contiguous
    assert is_locked(batch["a"].left.ctypes.data) and is_locked(batch["a"].right[0].ctypes.data)
    assert not is_locked(sample["a"].left.ctypes.data) and not pin_threads()


@pytest.mark.parametrize("workers", [0, 1])  # a second may run through the whole epoch while the first is held up
@pytest.mark.fork
def test_buffers_are_reused_but_never_while_held(workers):
    locked = kilobytes("VmLck")
    with Loader(Made(400, image), 2, num_workers=workers, pin_memory=True) as loader:
        held, addresses = [], set()
        for number, batch in enumerate(loader):
            check_images(batch)
            addresses.add(batch[0].ctypes.data)
            held += [batch[0][1]] if number % 50 == 0 else []
    assert len(addresses) < 100 and [int(view.max()) for view in held] == [1, 101, 201, 301]
    assert slab_bytes() == 0
    del held, batch
    assert kilobytes("VmLck") == locked


def test_the_thread_pins_ahead_of_next():
    pinned_on = []
    iterator = iter(staged(lambda batch: pinned_on.append(pin_threads()), Made(9, image), num_workers=2))
    next(iterator)
    assert eventually(lambda: len(pinned_on) >= 2, 5) and len(pin_threads()) == 1
    del iterator
    assert not pin_threads()


@WORKERS
def test_locking_changes_no_layout_and_parts_nothing(workers):
    twice = np.arange(4)
    crop = np.arange(120.0).reshape(4, 5, 6).transpose(2, 0, 1)[1:, 1:3, ::2]
    sample = {"twice": [twice, {"again": twice}], "crop": crop, "wide": np.broadcast_to(twice, (9, 4))}
    (plain,), (locked,) = (Loader([sample], None, num_workers=workers, pin_memory=pin) for pin in (False, True))
    assert_same(locked, sample)
    assert locked["twice"][0] is locked["twice"][1]["again"] and plain["twice"][0] is plain["twice"][1]["again"]
    assert all(locked[key].strides == plain[key].strides for key in ("crop", "wide"))


def test_a_locked_view_with_gaps_keeps_the_order_of_its_axes():
    crop = np.arange(120.0).reshape(4, 5, 6).transpose(2, 0, 1)[1:, 1:3, ::2]
    locked = LockStage().process(crop)
    assert_same(locked, crop)
    assert locked.strides == crop.copy(order="K").strides and is_locked(locked.ctypes.data)


def test_without_workers_a_held_batch_is_not_refilled_before_the_next_is_asked_for():
    holder = types.SimpleNamespace(buffer=np.zeros(1))
    loader = Loader(range(6), collate_fn=lambda rows: holder.buffer.fill(rows[0]) or holder, seed=0, pin_memory=True)
    assert [batch.buffer[0] for batch in loader] == list(range(6))


def test_another_thread_runs_during_a_copy():
    source, target, seen = np.ones(10**7), np.zeros(10**7), []
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # so that only a copy which lets go of the GIL lets this thread go on
    try:
        copier = threading.Thread(target=lambda: [(copy_into(target, source), seen.append("copied")) for _ in range(9)])
        copier.start()
        seen.append("ran")
        copier.join()
    finally:
        sys.setswitchinterval(interval)
    assert seen[-1] == "copied" and target.all()


@WORKERS
def test_an_error_in_the_stage_reaches_next(workers):
    iterator = iter(staged(lambda value: 1 / int(value[0]) and value, Made(3), num_workers=workers))
    with pytest.raises(ZeroDivisionError) as caught:
        next(iterator)
    assert ("thread that pins" in full_text(caught.value)) == bool(workers) and len(list(iterator)) == 2


def test_a_stuck_stage_does_not_delay_shutdown():
    entered, leave = threading.Event(), threading.Event()
    iterator = iter(staged(lambda _: (entered.set(), leave.wait(30)), Made(3), num_workers=1))
    assert entered.wait(10)
    started = time.monotonic()
    del iterator
    assert time.monotonic() - started < 1
    leave.set()


def test_a_fork_waits_until_the_stage_holds_no_lock():
    allocator, forking = threading.Lock(), threading.Event()

    def pin(value):
        with allocator:
            forking.wait(30)
            time.sleep(0.3)  # in which a fork that didn't wait would copy the held lock

    iterator = iter(staged(pin, Made(1), num_workers=1))
    assert eventually(allocator.locked, 10)
    forking.set()
    if not (child := os.fork()):
        os._exit(allocator.locked())
    assert os.waitpid(child, 0)[1] == 0 and len(list(iterator)) == 1


def test_a_low_lock_limit_warns_once_and_carries_on(run):
    run("""
        import os, resource, warnings
        from loaderpool import Loader
        from support import Made, check_images, image
        loader = Loader(Made(20, image), 2, pin_memory=True)
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (65536, 65536))
        if os.getuid() == 0:  # root may lock any amount
            os.setuid(65534)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(2):
                assert [label for batch in loader for label in check_images(batch)] == list(range(20))
        (warning,) = caught
        assert "`ulimit -l` (RLIMIT_MEMLOCK) is 65536" in str(warning.message)
    """)


@pytest.mark.slow
def test_a_new_validation_iterator_at_every_step_stays_flat(run):
    run("""
        import threading
        from loaderpool import Loader
        from support import *
        # One worker, since a second would pin more whenever the first is held up.
        train = Loader(Made(1000, image), num_workers=1, pin_memory=True, multiprocessing_context="fork")
        valid = Loader(Made(50, image), 2, num_workers=1, pin_memory=True, multiprocessing_context="fork")
        readings = []
        for step, batch in enumerate(train):
            assert check_images(batch) == [step] and check_images(next(iter(valid))) == [0, 1]
            if step % 50 == 25:
                assert threading.active_count() == 2 and eventually(lambda: len(descendants()) == 1, 5)
                readings.append((len(descriptors()), kilobytes("VmLck"), kilobytes("RssAnon")))
        early, late = (map(max, zip(*half)) for half in (readings[:10], readings[10:]))
        assert all(after <= before + slack for before, after, slack in zip(early, late, (8, 1024, 4096))), readings
    """)


@pytest.mark.parametrize("max_restarts", [0, 1])
@pytest.mark.fork
def test_a_stuck_stage_times_out(max_restarts):
    leave = threading.Event()
    with pytest.raises(WorkerTimeoutError) as caught:
        list(staged(lambda _: leave.wait(30), Made(3), num_workers=1, timeout=2, max_restarts=max_restarts))
    leave.set()
    assert "thread that pins" in full_text(caught.value)
