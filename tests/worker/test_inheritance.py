"""What a worker gets from the training process: open files, classes that have no name, and other threads' locks."""

import io
import tarfile
import threading

import pytest
from support import Made, full_text

from loaderpool import Loader, WorkerTimeoutError


def test_workers_read_the_right_bytes_from_an_archive_that_was_opened_before_the_fork(tmp_path):
    with tarfile.open(tmp_path / "all.tar", "w") as archive:
        for number in range(400):
            (member := tarfile.TarInfo(str(number))).size = 20_000
            archive.addfile(member, io.BytesIO(bytes([number % 251]) * member.size))
    with tarfile.open(tmp_path / "all.tar") as archive:
        members = archive.getmembers()
        dataset = Made(400, lambda index: set(archive.extractfile(members[index]).read()) == {index % 251})
        for _ in Loader(dataset, 4, True, num_workers=4, multiprocessing_context="fork"):
            assert _.all() and dataset[7]


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_lambdas_closures_and_local_classes_reach_a_fresh_worker_and_come_back(method):
    offset = 100

    class Sample:
        def __init__(self, index):
            self.value = index + offset

    class Broken(Exception):
        pass

    def make(index):
        if index == 2:
            raise Broken(Sample(index))
        return Sample(index)

    method_before = Sample.__init__
    options = {"collate_fn": lambda samples: samples[0], "worker_init_fn": lambda _: None}
    iterator = iter(Loader(Made(3, make), num_workers=1, multiprocessing_context=method, **options))
    assert [(type(sample), sample.value) for sample in (next(iterator), next(iterator))] == [
        (Sample, 100),
        (Sample, 101),
    ]
    with pytest.raises(Broken) as caught:
        next(iterator)
    assert type(caught.value.args[0]) is Sample and Sample.__init__ is method_before


def test_a_notebooks_classes(run):
    run('''
        import subprocess, sys
        subprocess.run([sys.executable, "-c", """if True:
            import collections, dataclasses, loaderpool
            Pair = collections.namedtuple("Pair", "a b")
            SCALE = 3
            @dataclasses.dataclass
            class Batch:
                pairs: list
            class Data:
                def __len__(self): return 2
                def __getitem__(self, index): return Pair(index, index * SCALE)
            loader = loaderpool.Loader(Data(), 2, num_workers=1, collate_fn=Batch, multiprocessing_context="spawn")
            (batch,) = loader
            assert batch == Batch([(0, 0), (1, 3)]) and type(batch.pairs[0]) is Pair
        """], check=True)
    ''')


@pytest.mark.parametrize("threaded", [False, True])
def test_a_timeout_says_if_the_worker_was_forked_beside_other_threads(threaded):
    lock, done = threading.Lock(), threading.Event()
    lock.acquire()
    thread = threading.Thread(target=done.wait, name="uploader")
    threaded and thread.start()
    try:
        with pytest.raises(WorkerTimeoutError) as caught:
            list(Loader(Made(1, lambda _: lock.acquire()), num_workers=1, timeout=0.2, multiprocessing_context="fork"))
    finally:
        done.set()
    assert ("uploader" in full_text(caught.value) and "forkserver" in str(caught.value)) == threaded


def test_a_worker_finalizes_nothing_that_only_an_exit_function_refers_to(run):
    output = run("""
        import atexit, os, loaderpool
        class Connection:
            def close(self):
                pass
            def __del__(self, main=os.getpid(), getpid=os.getpid, write=os.write):
                write(1, b"here" if getpid() == main else b"in a worker")
        atexit.register(Connection().close)
        list(loaderpool.Loader(range(4), num_workers=1, multiprocessing_context="fork"))
    """)
    assert output == "here"


def test_a_timeout_mentions_the_fork_for_a_native_thread_too(run):
    output = run(
        """
        import ctypes, threading, loaderpool
        from support import Made

        def message():
            stuck = Made(1, lambda _: threading.Event().wait())
            try:
                list(loaderpool.Loader(stuck, num_workers=1, timeout=1, multiprocessing_context="fork"))
            except loaderpool.WorkerTimeoutError as error:
                return str(error).partition("stack:")[0]

        libc, thread = ctypes.CDLL(None), ctypes.c_ulong()
        assert "fork" not in message()
        libc.pthread_create(ctypes.byref(thread), None, libc.pause, None)
        libc.pthread_setname_np(thread, b"pool-0")
        print(message())
    """,
        quiet=False,
    )
    assert "forked while other threads were running (native pool-0)" in output
