"""Workers that aren't forked have what forked ones do: the same memory, settings and rank."""

import multiprocessing.heap
import os

import numpy as np
import pyarrow as pa
import pytest
import torch
from support import Made, kilobytes, mappings

from loaderpool.torch import DataLoader

METHODS = pytest.mark.parametrize("method", ["forkserver", pytest.param("spawn", marks=pytest.mark.slow)])


class Firsts:
    def __init__(self, **held):
        self.held = held

    def __len__(self):
        return 1

    def __getitem__(self, index):
        firsts = {name: float(np.asarray(each[0]).flat[0]) for name, each in self.held.items() if name != "arrow"}
        return firsts | {"arrow": self.held["arrow"][0].as_py()}, type(self.held["map"][1:]), kilobytes("RssAnon")


@METHODS
def test_maps_and_shared_memory_stay_what_they_are(method, tmp_path):
    with open(path := tmp_path / "tokens", "wb") as file:
        file.truncate(1 << 30)
    (gone := tmp_path / "gone").write_bytes(bytes(8))
    tokens, writable = np.memmap(path, np.uint16, "r", offset=8194), np.memmap(path, np.uint16, "r+")
    held = {
        "map": tokens,
        "view": np.asarray(tokens)[:12].reshape(3, 4)[::-1, 1:],
        "windows": np.lib.stride_tricks.sliding_window_view(tokens, 4096),
        "tensor": torch.from_numpy(writable[4097:].view(np.int16)),
        "arrow": pa.Array.from_buffers(pa.uint16(), 9, [None, pa.memory_map(str(path)).read_buffer()[8194:]]),
        "deleted": np.memmap(gone, np.uint8, "r+"),
        "of a tensor": torch.zeros(4).share_memory_().numpy(),
        "of an array": np.frombuffer(multiprocessing.heap.Arena(32).buffer),  # as RawArray has one
        "private": np.memmap(path, np.uint16, "c", shape=4),
    }
    gone.unlink()
    held["private"][0] = 9
    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": method, "collate_fn": tuple}
    with DataLoader(Firsts(**held), None, **options) as loader:
        ((before, kind, memory),) = loader
        workers = loader._iterator._workers[0].pid
        writable[4097:4200] = held["deleted"][:] = held["of a tensor"][:] = held["of an array"][:] = 5
        ((after, _, _),) = loader
        assert loader._iterator._workers[0].pid == workers
    assert kind is np.memmap and memory < 1 << 19
    assert before == dict.fromkeys(held, 0) | {"private": 9} and after == dict.fromkeys(held, 5) | {"private": 9}


class Table:
    def __init__(self):
        self.values = torch.arange(4 << 20, dtype=torch.float32)
        self.view, self.every_other, self.odd = self.values.numpy()[:9], self.values[::2], torch.ones(3).bfloat16()

    def __len__(self):
        return 2

    def __getitem__(self, index):
        self.values[0] += 1
        return self.every_other[:2].tolist(), self.odd.sum().item(), list(mappings("loaderpool-dataset"))


@METHODS
def test_tensors_are_copied_once_and_the_trainers_stay_as_they_were(method):
    data = Table()
    address, options = data.values.data_ptr(), {"multiprocessing_context": method, "persistent_workers": True}
    with DataLoader(data, None, num_workers=2, **options) as loader:
        first, second = loader
        assert first == second and first[:2] == [[1, 2], 3] and len(first[2]) == 1
        assert (data.values.data_ptr(), data.values.is_shared(), data.view[0]) == (address, False, 0)
        data.values[2] = -1
        assert next(iter(loader))[0] == [1, -1]


@METHODS
def test_settings_from_the_main_guard_and_the_rank(method, run, tmp_path):
    run(
        """
        import argparse, os, pathlib, sys
        import numpy as np, torch, torch.distributed as dist
        from PIL import Image, ImageFile
        from loaderpool.torch import DataLoader

        SIZE, NAMES, FILE = 224, ["a"], None

        class Probe:
            def __len__(self): return 1
            def __getitem__(self, index):
                libraries = torch.zeros(1).dtype, np.geterr(), ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS
                variables = [os.environ.get(name) for name in ("ADDED", "REMOVED")]
                return repr([SIZE, NAMES, args, libraries, variables, dist.get_rank(), dist.get_world_size()])

        if __name__ == "__main__":
            os.environ["REMOVED"] = "yes"
            import multiprocessing.forkserver as server
            server.ensure_running()
            SIZE, args, FILE = 96, argparse.Namespace(root=pathlib.Path("data")), open(__file__)
            NAMES.append("b"), torch.set_default_dtype(torch.float64), np.seterr(invalid="raise")
            ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS = True, None
            os.environ["ADDED"] = os.environ.pop("REMOVED")
            dist.Backend.register_backend("alone", lambda *_: dist.ProcessGroup(2, 3), devices=["cpu"])
            dist.init_process_group("alone", store=dist.HashStore(), rank=2, world_size=3)
            assert list(DataLoader(Probe(), None, num_workers=1, multiprocessing_context=sys.argv[1])) == [Probe()[0]]
        """,
        method,
    )


@METHODS
def test_what_a_worker_has_to_make_for_itself_is_not_sent(method, run):
    run(
        """
        import os, re, sys
        from loaderpool import Loader

        MISSING, FD, OPTIONS = object(), os.open(__file__, os.O_RDONLY), {"name": "size"}
        is_ready, pattern = False, None

        def find(default=MISSING, options=OPTIONS):
            global is_ready, pattern
            if not is_ready:
                is_ready, pattern = True, re.compile("os")
            return default is MISSING, options is OPTIONS, pattern.findall(os.pread(FD, 99, 0).decode())

        class Probe:
            scale = 1
            def __len__(self): return 1
            def __getitem__(self, index): return repr([*find(), self.scale])

        if __name__ == "__main__":
            loader = Loader(Probe(), None, num_workers=1, multiprocessing_context=sys.argv[1], persistent_workers=True)
            for Probe.scale in 2, 3:
                assert [Probe()[0]] == list(loader)
        """,
        method,
    )


def test_a_file_that_has_been_replaced_is_not_taken_for_the_mapped_one(tmp_path):
    for name, byte in ("old", 1), ("new", 2):
        (tmp_path / name).write_bytes(bytes([byte]))
    old = np.memmap(tmp_path / "old", np.uint8, "r")
    os.replace(tmp_path / "new", tmp_path / "old")
    assert list(DataLoader(Made(1, old.item), None, num_workers=1, multiprocessing_context="forkserver")) == [1]
