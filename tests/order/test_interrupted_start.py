"""An epoch that is closed or interrupted while its sampler is first read, or its workers start, is still whole."""

import itertools
import json
import os
import sys

import kinds
import pytest

from loaderpool import Loader

SAMPLERS = [kinds.StartsOver, kinds.GoesOn, kinds.Reshuffles, kinds.OwnGenerator, kinds.CountsEpochs]


def interrupt(loader):
    raise KeyboardInterrupt


def stop_early(loader, stop, moment):
    """The moments are each fork, and each index that the sampler gives. Returns whether that one came."""
    moments, trainer = itertools.count(), os.getpid()

    def profile(frame, event, argument):
        gives_index = event == "return" and frame.f_code.co_filename == kinds.__file__ and isinstance(argument, int)
        gives_index = gives_index and frame.f_code.co_name == "__iter__"
        forks = event == "c_call" and argument is os.fork
        forks = forks and stop is not interrupt  # multiprocessing leaks its pipes if fork() itself raises
        if os.getpid() == trainer and (gives_index or forks) and next(moments) == moment:
            stop(loader)

    sys.setprofile(profile)
    try:
        next(iter(loader))
    except (KeyboardInterrupt, RuntimeError) as error:
        assert isinstance(error, KeyboardInterrupt) or "was closed" in str(error)
        return True
    finally:
        sys.setprofile(None)
    return False


@pytest.mark.fork
@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("stop", [Loader.close, interrupt])
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", SAMPLERS)
@pytest.mark.sweep(3)
def test_a_stopped_start_loses_nothing(kind, workers, stop, named, silent):
    def make():
        return Loader(range(100), 2, sampler=kind(), seed=0, num_workers=workers, collate_fn=list)

    def in_second_epoch():
        list(loader := make())
        if named:
            loader.set_epoch(1)
        return loader

    unbroken = in_second_epoch()
    expected = [list(unbroken), list(unbroken)]
    for moment in range(4 if workers else 2):
        loader, resumed = in_second_epoch(), make()
        assert stop_early(loader, stop, moment)
        resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
        assert [list(resumed), list(resumed)] == expected, moment
        assert [list(loader), list(loader)] == expected, moment
