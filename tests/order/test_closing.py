"""A signal handler may call `close()` between any two lines. The loop is told so, and a resume is exact."""

import signal
import sys
import threading

import kinds
import pytest
from support import Made
from tracing import acting_at, moments_of

from loaderpool import Feed, Loader


def run_epoch(loader, close_at=None):
    """Returns the batches, and how often each line ran. `close_at` is a line, and the time that it is reached."""
    batches = []
    try:
        with acting_at(close_at, loader.close) as lines:
            for batch in loader:
                batches.append(batch)
    except RuntimeError as error:
        assert "was closed" in str(error), close_at
    return batches, lines


@pytest.mark.fork
@pytest.mark.parametrize(
    ("source", "options", "every"),
    [
        (lambda: {"dataset": Made(100), "sampler": kinds.ByEpoch()}, {}, 1),
        (lambda: {"dataset": kinds.StateInIterator()}, {}, 1),
        (lambda: {"dataset": Feed(kinds.StateInIterator, int)}, {}, 1),
        (lambda: {"dataset": Feed(kinds.StateInIterator, int)}, {"num_workers": 1}, 29),
        (lambda: {"dataset": Made(9), "shuffle": True}, {"threads_per_worker": 2}, 1),
        (lambda: {"dataset": Made(100), "sampler": kinds.GoesOn()}, {"num_workers": 1, "prefetch_factor": 1}, 5),
        (lambda: {"dataset": Made(9), "shuffle": True}, {"num_workers": 2, "persistent_workers": True}, 7),
    ],
    ids=["sampler", "stream", "feed", "feed with a worker", "threads", "a worker", "persistent workers"],
)
def test_closing_at_any_line_loses_nothing(source, options, every, sampled, silent, caplog):
    def make():
        return Loader(batch_size=2, seed=0, collate_fn=list, **source(), **options)

    with make() as unbroken:
        (first, lines), second = run_epoch(unbroken), list(unbroken)
    moments = moments_of(lines)
    assert len(moments) > 500
    for moment in sampled(moments[::every], 11):
        with make() as loader, make() as resumed:
            batches, _ = run_epoch(loader, moment)
            resumed.load_state_dict(loader.state_dict())
            batches += resumed
            if batches == first:
                batches += resumed
        assert batches == first + second, moment
    assert not caplog.records


def test_a_state_taken_while_the_short_last_batch_is_drawn_never_leaves_it_out():
    def make():
        return Loader(Made(100), batch_size=2, sampler=kinds.ByEpoch(), seed=0, collate_fn=list)

    def trace(frame, *_):
        if frame.f_code.co_filename.endswith(("sampler_order.py", "sampler_cursor.py")):
            states.append(loader.state_dict())
            return trace

    iterator, states, usual = iter(loader := make()), [], sys.gettrace()
    assert [len(next(iterator)) for _ in range(4)] == [2] * 4
    sys.settrace(trace)
    try:
        last = next(iterator)
    finally:
        sys.settrace(usual)
    assert len(last) == 1 and len(states) > 10
    for state in states:
        (resumed := make()).load_state_dict(state)
        assert list(resumed) == [last]


class Preempted(Exception):
    pass


@pytest.fixture
def on_signal():
    usual = signal.getsignal(signal.SIGUSR1)
    yield lambda handler: signal.signal(signal.SIGUSR1, handler)
    signal.signal(signal.SIGUSR1, usual)


@pytest.mark.parametrize("kind", ["map", "stream", "feed"])
def test_a_handler_that_closes_and_raises_reaches_the_loop_without_workers(kind, on_signal):
    def handler(number, frame):
        loader.close()
        raise Preempted

    def collate(samples):
        if samples == [3, 4]:
            signal.raise_signal(signal.SIGUSR1)
        return samples

    def make(collate_fn):
        datasets = {"map": range(1, 10), "stream": kinds.StateInIterator(), "feed": Feed(kinds.StateInIterator, int)}
        return Loader(datasets[kind], 2, seed=0, collate_fn=collate_fn)

    on_signal(handler)
    iterator, resumed = iter(loader := make(collate)), make(list)
    assert next(iterator) == [1, 2]
    with pytest.raises(Preempted):
        next(iterator)
    resumed.load_state_dict(loader.state_dict())
    assert list(resumed) == [[3, 4], [5, 6], [7, 8], [9]]


def test_an_interruption_while_the_threads_start_leaves_none(monkeypatch):
    start, before = threading.Thread.start, threading.active_count()

    def start_until_interrupted(thread):
        if threading.active_count() == before + 2:
            raise KeyboardInterrupt
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_until_interrupted)
    with Loader(range(8), 4, threads_per_worker=4) as loader, pytest.raises(KeyboardInterrupt):
        list(loader)
    for thread in threading.enumerate():
        if thread.name == "loaderpool-fetch":
            thread.join(5)
    assert threading.active_count() == before
