"""DataLoader's pinning: on the CPU with an ordinary allocator in the pinned one's place, and on a GPU."""

import threading
import weakref

import gpu_checks
import numpy as np
import pytest
import torch
import torch.utils.data as stock
from gpu import GPU_HEAD, needs_gpu
from support import Made, Pair, assert_same, check_images, full_text, image, slab_bytes

from loaderpool.torch import DataLoader

WORKERS = pytest.mark.parametrize("workers", [0, 2])


@pytest.fixture
def allocator(monkeypatch):
    """Pretends that there is an accelerator, to torch's loader too, and records what it is asked for."""
    log, empty_like = {"pinned": weakref.WeakValueDictionary(), "devices": []}, torch.empty_like

    def allocate(model, pin_memory=False, **options):
        tensor = empty_like(model, **options)
        return log["pinned"].setdefault(id(tensor), tensor) if pin_memory else tensor

    def pin(tensor):
        if tensor.is_pinned():
            return tensor
        copy = tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)
        return log["pinned"].setdefault(id(copy), copy)

    monkeypatch.setattr(torch, "empty_like", allocate)
    monkeypatch.setattr(torch.Tensor, "pin_memory", pin)
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda tensor: id(tensor) in log["pinned"])
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(
        torch.accelerator,
        "current_device_index",
        lambda: 3 if threading.current_thread() is threading.main_thread() else 0,
    )
    monkeypatch.setattr(
        torch.accelerator,
        "set_device_index",
        lambda index: log["devices"].append((index, threading.current_thread().name)),
    )
    return log


class Custom:
    def __init__(self, works=True):
        self.works = works

    def pin_memory(self):
        return f"pinned on {threading.current_thread().name}" if self.works else 1 / 0


@WORKERS
def test_tensors_come_from_the_allocator_and_hold_no_slab(allocator, workers):
    loader = DataLoader(Made(40, image), 2, num_workers=workers, pin_memory=True)
    batches = list(loader)
    loader.close()
    assert [label for batch in batches for label in check_images(batch)] == list(range(40))
    assert all(tensor.is_pinned() for batch in batches for tensor in batch)
    assert slab_bytes() == 0 and allocator["devices"] == [(3, "loaderpool-pin")] * bool(workers)
    del batches
    assert not allocator["pinned"]


@WORKERS
def test_layouts_containers_and_pin_memory_methods(allocator, workers):
    last = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    plain = {"pair": Pair(last, (last[..., ::2], "text")), "array": np.ones(2), "empty": torch.ones(0)}
    iterator = iter(
        DataLoader([[plain, Custom()], Custom(False)], collate_fn=lambda b: b[0], num_workers=workers, pin_memory=True)
    )
    batch = next(iterator)
    assert_same(batch, [plain, f"pinned on {'loaderpool-pin' if workers else 'MainThread'}"])
    assert batch[0]["pair"].left.stride() == last.stride()
    with pytest.raises(ZeroDivisionError) as caught:
        next(iterator)
    assert ("thread that pins" in full_text(caught.value)) == bool(workers)


@pytest.mark.parametrize(("check", "workers"), gpu_checks.PINNING)
def test_as_with_torchs_loader(allocator, check, workers):
    check(workers)


@WORKERS
def test_pinning_changes_no_draw(allocator, workers):
    def run(kind, pin_memory):
        torch.manual_seed(0)
        loader = kind(Made(9, lambda _: torch.rand(2)), 2, True, num_workers=workers, pin_memory=pin_memory)
        return [(batch, torch.rand(1)) for _ in range(2) for batch in loader]

    assert_same(run(DataLoader, True), run(stock.DataLoader, False))


def test_without_an_accelerator_it_warns_and_carries_on(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    with pytest.warns(UserWarning, match="no accelerator is found") as caught:
        assert len(list(DataLoader(Made(3), pin_memory=True))) == 3
    assert caught[0].filename == __file__


def test_without_pin_memory_nothing_calls_cuda(run):
    run("""
        import sys, threading, torch
        from loaderpool.torch import DataLoader
        from support import Made

        def watch(frame, event, function):
            name = function.__name__ if event == "c_call" else ""
            # torch.manual_seed asks this of every backend, and it only reads a flag.
            if name.startswith(("_cuda", "_accelerator", "is_pinned", "pin_memory")) and "isInBadFork" not in name:
                print("called", name, file=sys.stderr, flush=True)

        sys.setprofile(watch), threading.setprofile(watch)
        for options in {}, {"num_workers": 2}, {"num_workers": 2, "seed": 0}:
            with DataLoader(Made(8, lambda _: torch.ones(9000)), 2, True, **options) as loader:
                assert len(list(loader)) == 4 and loader.state_dict()
        sys.setprofile(None)
        assert not torch.cuda.is_initialized()
    """)


@pytest.mark.slow
def test_a_new_validation_iterator_at_every_step_stays_flat(run):
    run("""
        import threading, torch
        from loaderpool.torch import DataLoader
        from loaderpool._pipeline import Stage
        from loaderpool.torch import _engine
        from support import *

        class Copying(Stage):
            def convert(self, part):
                return part.clone() if isinstance(part, torch.Tensor) else NotImplemented

        _engine.pinning_stages = lambda _: [Copying()]

        train = DataLoader(Made(1000, image), num_workers=2, pin_memory=True)
        valid = DataLoader(Made(50, image), 2, num_workers=1, pin_memory=True)
        readings = []
        for step, batch in enumerate(train):
            assert check_images(batch) == [step] and check_images(next(iter(valid))) == [0, 1]
            if step % 50 == 25:
                assert threading.active_count() == 2 and eventually(lambda: len(descendants()) == 2, 5)
                readings.append((len(descriptors()), kilobytes("RssAnon")))
        early, late = (map(max, zip(*half)) for half in (readings[:10], readings[10:]))
        assert all(after <= before + slack for before, after, slack in zip(early, late, (8, 8192))), readings
    """)


def test_the_program_may_end_while_the_thread_is_inside_torch(run):
    run("""
        import threading, time, torch
        from loaderpool._pipeline import Stage
        from loaderpool.torch import _engine
        from loaderpool.torch import DataLoader

        class Busy(Stage):
            def convert(self, part):
                inside.set()
                deadline = time.monotonic() + 1
                while time.monotonic() < deadline:
                    torch.ones(300, 300) @ torch.ones(300, 300)

        _engine.pinning_stages = lambda _: [Busy()]

        inside, iterator = threading.Event(), None
        iterator = iter(DataLoader(range(9), num_workers=1, pin_memory=True))
        assert inside.wait(30)
        del iterator
    """)


@pytest.mark.gpu
@needs_gpu
def test_gpu_batches_are_pinned_as_by_torchs_loader(run):
    run("import gpu_checks\nfor check, workers in gpu_checks.PINNING: check(workers)")


@pytest.mark.gpu
@needs_gpu
@WORKERS
def test_gpu_contents_are_right_behind_a_delayed_copy_on_a_side_stream(workers, run):
    run(
        GPU_HEAD
        + f"""
stream, copies = torch.cuda.Stream(), []
for pixels, _ in DataLoader(Made(200, image), 2, num_workers={workers}, pin_memory=True):
    with torch.cuda.stream(stream):
        torch.cuda._sleep(20_000_000)
        copies.append(pixels.to("cuda", non_blocking=True))
stream.synchronize()
assert (torch.cat([copy.cpu() for copy in copies]) == torch.arange(200)[:, None, None]).all()
"""
    )


@pytest.mark.gpu
@pytest.mark.skipif("torch.cuda.device_count() < 2", reason="needs two CUDA devices")
def test_gpu_no_context_appears_on_another_device(run):
    run(
        GPU_HEAD
        + """
torch.cuda.set_device(1)
assert all(batch[0].is_pinned() for batch in DataLoader(Made(8, image), 2, num_workers=2, pin_memory=True))
assert not torch._C._cuda_hasPrimaryContext(0)
"""
    )
