"""Tensors that map a file, which torch calls shared although it can't share them."""

import io
import os
import pickle

import pytest
import torch
import torch.utils.data as stock
from tensordict import MemoryMappedTensor, TensorDict

from loaderpool._options import Options
from loaderpool._protocol import Role, WorkerSpec
from loaderpool._worker.parcel import Parcel
from loaderpool.torch import DataLoader

VALUES = torch.arange(8 * 600).reshape(8, 600)


def from_file(path, shared):
    VALUES.numpy().tofile(path)
    return torch.from_file(str(path), shared, VALUES.numel(), dtype=VALUES.dtype).view(VALUES.shape)


def loaded(path):
    torch.save(VALUES, path)
    return torch.load(path, mmap=True)


KINDS = {
    "shared": lambda path: from_file(path, True),
    "private": lambda path: from_file(path, False),
    "loaded": loaded,
    "tensordict": lambda path: MemoryMappedTensor.from_tensor(VALUES, filename=path),
    "nameless": lambda path: MemoryMappedTensor.from_tensor(VALUES),
}
WAYS = [
    {"batch_size": 4},
    {"batch_size": 4, "collate_fn": torch.stack},
    {"batch_size": 4, "collate_fn": list},
    {"batch_size": None},
    {"batch_size": 4, "threads_per_worker": 2},
    {"batch_size": 4, "threads_per_worker": 2, "collate_fn": list},
]


def rows_of(loader):
    return torch.vstack([row for batch in loader for row in (batch if type(batch) is list else [batch])])


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", KINDS)
def test_their_rows_arrive(kind, workers, tmp_path):
    table, _shared = KINDS[kind](tmp_path / "rows"), torch.ones(1).share_memory_()  # so workers look for shared memory
    assert torch.equal(rows_of(stock.DataLoader(table, 4)), VALUES)
    for options in WAYS:
        assert torch.equal(rows_of(DataLoader(list(table), num_workers=workers, **options)), VALUES), options
    assert torch.equal(rows_of(DataLoader(table, 4, num_workers=workers)), VALUES)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_mapped_tensordict_arrives(workers, tmp_path):
    table = TensorDict({"x": VALUES}, [8]).memmap_(tmp_path)
    for batch_size in None, 4:
        loader = DataLoader(table, batch_size, num_workers=workers, collate_fn=lambda batch: batch)
        assert torch.equal(rows_of(batch["x"] for batch in loader), VALUES)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_workers_that_are_not_forked_see_what_forked_ones_would(method, run):
    run(f"""
        import os, pathlib, torch
        from with_torch.test_mapped_files import KINDS, VALUES, from_file
        from loaderpool.torch import DataLoader

        if __name__ == "__main__":
            tables = {{kind: make(pathlib.Path(kind)) for kind, make in KINDS.items()}}
            tables["replaced"] = from_file("replaced", True)
            os.remove("replaced"), pathlib.Path("replaced").write_bytes(bytes(VALUES.nbytes))
            tables["private"][0] = -1
            os.mkdir("elsewhere"), os.chdir("elsewhere")
            dataset = torch.utils.data.StackDataset(**tables)
            options = dict(num_workers=1, persistent_workers=True, multiprocessing_context={method!r})
            with DataLoader(dataset, 8, **options) as loader:
                for _ in range(2):
                    (batch,) = loader
                    assert all(torch.equal(batch[kind], table) for kind, table in tables.items())
                    tables["shared"] += 1
    """)


@pytest.mark.parametrize("kind", KINDS)
def test_they_can_be_sent_to_a_cluster(kind, tmp_path):
    table = KINDS[kind](tmp_path / "rows")
    parcel = Parcel(WorkerSpec(0, Role.INDEXED, [table, table[3]], Options(), True, True))
    head, *buffers = (piece.copy() for piece in parcel.pack())
    if kind in ("shared", "private", "loaded"):
        os.remove(tmp_path / "rows")
    unpickler = pickle.Unpickler(io.BytesIO(head), buffers=buffers)
    _, spec, _, followed = (unpickler.load() for _ in range(4))
    assert torch.equal(spec.dataset[0], VALUES) and torch.equal(spec.dataset[1], VALUES[3])
    assert len(buffers) <= 1 and bool(followed) == (kind in ("shared", "nameless"))
