"""`device`: on the meta device, on a stand-in whose copies finish late, and on a GPU."""

import contextlib
import multiprocessing
import threading
import time
import weakref
from concurrent.futures import Future, ThreadPoolExecutor

import gpu_checks
import numpy as np
import pytest
import torch
import transformers
from gpu import GPU_HEAD, needs_gpu
from support import (
    Made,
    Pair,
    assert_same,
    check_images,
    descendants,
    eventually,
    fail,
    full_text,
    image,
    kill_self,
    wait_until,
)

from loaderpool.torch import DataLoader, _accelerator, _pinning, adopt

WORKERS = pytest.mark.parametrize("workers", [0, 2])


class Event:
    def __init__(self, reached):
        self.reached, self.query, self.synchronize = reached, reached.done, reached.result

    def elapsed_time(self, other):
        return 1000 * (other.reached.result() - self.reached.result())


class StandIn:
    """Its device is the CPU, and each stream a thread. Like torch, it reuses a freed tensor's memory at once, unless
    another stream was recorded for it."""

    device = torch.device("cpu")

    def __init__(self):
        self.side, self.usual, self.other = (ThreadPoolExecutor(1) for _ in range(3))
        self.current, self.delay, self.room = self.usual, 0.003, 10**9
        self.freed, self.recorded, self.copies = [], {}, 0

    def on_side_stream(self, action):
        before, self.current = self.current, self.side
        try:
            return action()
        finally:
            self.current = before

    def copy(self, tensor):
        if tensor.max() >= self.room:
            raise torch.OutOfMemoryError("no room")
        memory = np.full(tensor.shape, -1, tensor.numpy().dtype)
        self.current.submit(lambda: (time.sleep(self.delay), np.copyto(memory, tensor.numpy())))
        result = torch.from_numpy(memory)
        result.memory, self.copies = memory, self.copies + 1
        weakref.finalize(result, self._free, memory, id(result))
        return result

    def _free(self, memory, key):
        with contextlib.suppress(RuntimeError):  # the test is over
            self.recorded.pop(key, self.side).submit(lambda: self.freed.append(memory.fill(-2)))

    def record_event(self):
        return Event(self.current.submit(time.perf_counter))

    def hand_over(self, copied, tensors):
        self.current.submit(copied.reached.result)
        self.recorded.update(dict.fromkeys(map(id, tensors), self.current))

    def read(self, batch, seconds=0.0) -> Future:
        """A kernel on the current stream. It holds the memory, and not the tensors."""
        memories = [tensor.memory for tensor in batch]
        return self.current.submit(lambda: time.sleep(seconds) or [torch.tensor(memory) for memory in memories])


@pytest.fixture
def gpu(monkeypatch):
    stand_in = StandIn()

    def find(device):
        stand_in.workers_at_first_touch = vars(stand_in).get("workers_at_first_touch", len(descendants()))
        return device

    monkeypatch.setattr(_accelerator, "find", find)
    monkeypatch.setattr(_accelerator, "Accelerator", lambda device: stand_in)
    monkeypatch.setattr(_pinning.PinStage, "enter_thread", lambda self: None)
    monkeypatch.setattr(_pinning, "_pinned_copy", torch.clone)
    yield stand_in
    for stream in stand_in.side, stand_in.usual, stand_in.other:
        stream.shutdown()


@WORKERS
@pytest.mark.parametrize("switches", [False, True])
@pytest.mark.parametrize("options", [{}, {"seed": 0}, {"seed": 0, "in_order": False}])
def test_batches_are_right_on_whichever_stream_is_current_and_at_most_two_wait(gpu, workers, options, switches):
    iterator, results = iter(DataLoader(Made(60, image), 2, num_workers=workers, device="cuda", **options)), []
    for step in range(30):
        gpu.current = gpu.other if step % 3 and switches else gpu.usual
        results.append(gpu.read(next(iterator), 0.01 * (step % 2)))  # and the batch is dropped at once
        # Two tensors to a batch. One batch is in use.
        assert gpu.copies <= 2 * (step + 2) and (switches or gpu.copies - len(gpu.freed) <= 2 * 3)
    assert sorted(label for result in results for label in check_images(result.result())) == list(range(60))


@pytest.mark.parametrize("flaw", ["no wait", "early reuse"])
def test_the_stand_in_shows_a_flaw(gpu, flaw):
    def hand_over(copied, tensors):
        if flaw == "no wait":
            gpu.recorded.update(dict.fromkeys(map(id, tensors), gpu.current))
        else:
            gpu.current.submit(copied.reached.result)

    gpu.hand_over, go_on = hand_over, threading.Event()
    (gpu.side if flaw == "no wait" else gpu.usual).submit(go_on.wait, 20)
    result = gpu.read(next(iter(DataLoader(Made(2, image), 2, device="cuda"))))
    assert eventually(result.done if flaw == "no wait" else lambda: len(gpu.freed) == 2, 20)
    go_on.set()
    assert (result.result()[0] < 0).all()


def test_the_next_batch_is_copied_while_the_loop_works(gpu, relayed):
    before = len(descendants())
    iterator = iter(DataLoader(Made(16, image), 2, num_workers=2, seed=0, device="cuda"))
    assert gpu.workers_at_first_touch == before + 2 and gpu.copies == 0
    next(iterator)
    for step in range(2, 6):
        wait_until(lambda step=step: {step - 1, step} <= relayed.numbers)
        next(iterator)
        if gpu.copies == 2 * (step + 1):
            return
    pytest.fail("no batch was copied ahead")


def test_stats_show_the_wait_for_copies_and_leave_out_that_for_the_model(gpu):
    loader, go_on = DataLoader(Made(12, image), 2, device="cuda"), threading.Event()
    gpu.side.submit(go_on.wait, 20)
    first = gpu.read(next(iterator := iter(loader)))
    time.sleep(0.3), go_on.set(), first.result()
    for batch in iterator:
        gpu.read(batch, 0.4)
    stats = loader.stats()
    assert (
        float(str(stats).split("wait for copies")[1].split()[0]) > 0.1
        and stats.wait_seconds < stats.elapsed_seconds / 2
    )


@WORKERS
def test_running_out_of_memory_is_raised_at_its_batch(gpu, workers):
    loader, gpu.room = DataLoader(Made(8, image), 2, num_workers=workers, device="cuda", seed=0), 4
    iterator = iter(loader)
    assert [check_images(gpu.read(next(iterator)).result()) for _ in range(2)] == [[0, 1], [2, 3]]
    with pytest.raises(torch.OutOfMemoryError) as caught:
        next(iterator)
    assert "moving the batch" in full_text(caught.value) and loader.last_batch.number == 1
    gpu.room = 99
    assert check_images(gpu.read(next(iterator)).result()) == [6, 7]


def test_values_draws_states_skips_and_restarts_are_as_without_it(gpu):
    def run(**options):
        died = multiprocessing.Event()

        def sample(index):
            if index == 9 and not died.is_set():
                died.set(), kill_self()
            return [fail() if index == 4 else torch.rand(3)]

        torch.manual_seed(0)
        loader = DataLoader(Made(20, sample), 3, True, num_workers=2, seed=0, max_skips=1, max_restarts=1, **options)
        read = (lambda batch: gpu.read(batch).result()) if options else list
        seen = [(read(batch), loader.state_dict(), torch.rand(1)) for batch in loader]
        return seen, loader.stats().restarts, loader.stats().skipped

    assert_same(run(device="cuda"), run())


class Graph:
    def __init__(self):
        self.hidden = {"x": torch.ones(2)}

    def to(self, device, non_blocking=False):
        self.hidden, self.non_blocking = {"x": self.hidden["x"].to(device, copy=True)}, non_blocking


@WORKERS
def test_an_object_moves_itself_when_it_is_due_on_the_loops_stream(gpu, workers, relayed, monkeypatch):
    monkeypatch.setattr(Graph, "to", lambda _, device, non_blocking=False: (step, gpu.current, non_blocking))
    iterator = iter(DataLoader(range(2), collate_fn=lambda _: Graph(), num_workers=workers, seed=0, device="cuda"))
    wait_until(lambda: not workers or {0, 1} <= relayed.numbers)
    for step in range(2):
        assert next(iterator) == (step, gpu.usual, bool(workers))


def test_the_tensors_that_a_librarys_object_moves_on_the_side_stream_are_kept_safe_too(gpu):
    encoding = transformers.BatchEncoding({"ids": torch.ones(2)})
    (moved,) = DataLoader([0], collate_fn=lambda _: encoding, num_workers=1, device="cuda")
    assert id(moved["ids"]) in gpu.recorded


def test_a_copy_that_was_started_in_other_modes_is_made_again(gpu, relayed):
    iterator = iter(DataLoader(torch.ones(4, 3), num_workers=2, device="cuda"))
    wait_until(lambda: {0, 1, 2, 3} <= relayed.numbers)
    for inference in True, False, True, True:
        with torch.inference_mode(inference):
            assert next(iterator).is_inference() == inference
    assert gpu.copies == 4 + 2


@pytest.mark.parametrize(("check", "workers"), gpu_checks.ON_ANY_DEVICE)
def test_as_when_the_loop_moves_torchs_batches(check, workers):
    check(workers, "meta")


def test_without_workers_the_datasets_own_objects_stay_where_they_are():
    graphs = [Graph()]
    (moved,) = DataLoader(graphs, None, device="meta")
    assert moved.hidden["x"].is_meta and graphs[0].hidden["x"].is_cpu


def everything(_):
    tensor = torch.ones(2, 3)
    encoding = transformers.BatchEncoding({"ids": tensor})
    return {"pair": Pair(tensor, (tensor.to_sparse(), "text")), "array": np.ones(2), "own": [encoding, Graph()]}


@WORKERS
@pytest.mark.parametrize("device", ["meta", torch.device("meta")])
def test_every_tensor_moves_and_nothing_else(workers, device):
    loader = DataLoader([0], collate_fn=everything, num_workers=workers, device=device)
    (batch,) = loader
    (first, (sparse, text)), (encoding, graph) = batch["pair"], batch["own"]
    assert all(tensor.is_meta for tensor in (first, sparse, encoding["ids"], graph.hidden["x"]))
    assert type(batch["pair"]) is Pair and type(encoding) is transformers.BatchEncoding and first.shape == (2, 3)
    assert text == "text" and batch["array"].tolist() == [1, 1] and loader.device == device


def test_cpu_changes_nothing():
    loader = DataLoader(range(4), 2, device="cpu")
    assert next(iter(loader)).tolist() == [0, 1] and threading.active_count() == 1
    assert "copies" not in str(loader.stats())


def test_a_device_that_is_not_there_or_makes_no_sense():
    with pytest.raises(RuntimeError, match="device='cuda:99' isn't there"):
        iter(DataLoader(range(4), num_workers=1, device="cuda:99"))
    for kind, device in (ValueError, "gpu"), (TypeError, 1.5), (ValueError, np.int64(-1)):
        with pytest.raises(kind, match="device should be"):
            DataLoader(range(4), device=device)


def test_a_subclasss_own_device_attribute_means_nothing_to_us():
    class Mine(DataLoader):
        def __init__(self, dataset):
            self.device = "meta"
            super().__init__(dataset)

    loader = Mine(range(2))
    assert loader.device == "meta" and next(iter(loader)).is_cpu and next(iter(adopt(loader))).is_cpu
    assert next(iter(adopt(adopt(loader, device="meta"), seed=0))).is_meta


def test_the_calls_into_torch_fit_its_signatures(monkeypatch):
    """torch has streams for the CPU, which do nothing."""
    stream, calls = torch.Stream("cpu"), []
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda device: stream)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    monkeypatch.setattr(torch.accelerator, "set_stream", calls.append)
    monkeypatch.setattr(torch.accelerator, "set_device_index", calls.append)
    accelerator = _accelerator.Accelerator(torch.device("cpu"))
    with pytest.raises(ZeroDivisionError):
        accelerator.on_side_stream(lambda: len(accelerator.copy(torch.ones(1))) / 0)
    assert calls[0] is _accelerator.Accelerator(torch.device("cpu"))._side and calls[1] is stream and calls[2:] == [0]


@pytest.mark.gpu
@needs_gpu
@WORKERS
def test_gpu_batches_are_right_behind_slow_kernels_on_changing_streams(workers, run):
    run(
        GPU_HEAD
        + f"""
loader = DataLoader(Made(200, image), 2, num_workers={workers}, seed=0, device="cuda")
iterator = iter(loader)
ours = iterator._counters.transfer._accelerator._side
side = torch.cuda.Stream(stream_id=ours.stream_id, device_index=ours.device_index, device_type=ours.device_type)
streams, copies = [torch.cuda.current_stream(), torch.cuda.Stream()], []
for step in range(100):
    if step % 10 == 0:  # the copies are late
        with torch.cuda.stream(side):
            torch.cuda._sleep(200_000_000)
    with torch.cuda.stream(streams[step % 2]):
        pixels = next(iterator)[0]
        torch.cuda._sleep(20_000_000 * (step % 10 > 1))
        copies.append(pixels.clone())
        del pixels
torch.cuda.synchronize()
assert (torch.cat([copy.cpu() for copy in copies]) == torch.arange(200)[:, None, None]).all()
assert "wait for copies" in str(loader.stats())
"""
    )


@pytest.mark.gpu
@needs_gpu
def test_gpu_batches_are_as_when_the_loop_moves_torchs(run):
    run("import gpu_checks\nfor check, workers in gpu_checks.ON_CUDA: check(workers, 'cuda')", quiet=False)


@pytest.mark.gpu
@pytest.mark.skipif("torch.cuda.device_count() < 2", reason="needs two CUDA devices")
def test_gpu_tensors_come_from_another_device(run):
    run("""
        import gpu_checks, torch
        gpu_checks.tensors_that_are_on_a_gpu_already(0, "cuda:1")
        assert torch.cuda.current_device() == 0
    """)


@pytest.mark.gpu
@needs_gpu
def test_gpu_layouts_objects_memory_and_an_early_exit(run):
    run(
        GPU_HEAD
        + """
import pytest, transformers
def collate(_):
    dense = torch.eye(3)
    return dense.to_sparse(), dense.to_sparse_csr(), transformers.BatchEncoding({"ids": dense})
iterator = iter(DataLoader(range(9), collate_fn=collate, num_workers=2, device=0))
coo, csr, encoding = next(iterator)
assert all(each.is_cuda and each.cpu().to_dense().equal(torch.eye(3)) for each in (coo, csr, encoding["ids"]))
torch.cuda.set_per_process_memory_fraction(2**27 / torch.cuda.mem_get_info()[1])
sizes = iter(DataLoader([1, 2**26, 1], None, collate_fn=torch.ones, seed=0, device=0))
assert next(sizes).is_cuda
with pytest.raises(torch.OutOfMemoryError):
    next(sizes)
assert next(sizes).is_cuda
""",
        quiet=False,
    )
