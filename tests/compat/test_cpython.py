"""The private names of CPython, and the one layout of NumPy's, that we rely on."""

import random

import numpy as np
import pytest

from loaderpool._random import generators


def test_each_private_name_still_does_its_job(run):
    output = run("""
        import atexit, concurrent.futures.process, concurrent.futures.thread, multiprocessing, os, socket, threading
        from loaderpool._compat import cpython

        class Probe:
            def __reduce__(self):
                return cpython.is_importing_main, ()

        if __name__ == "__main__":
            assert socket.socket in cpython.FORKING_REDUCERS and not cpython.is_importing_main()
            child = multiprocessing.get_context("spawn").Process(target=print, args=(Probe(),))
            child.start()
            cpython.disown(child)
            assert not multiprocessing.active_children()
            child.join()
            before = len(os.listdir("/proc/self/fd"))
            cpython.close_pipes(child)
            assert len(os.listdir("/proc/self/fd")) < before

            ran = threading.Event()
            cpython.start_unlisted_thread(ran.set)
            assert ran.wait(10)
            atexit.register(print, "forgotten")
            cpython.forget_exit_functions(), cpython.forget_executors()
            atexit.register(print, "at exit", flush=True)
            cpython.run_exit_functions()
            os._exit(0)
    """)
    assert output.splitlines() == ["True", "at exit"]


@pytest.mark.parametrize("bits", [np.random.MT19937, np.random.PCG64])
@pytest.mark.parametrize("normals_before", [0, 1])
@pytest.mark.parametrize("normals_inside", [0, 1, 700])
def test_preserving_the_global_generators_keeps_even_a_spare_normal(bits, normals_before, normals_inside):
    def draws(disturb):
        np.random.set_bit_generator(bits(1)), random.seed(1), np.random.standard_normal(normals_before)
        if disturb:
            with generators.preserved():
                np.random.seed(5), np.random.standard_normal(normals_inside), random.gauss(0, 1)
        return np.random.standard_normal(700).tolist(), random.gauss(0, 1)

    usual = np.random.get_bit_generator()
    try:
        assert draws(True) == draws(False)
    finally:
        np.random.set_bit_generator(usual)
