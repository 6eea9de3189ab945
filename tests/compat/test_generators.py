"""Reading the global generators as bytes gives what their own getters give."""

import random

import numpy as np
import pytest

from loaderpool._random import generators, twisters


def draws():
    return random.random(), random.gauss(0, 1), np.random.standard_normal(), np.random.random()


@pytest.fixture(params=["found", "not found", "another kind"], autouse=True)
def _memory(request, monkeypatch):
    assert twisters._python_state is not None and twisters._spare is not None
    usual = np.random.get_bit_generator()
    if request.param == "not found":
        monkeypatch.setattr(twisters, "_python_state", None)
        monkeypatch.setattr(twisters, "_spare", None)
    elif request.param == "another kind":
        np.random.set_bit_generator(np.random.PCG64(0))
    yield
    np.random.set_bit_generator(usual)
    twisters._state_of.cache_clear()


@pytest.mark.parametrize("spares", [0, 1, 2])
def test_preserved_generators_go_on_as_they_would_have(spares):
    def start():
        random.seed(1), np.random.seed(1)
        np.random.set_bit_generator(np.random.get_bit_generator())  # seeding drops only a Mersenne Twister's spare
        for _ in range(spares):
            draws()

    start()
    expected = draws(), draws()
    start()
    before = generators.fingerprint()
    with generators.preserved():
        np.random.standard_normal()
        assert generators.fingerprint() != before
        random.seed(2), np.random.seed(2), draws()
    assert generators.fingerprint() == before and (draws(), draws()) == expected


def test_recorded_states_are_the_libraries_own():
    accesses = generators.global_generators()
    for _ in range(3):
        draws()
        assert accesses["random"].get() == random.getstate()
        assert accesses["numpy"].get() == generators._SLOW_NUMPY.get()
