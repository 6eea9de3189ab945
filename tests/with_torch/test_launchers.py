"""Under real launchers, and with torch's other sharing strategy."""

import json
import sys
from pathlib import Path

import pytest
import torch
from launching import LOOPBACK, torchrun

from loaderpool import Loader

MPIEXEC = (Path(sys.executable).with_name("mpiexec"), "-n", "2", sys.executable)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_mpiexec_ends_silently_with_batches_in_flight(method, run):
    source = """
        import sys
        from mpi4py import MPI
        from loaderpool import Loader
        from support import Made, check_images, image

        if __name__ == "__main__":
            options = dict(num_workers=2, multiprocessing_context=sys.argv[1], seed=0, shard="auto")
            loader = Loader(Made(101, image), 4, True, **options)
            shares = MPI.COMM_WORLD.allgather([check_images(batch) for batch in loader])
            assert len(shares) == 2 and len(shares[0]) == len(shares[1])
            assert sorted(sum(shares[0] + shares[1], [])) == list(range(101))
            iterator = iter(loader)
            next(iterator)
            print("done")
    """
    assert run(source, method, launcher=MPIEXEC, env=LOOPBACK).split() == ["done"] * 2


def test_torchrun_shards_and_draws_differently_on_each_rank(run, tmp_path):
    source = """
        import json, warnings, pytest, torch, torch.distributed as dist
        from launching import end_rank
        from torch.utils.data import DistributedSampler, IterableDataset, WeightedRandomSampler
        from loaderpool import Loader, rng
        from loaderpool.torch import DataLoader
        from support import Made, flat

        def gather(value):
            values = [None, None]
            dist.all_gather_object(values, value)
            return values

        class Counting(IterableDataset):
            def __iter__(self):
                return iter(range(9))

        dist.init_process_group("gloo")
        rank, seen = dist.get_rank(), {}
        seen["shard"] = [batch.tolist() for batch in Loader(Made(21), 4, True, num_workers=2, seed=0, shard="auto")]
        seen["draws"] = flat(DataLoader(Made(3, lambda _: torch.tensor([torch.rand(()), rng().random()])), seed=0))
        seen["weighted"] = flat(DataLoader(Made(99), sampler=WeightedRandomSampler([1] * 99, 9), seed=0))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            unsharded = Loader(Made(3))
            list(unsharded), list(unsharded), list(Loader(Made(3), shard=(0, 1)))
        assert [str(w.message)[:29] for w in caught] == ["torch.distributed has 2 ranks"]

        def first_ranks_state(make):
            loader, resumed = make(), make()
            iterator = iter(loader)
            next(iterator)
            resumed.load_state_dict(gather(loader.state_dict())[0])
            return flat(resumed), flat(iterator)

        for seed in None, 0:
            sampler = DistributedSampler(range(20))
            ours, expected = first_ranks_state(lambda: DataLoader(Made(20), 2, sampler=sampler, seed=seed))
            assert ours == expected
        torch.manual_seed(rank)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            seen["own order"] = first_ranks_state(lambda: DataLoader(Made(20), 2, True))[0]
        assert len(caught) == rank
        if rank:
            with pytest.raises(ValueError, match="rank=0"):
                first_ranks_state(lambda: DataLoader(Counting()))
        else:
            first_ranks_state(lambda: DataLoader(Counting()))
        json.dump(gather(seen), open(f"seen{rank}.json", "w"))
        end_rank()
    """
    run(source, launcher=torchrun(), env=LOOPBACK, quiet=False)
    first, second = json.loads((tmp_path / "seen0.json").read_text())
    assert len(first["shard"]) == len(second["shard"])
    assert sorted(index for batch in first["shard"] + second["shard"] for index in batch) == list(range(21))
    assert not {x for row in first["draws"] for x in row} & {x for row in second["draws"] for x in row}
    assert first["weighted"] != second["weighted"] and first["own order"] != second["own order"]


def test_the_file_system_sharing_strategy_and_closed_descriptors(run):
    run("""
        import contextlib, os, pytest, torch
        from loaderpool import WorkerDiedError
        from loaderpool.torch import DataLoader
        from support import At, Made
        torch.multiprocessing.set_sharing_strategy("file_system")

        def close_low_numbers():
            os.closerange(3, 64)

        def load(action):
            dataset = Made(20, At(5, action, make=lambda i: torch.full((9000,), i)))
            return torch.cat(list(DataLoader(dataset, 2, num_workers=2)))[:, 0].tolist()

        assert load(close_low_numbers) == list(range(20))
        with pytest.raises(WorkerDiedError, match="a descriptor was closed"):
            load(lambda: os.closerange(3, 4096))
    """)


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
@pytest.mark.sweep(2)
def test_a_dataset_that_pickles_as_a_temporary_tensor(method):
    generator = torch.Generator().manual_seed(3)
    loader = Loader(
        [generator], None, num_workers=1, collate_fn=torch.Generator.get_state, multiprocessing_context=method
    )
    assert torch.equal(next(iter(loader)), generator.get_state())
