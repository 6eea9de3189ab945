"""Pinning and `device`, compared with torch's loader and a `to` by hand.

The GPU tests run these in a program of their own, and others run those that can do without CUDA. The stand-in for CUDA
runs no kernels, so values are compared on the CPU.
"""

import contextlib
import functools
import itertools
import time
from collections import OrderedDict, deque
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.utils.data as stock
from support import Pair, assert_same

from loaderpool.torch import DataLoader

MODES = [contextlib.nullcontext, torch.inference_mode, torch.no_grad]


class Holds:
    def __init__(self, x):
        self.x = x


class Pins(Holds):
    def pin_memory(self):
        return type(self)(self.x.pin_memory())


class Moves(Holds):
    def to(self, device, non_blocking=False):
        return type(self)(self.x.to(device, non_blocking=non_blocking))


class PinsAndMoves(Pins, Moves):
    pass


class Subclass(torch.Tensor):
    pass


class Labelled(torch.Tensor):
    def to(self, device):
        moved = super().to(device)
        moved.label = self.label
        return moved


WRAPPERS = [lambda x: x, lambda x: x.as_subclass(Subclass), Holds, Pins, Moves, PinsAndMoves]


def parts(batch):
    """Everything in a batch, once for each place."""
    inside = [batch.x] if isinstance(batch, Holds) else batch.values() if isinstance(batch, dict) else batch
    return [batch] if isinstance(batch, torch.Tensor | int) else [batch, *(p for each in inside for p in parts(each))]


def tensors(batch):
    return [part for part in parts(batch) if isinstance(part, torch.Tensor)]


def values(batch):
    return [tensor.cpu().tolist() for tensor in tensors(batch)]


def moved(batch, device):
    if hasattr(batch, "to"):
        return batch.to(device)
    if isinstance(batch, dict):
        return type(batch)({key: moved(part, device) for key, part in batch.items()})
    if isinstance(batch, list | tuple | deque):
        return getattr(batch, "_make", type(batch))(moved(part, device) for part in batch)
    return batch


def compare(look, collate, workers, device=None, size=1, **options):
    """What `look` makes of an iterator: torch's, and ours with and without a seed. Without a device, all pin."""
    shared = {"dataset": range(size), "collate_fn": collate, "num_workers": workers}
    shared.update({"multiprocessing_context": "fork"} if workers else {})
    theirs = iter(stock.DataLoader(**shared, pin_memory=device is None))
    expected = look(theirs if device is None else (moved(batch, device) for batch in theirs))
    for seed in None, 0:
        found = look(iter(DataLoader(**shared, **{"pin_memory": device is None, **options}, seed=seed, device=device)))
        assert found == expected, f"{found} with seed={seed}, and {expected} with torch's loader"
    return expected


def each_place_is_by_itself(workers, device=None):
    def collate(_):
        x = torch.arange(4)
        row, numbers, box = [x, {"deep": (x,)}], OrderedDict(n=1), PinsAndMoves(x)
        return {"ids": x, "labels": x, "rows": Pair(row, row), "numbers": deque([numbers, numbers]), "boxes": [box] * 2}

    def look(batches):
        everything = parts(next(batches))
        firsts = [[each is part for each in everything].index(True) for part in everything]
        return [(type(part), first) for part, first in zip(everything, firsts)]

    compare(look, collate, workers, device)
    if device != "meta":
        compare(lambda batches: len({x.data_ptr() for x in tensors(next(batches))}), collate, workers, device)


def a_reused_buffer_is_copied_before_it_is_refilled(workers, device=None):
    def look(batches):
        """Each batch while it is the latest, and at the end all that were copied."""
        held = [(batch, values(batch)) for batch in batches]
        return [(then, values(batch) if is_copied else None) for batch, then in held]

    for wrap in WRAPPERS:
        buffer = torch.zeros(2)
        is_copied = hasattr(wrap(buffer), "to" if device else "pin_memory")
        seen = compare(look, lambda rows, x=buffer, wrap=wrap: wrap(x.fill_(rows[0])), workers, device, size=5)
        assert [then for then, _ in seen] == [[[number] * 2] for number in range(5)]


def modes_are_those_of_the_next_that_gives_the_batch(workers, device=None):
    def collate(_):
        weight = torch.ones(2, requires_grad=True)
        with_grad = [weight, PinsAndMoves(weight)] if workers else [wrap(weight * 2) for wrap in WRAPPERS]
        return with_grad + [wrap(torch.ones(2)) for wrap in WRAPPERS]

    def look(batches):
        seen = []
        for mode in itertools.chain(*itertools.permutations(MODES, 2)):
            time.sleep(0.02 * workers)  # for the following batch to be ready early
            with mode():
                batch = next(batches)
            # What a worker sends is unpickled by the thread that pins, if there is one.
            batch = [part for part in batch if not (workers and device) or hasattr(part, "to")]
            seen.append([(x.is_inference(), x.requires_grad) for x in tensors(batch)])
        return seen

    compare(look, collate, workers, device, size=12)


def the_default_device_is_that_of_the_next_that_gives_the_batch(workers, device=None):
    def look(batches):
        seen = []
        for default in "cpu", "meta", "cpu", "meta":
            with torch.device(default):
                where, x = next(batches)
            seen.append((where, x.device, x.is_cpu and x.is_pinned()))
        return seen

    compare(look, lambda _: [torch.ones(1).is_meta, torch.ones(2, device="cpu")], workers, device, size=4)


def layouts_are_kept(workers, device=None):
    def collate(_):
        last = torch.arange(96).view(2, 3, 4, 4).contiguous(memory_format=torch.channels_last)
        views = [last, last[0].mT, last[:1, :, :1], torch.arange(9).unfold(0, 3, 1), torch.ones(0, 3)]
        with_gaps = [last[:, :, 1:3, 1:3], last[..., ::2], last.mT[:, 1:]]
        return [PinsAndMoves(x) for x in views] + views + with_gaps

    def look(batches):
        found[:] = tensors(next(batches))
        return [(order(x), x.device, x.is_pinned()) for x in found]

    def order(x):
        return sorted((axis for axis in range(x.ndim) if x.shape[axis] > 1), key=x.stride)

    found = []
    compare(look, collate, workers, device)
    # A `to` of a view with gaps takes a kernel, so on the stand-in only ours has its values.
    assert device == "meta" or values(found) == values(collate(None))


class Calls:
    """A worker's batch that is whatever `make` returns in the loop's process."""

    def __init__(self, make):
        self.make = make

    def __reduce__(self):
        return self.make, ()


@functools.cache
def pinned_and_cropped():
    return torch.ones(3).pin_memory(), torch.ones(4, 6).mT[1:, ::2]


def a_pinned_tensor_stays_itself_and_a_crop_keeps_its_strides(workers):
    def look(batches):
        return [(x is y, x.stride()) for x, y in zip(next(batches), pinned_and_cropped())]

    pinned_and_cropped.cache_clear()
    assert compare(look, lambda _: Calls(pinned_and_cropped), workers) == [(True, (1,)), (False, (1, 12))]


def a_broadcast_is_pinned_though_torch_refuses(workers):
    wide = torch.arange(3).expand(2, 3)
    (batch,) = DataLoader([wide], None, num_workers=workers, pin_memory=True)
    assert batch.is_pinned()
    assert_same(batch, wide)


class CountsThreads(Moves):
    def pin_memory(self):
        return Moves(torch.tensor(torch.get_num_threads()))


def only_the_thread_that_pins_has_one_intra_op_thread(workers, device=None):
    usual = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        (batch,) = DataLoader([CountsThreads(0)], None, num_workers=workers, pin_memory=not device, device=device)
        with ThreadPoolExecutor(1) as later:
            assert later.submit(torch.get_num_threads).result() == torch.get_num_threads() == 3
        assert values(batch) == [1 if workers else 3]
    finally:
        torch.set_num_threads(usual)


def whatever_to_takes_is_moved(workers, device):
    def collate(_):
        wide, labelled = torch.arange(3.0).expand(2, 3), torch.ones(2).as_subclass(Labelled)
        labelled.label = "kept"
        return [labelled, *(wrap(wide) for wrap in WRAPPERS if wrap is not Pins)]

    def look(batches):
        batch = next(batches)
        return batch[0].label, [(type(x), x.device, x.is_meta or x.cpu().tolist()) for x in tensors(batch)]

    compare(look, collate, workers, device)


def a_reused_pinned_buffer_is_copied_before_it_is_refilled(workers, device):
    def look(batches):
        return [values(batch) for batch in list(batches)]

    for wrap in WRAPPERS:
        if hasattr(wrap(buffer := torch.zeros(2).pin_memory()), "to"):
            compare(look, lambda rows, x=buffer, wrap=wrap: wrap(x.fill_(rows[0])), workers, device, size=8)


def written_late(number):
    """A tensor on the GPU that gets its value behind a slow kernel on the current stream."""
    x, source = torch.zeros(2).to("cuda"), torch.full([2], float(number)).pin_memory()
    torch.cuda._sleep(25_000_000)
    return x.copy_(source, non_blocking=True)


def tensors_that_are_on_a_gpu_already(workers, device):
    def collate(rows):
        return [torch.ones(1), *(wrap(written_late(rows[0] + 1)) for wrap in WRAPPERS)]

    def look(batches):
        return [[(x.device, x.cpu().tolist()) for x in tensors(batch)] for batch in batches]

    for pin_memory in False, True:
        compare(look, collate, workers, device, size=2, pin_memory=pin_memory)


class Looks:
    table = None

    def to(self, device, non_blocking=False):
        return self.table.to(device, copy=True)


def an_objects_to_sees_all_that_the_loop_has_queued(workers, device):
    def look(batches):
        seen = []
        for step in range(1, 5):
            time.sleep(0.02 * workers)  # for the following batch to be ready early
            Looks.table = written_late(step)
            seen += values(next(batches))
        return seen

    assert compare(look, lambda _: Looks(), workers, device, size=4) == [[step] * 2 for step in range(1, 5)]


def a_librarys_objects_are_right_when_they_are_copied_ahead(workers, device):
    from tensordict import TensorDict
    from torch_geometric.data import Data
    from transformers import BatchEncoding

    from loaderpool.torch._device import _only_copies

    def collate(rows):
        x = torch.full([2, 1], rows[0])
        packed = torch.nn.utils.rnn.PackedSequence(x, torch.ones(2, dtype=torch.int64))
        objects = [BatchEncoding({"x": x}), TensorDict({"x": x}), Data(x=x), packed]
        assert all(map(_only_copies, objects))
        return objects

    def look(batches):
        seen = []
        for mode in MODES * 2:
            time.sleep(0.02 * workers)  # for the following batch to be ready early
            with mode():
                *mappings, packed = next(batches)
            found = [packed.data, *(each["x"] for each in mappings)]
            seen.append([(x.device, x.is_inference(), x.cpu().tolist()) for x in found])
        return seen

    compare(look, collate, workers, device, size=6)


def cases(*both, alone=(), with_workers=()):
    """Pairs of a check and a number of workers."""
    return [(check, 0) for check in (*both, *alone)] + [(check, 1) for check in (*both, *with_workers)]


_ANYWHERE = cases(
    each_place_is_by_itself,
    modes_are_those_of_the_next_that_gives_the_batch,
    the_default_device_is_that_of_the_next_that_gives_the_batch,
    layouts_are_kept,
)
# torch's workers would share a reused buffer, and forked ones can't use CUDA.
_WITH_VALUES = cases(
    only_the_thread_that_pins_has_one_intra_op_thread, alone=[a_reused_buffer_is_copied_before_it_is_refilled]
)
PINNING = _ANYWHERE + _WITH_VALUES
PINNING += cases(
    a_broadcast_is_pinned_though_torch_refuses, with_workers=[a_pinned_tensor_stays_itself_and_a_crop_keeps_its_strides]
)
ON_ANY_DEVICE = _ANYWHERE + cases(whatever_to_takes_is_moved)
ON_CUDA = ON_ANY_DEVICE + _WITH_VALUES
ON_CUDA += cases(
    an_objects_to_sees_all_that_the_loop_has_queued,
    a_librarys_objects_are_right_when_they_are_copied_ahead,
    alone=[a_reused_pinned_buffer_is_copied_before_it_is_refilled, tensors_that_are_on_a_gpu_already],
)
