"""What a signal handler raises comes out of that very `iter()` or `next()`, and a state that it takes is exact."""

import contextlib
import functools
import gc
import io
import itertools
import linecache
import logging
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from support import At, Made, descriptors, flat
from tracing import acting_at, moments_of

from loaderpool import Feed, Loader
from loaderpool._changes import change_watch


class Preempted(TimeoutError, RuntimeError, TypeError, ValueError, LookupError):
    """Of every kind that our own code puts up with somewhere."""


def preempt(number, frame):
    del number, frame
    raise Preempted


def send():
    signal.raise_signal(signal.SIGUSR1)


@pytest.fixture(autouse=True)
def _handler_restored():
    usual = signal.signal(signal.SIGUSR1, preempt)
    yield
    signal.signal(signal.SIGUSR1, usual)


def decorated(function):
    @functools.wraps(function)
    def wrapper(*arguments):
        return function(*arguments)

    return wrapper


def chained(function):
    @functools.wraps(function)
    def wrapper(*arguments):
        function(*arguments)
        raise Preempted

    return wrapper


def handlers():
    """Each has new code, so that none is known from an earlier test."""
    exec(
        "def plain(*_): raise Preempted\n"
        "def quiet(*_): pass\n"
        "def once(number, _): signal.signal(number, signal.SIG_IGN); raise Preempted\n"
        "class Job:\n def stop(self, *_): raise Preempted\n def __call__(self, *_): raise Preempted",
        made := {"Preempted": Preempted, "signal": signal},
    )
    return {
        "once": made["once"],
        "method": made["Job"]().stop,
        "object": made["Job"](),
        "partial": functools.partial(made["plain"], "job"),
        "decorated": decorated(made["plain"]),
        "chained": chained(made["quiet"]),
    }


@pytest.mark.parametrize("kind", list(handlers()))
def test_any_kind_of_handler_is_known_even_if_installed_in_mid_epoch(kind):
    loader = Loader(Made(12, At(5, send)), 4, max_skips=9)
    iterator = iter(loader)
    assert next(iterator).tolist() == [0, 1, 2, 3]
    signal.signal(signal.SIGUSR1, handlers()[kind])
    with pytest.raises(Preempted):
        next(iterator)
    assert flat(iterator) == [8, 9, 10, 11] and loader.stats().skipped == ()


def test_it_is_known_inside_the_datasets_own_error():
    def wrapping():
        try:
            send()
        except Exception as error:
            raise OSError("can't read the sample") from error

    with pytest.raises(OSError, match="can't read"):
        list(Loader(Made(8, At(5, wrapping)), 4, max_skips=9))


def limited():
    usual = signal.signal(signal.SIGUSR1, handlers()["object"])
    try:
        send()
    finally:
        signal.signal(signal.SIGUSR1, usual)


@decorated
def broken():
    raise ValueError


@pytest.mark.fork
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("action", [limited, broken])
def test_a_datasets_own_errors_are_still_skipped(action, workers):
    """Its own time limit, or an error under the handler's decorator, and while the loop handles the handler's."""
    signal.signal(signal.SIGUSR1, handlers()["decorated"])
    try:
        send()
    except Preempted:
        assert flat(Loader(Made(8, At(5, action)), 4, num_workers=workers, max_skips=1)) == [0, 1, 2, 3, 4, 6, 7]


def test_logging_a_skip_does_not_swallow_it():
    class Stream(io.StringIO):
        def write(self, text):
            send()

    logging.getLogger("loaderpool").addHandler(handler := logging.StreamHandler(Stream()))
    try:
        with pytest.raises(Preempted):
            list(Loader(Made(4, fail_at_one), 4, max_skips=1))
    finally:
        logging.getLogger("loaderpool").removeHandler(handler)


def test_no_fork_hook_swallows_it(run):
    run("""
        import os, signal, threading, loaderpool
        from support import descendants, descriptors

        def handler(*_):
            raise InterruptedError

        def send():
            os.kill(os.getpid(), number)
            sum(range(10**5))

        threading.Thread(target=threading.Event().wait, daemon=True).start()  # which takes a signal that is masked
        os.register_at_fork(before=send, after_in_parent=send)
        before = descriptors()
        for number in signal.SIGALRM, signal.SIGTERM, signal.SIGRTMIN + 1:
            signal.signal(number, handler)
            with loaderpool.Loader(range(8), num_workers=2, multiprocessing_context="fork") as loader:
                try:
                    iter(loader)
                    raise SystemExit(f"signal {number} was lost")
                except InterruptedError:
                    pass
        assert (descendants(), descriptors()) == (set(), before)
    """)


class Counting:
    def __init__(self):
        self.at = 0

    def __iter__(self):
        while self.at < 6:
            self.at += 1
            yield self.at
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def fail_at_one(index):
    return index // (index != 1)


LOADERS = {
    "skips": lambda: Loader(Made(6, fail_at_one), 2, seed=0, max_skips=9),
    "shortcut": lambda: Loader(np.arange(6), 2, True, seed=0),
    "keys": lambda: Loader(dict(zip("abcd", range(4))), 2, sampler="dcba", seed=0, collate_fn=np.array),
    "sampler": lambda: Loader(Made(9), 2, sampler=Counting(), seed=0),
    "stream": lambda: Loader(Counting(), 2, seed=0),
    "feed": lambda: Loader(Feed(Counting, int), 2, seed=0),
    "workers": lambda: Loader(Counting(), 2, seed=0, num_workers=1, persistent_workers=True),
}


def run_epoch(loader, batches, moment=None):
    """Sends the signal at `moment`, which is a line and the time that it is reached. Returns how often each ran."""
    sent = []

    def note_and_send():
        sent.append(len(batches))
        send()

    try:
        with acting_at(moment, note_and_send) as lines:
            for batch in loader:
                batches.append(batch.tolist())
    except Preempted:
        assert sent == [len(batches)], moment
        raise
    return lines if moment is None else sent


@pytest.mark.fork
@pytest.mark.parametrize("raises", [False, True])
@pytest.mark.parametrize("kind", LOADERS)
def test_a_handler_at_any_line_is_heard_and_its_state_is_exact(kind, raises, sampled, silent, caplog):
    def handler(*_):
        states.append((loader.state_dict(), len(batches)))
        if raises:
            raise Preempted

    signal.signal(signal.SIGUSR1, handler)
    make, whole = LOADERS[kind], []
    with make() as loader:
        lines = run_epoch(loader, whole)
        whole += (batch.tolist() for batch in loader)
    moments = moments_of(lines)
    # Python looks for signals at calls and loops, and so never on its way into a `finally`.
    moments = [each for each in moments if linecache.getline(each[0][0], each[0][1] - 1).strip() != "finally:"]
    assert len(moments) > 400
    for moment in sampled(moments[:: 9 if kind == "workers" else 1], 11):
        states, batches = [], []
        with make() as loader, make() as resumed:
            with contextlib.suppress(Preempted):
                assert not (run_epoch(loader, batches, moment) and raises), moment
            for state, count in states:
                resumed.load_state_dict(state)
                rest = [batch.tolist() for batch in resumed]
                assert rest and rest == whole[count : count + len(rest)], moment


@pytest.mark.parametrize("workers", [0, 2])
def test_sending_and_collecting_give_a_handler_no_chance_to_break_the_iterator(workers):
    """Handlers run only in interpreted code, and one that raises in the middle of a step ends the iterator."""

    def note(frame, event, _):
        if event == "call" and iterator._pipeline.mid_step:
            interpreted.add(Path(frame.f_code.co_filename).name)

    interpreted = set()
    next(iterator := iter(Loader(Made(900), 2, num_workers=workers)))
    sys.setprofile(note)
    try:
        assert len(list(itertools.islice(iterator, 400))) == 400
    finally:
        sys.setprofile(None)
    assert "keyed.py" in interpreted  # now and then, for the next block of indices
    assert not interpreted & {"numbered.py", "inline.py", "message_pool.py", "processes.py"}


@pytest.mark.fork
def test_an_interrupt_while_the_dataset_is_watched_loses_no_descriptor():
    """A signal may come as a call returns, before its result has a name. No sweep over lines gets there."""

    def interrupt(frame, event, _):
        if event == "c_return" and frame.f_code.co_filename == change_watch.__file__ and next(calls) == moment:
            raise KeyboardInterrupt

    for moment in itertools.count():
        calls = itertools.count()
        with Loader(np.ones((4, 10_000)), num_workers=1, persistent_workers=True) as loader:
            sys.setprofile(interrupt)
            try:
                list(loader), list(loader)
                break
            except KeyboardInterrupt:
                pass
            finally:
                sys.setprofile(None)
        gc.collect()
        assert not [path for _, path in descriptors() if path.endswith("pagemap")], moment
    assert moment
