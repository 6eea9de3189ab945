import inspect
import threading
from dataclasses import replace

import pytest
from support import Made, flat, own_pid

from loaderpool import Loader
from loaderpool._options import Options


def test_the_signature_has_each_option_with_its_default():
    parameters = inspect.signature(Loader).parameters
    assert {name: parameters[name].default for name in Options.names()} == vars(Options())
    others = {"dataset", "shuffle", "sampler", "batch_sampler", "shard", "cluster"}
    assert set(parameters) - set(Options.names()) == others
    assert set(Options.names()) <= set(vars(Loader([1])))


def test_each_option_says_what_running_workers_make_of_a_change():
    old = Options(num_workers=1, worker_init_fn=list)
    assert replace(old, num_workers=2).for_running_workers(old) is None
    assert replace(old, worker_init_fn=sum, max_skips=3).for_running_workers(old) == replace(old, max_skips=3)


def test_an_assigned_option_is_checked_at_the_next_iter():
    loader = Loader(Made(2))
    loader.max_skips = "many"
    with pytest.raises(TypeError, match="max_skips"):
        iter(loader)


def test_persistent_workers_honour_a_changed_number_of_workers_or_threads():
    with Loader(Made(8, own_pid), num_workers=1, persistent_workers=True) as loader:
        first = set(flat(loader))
        loader.num_workers = 3
        assert len(second := set(flat(loader))) == 3 and not first & second
        assert set(flat(loader)) == second
    dataset = Made(8, lambda _: sum(thread.name == "loaderpool-fetch" for thread in threading.enumerate()))
    with Loader(dataset, 4, num_workers=1, persistent_workers=True) as loader:
        for loader.threads_per_worker, threads in (1, 0), (3, 3), (2, 2), (1, 0):
            assert set(flat(loader)) == {threads}


@pytest.mark.parametrize(
    ("name", "value", "wanted"),
    [
        ("seed", -(2**63) - 1, f"at least {-(2**63)}"),
        ("max_skips", -1, "non-negative"),
        ("batch_size", 0, "a positive"),
    ],
)
def test_a_number_that_is_too_low_is_told_its_real_bound(name, value, wanted):
    with pytest.raises(ValueError, match=f"{name} should be {wanted}"):
        Loader([1], **{name: value})
